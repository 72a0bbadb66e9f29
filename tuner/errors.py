"""Requests that are well formed, and cannot be granted."""


class ConflictError(Exception):
    """It does not fit the state that things are in."""


class NotFoundError(LookupError):
    """What it names does not exist."""
