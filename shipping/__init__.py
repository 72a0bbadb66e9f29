"""Files for running a fleet: in containers, or as local processes."""
