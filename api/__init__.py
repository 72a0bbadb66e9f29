"""What people touch: REST routes and the command line."""
