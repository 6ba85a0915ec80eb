"""Checks on the names and instants that users pass in."""

from datetime import datetime
from decimal import Decimal
from numbers import Real
from typing import Any

from histostore.errors import QueryError

MAX_NAME_LENGTH = 512
_YEAR_9999_SECONDS = 253_370_764_800
_NAMES_REMEMBERED = 5000

# The job classes and queues that have passed their check, each as a plain string.
CHECKED: dict[object, str] = {}


def check_name(value: object, what: str) -> str:
    """Return the name as a plain string, or raise an error that says what is wrong with it."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if len(value) > MAX_NAME_LENGTH:
        raise QueryError(f"{what} has {len(value):,} characters; the limit is {MAX_NAME_LENGTH}")
    if not value.strip():
        raise QueryError(f"{what} must not be empty")
    try:
        # The round trip also turns a str subclass, such as an enum member, into its text.
        text = value.encode().decode()
    except UnicodeEncodeError:
        raise QueryError(f"{what} is not valid Unicode: {value!a}") from None
    return value if type(value) is str else text  # a dict finds the very same object sooner


def check_names(job_class: object, queue: object) -> tuple[str, str]:
    try:
        return CHECKED[job_class], CHECKED[queue]
    except (KeyError, TypeError):
        names = check_name(job_class, "job_class"), check_name(queue, "queue")
        if len(CHECKED) < _NAMES_REMEMBERED:
            CHECKED.update(zip(names, names, strict=True))
        return names


def is_number(value: object) -> bool:
    """Accept numpy's numbers too, but not its timedelta, which is an integer of some unit."""
    if type(value) in (float, int):
        return True
    is_timedelta = getattr(getattr(value, "dtype", None), "kind", None) == "m"
    return isinstance(value, Real | Decimal) and not isinstance(value, bool) and not is_timedelta


def epoch_seconds(instant: object, what: str) -> float:
    """Read an instant given as epoch seconds or as an aware datetime."""
    seconds: Any
    if isinstance(instant, datetime):
        if instant.utcoffset() is None:
            raise QueryError(f"{what} has no time zone; pass an aware datetime or epoch seconds")
        seconds = instant.timestamp()
    elif is_number(instant):
        seconds = instant
    else:
        raise TypeError(
            f"{what} must be epoch seconds or an aware datetime, not {type(instant).__name__}"
        )
    if seconds != seconds or not 0 <= seconds < _YEAR_9999_SECONDS:
        raise QueryError(f"{what} must be from 1970 to 9998 (seconds, not ms), not {instant!r:.40}")
    return float(seconds)


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer a terminal or forge a log line."""
    if text.isprintable():
        return text
    joiner = "\N{ZERO WIDTH JOINER}"  # part of many emoji
    return "".join(
        character if character.isprintable() or character == joiner else ascii(character)[1:-1]
        for character in text
    )
