"""Checks that a candidate must pass, however fast it is."""
