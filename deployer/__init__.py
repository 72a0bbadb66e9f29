"""What runs: engine installs, model files, processes, the supervisor and the gateway."""
