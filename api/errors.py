"""The failure of a service or a run, told to the user without a traceback."""


class ServiceError(RuntimeError):
    """The service cannot be started or reached, or could not do what was asked."""
