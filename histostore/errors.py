"""The package's own exceptions."""

_ENDS_KEPT = 250


def shortened(message: str) -> str:
    """Cut out the middle of a message that quotes a huge value. The cause is at one of its ends."""
    if len(message) <= 2 * _ENDS_KEPT:
        return message
    return f"{message[:_ENDS_KEPT]}…{message[-_ENDS_KEPT:]}"


class StoreError(Exception):
    """Redis could not be reached or refused a command. The text is one line, with no password."""


class QueryError(ValueError):
    """The caller's mistake: an argument or a setting that makes no sense, or is past a limit."""

    def __init__(self, message: str) -> None:
        super().__init__(shortened(message))


class NotFoundError(LookupError):
    """The store does not hold what the caller named."""


class WorkerLost(Exception):
    """Never raised: the error recorded for a job whose process ended under it."""


class TimeLimitExceeded(Exception):
    """Never raised: the error recorded for a job whose process was killed for running too long."""


class StopTimedOut(Exception):
    """Never raised: the error recorded for a job that outlasted a stop's grace period."""


class NotRegistered(Exception):
    """Never raised: the error recorded for a job that its worker does not know."""
