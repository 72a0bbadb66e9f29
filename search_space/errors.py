"""The two failures that are told to the user as they are, without a traceback."""


class BadInputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and, where known, the fix."""


class SetupError(RuntimeError):
    """An engine or a model could not be fetched, built or converted."""
