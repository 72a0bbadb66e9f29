"""The processes of a service on one machine, from start to stop."""
