"""Checks on the figures that users pass to ``record``, ``begin`` and ``track``."""

import math
from time import time
from typing import Any

from histostore.errors import QueryError
from histostore.names import epoch_seconds, is_number

OUTCOMES = ("success", "failure", "retry", "skipped")
LONGEST_SECONDS = 366 * 86_400.0

# The room that a journal's entry has for a job's id, and for its tenant.
_MAX_ID_BYTES = 127
_FURTHEST_AHEAD_SECONDS = 3600


def check_outcome(outcome: str) -> str:
    try:
        return OUTCOMES[OUTCOMES.index(outcome)]  # an enum's member becomes its text
    except ValueError:
        raise QueryError(f"outcome must be one of {', '.join(OUTCOMES)}, not {outcome!r}") from None


def check_error(error: object) -> BaseException | None:
    if error is not None and not isinstance(error, BaseException):
        raise TypeError(f"error must be an exception, not {type(error).__name__}")
    return error


def check_job_id(job_id: object) -> str:
    """Ids are often numbers or UUIDs. A long one is cut, since no job may fail for its id."""
    if type(job_id) is str and job_id.isascii() and len(job_id) <= _MAX_ID_BYTES:
        return job_id.strip()
    text = job_id.decode(errors="replace") if isinstance(job_id, bytes) else str(job_id)
    return text.strip().encode(errors="replace")[:_MAX_ID_BYTES].decode(errors="ignore").rstrip()


def check_tenant(tenant: object) -> str | None:
    """Like an id, it may be of any type and is cut. A blank one is none."""
    return None if tenant is None else check_job_id(tenant) or None


def check_instant(at: object) -> float:
    instant = epoch_seconds(at, "at")
    if instant > time() + _FURTHEST_AHEAD_SECONDS:
        raise QueryError(f"at is more than an hour ahead: {at!r}")
    return instant


def check_wait(wait_seconds: object) -> float:
    """A negative wait comes from skewed clocks, and counts as zero."""
    if type(wait_seconds) is float and 0.0 <= wait_seconds <= LONGEST_SECONDS:
        return wait_seconds
    return max(check_amount(wait_seconds, "wait_seconds", -math.inf, LONGEST_SECONDS), 0.0)


def check_amount(value: Any, name: str, lowest: float, highest: float) -> float:
    if not is_number(value):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    amount = float(value) if not isinstance(value, int) else value
    if not lowest <= amount <= highest:
        limit = f"at most {highest:,.0f}" if amount > highest else f"at least {lowest:,.0f}"
        raise QueryError(f"{name} must be {limit if amount == amount else 'a number'}, not {value}")
    return float(amount)
