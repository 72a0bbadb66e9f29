"""What is decided: search, trials, gates and confirmation."""
