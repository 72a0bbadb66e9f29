"""Owns the engines that serve on this machine, and brings them to the state the database asks for."""
