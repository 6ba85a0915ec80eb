"""The package's own exceptions."""


class StoreError(Exception):
    """Redis could not be reached or refused a command. The text is one line, with no password."""


class QueryError(ValueError):
    """The caller asked for something that makes no sense, or that is past a limit."""


class WorkerLost(Exception):
    """Never raised: the error recorded for a job whose process ended under it."""


class TimeLimitExceeded(Exception):
    """Never raised: the error recorded for a job whose process was killed for running too long."""


class NotRegistered(Exception):
    """Never raised: the error recorded for a job that its worker does not know."""
