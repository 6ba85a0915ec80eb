"""Cron text as people type it, and its due times."""

import re
from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from histostore.errors import QueryError
from histostore.names import check_name

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = ("minute", "hour", "day-of-month", "month", "day-of-week")


def parse_cron(text: object) -> str:
    """Return the five fields as cronsim takes them, or raise an error that names the bad one."""
    typed = check_name(text, "the schedule").strip()
    fields = _SHORTHANDS.get(typed.lower(), typed).upper().split()
    if len(fields) != len(_FIELDS):
        raise QueryError(
            f"the schedule {typed!r} must have five fields ({', '.join(_FIELDS)}), "
            f"or be one of {', '.join(_SHORTHANDS)}"
        )
    fields = ["*" if field == "?" else field for field in fields]
    fields[-1] = re.sub(r"-SUN\b", "-7", fields[-1])
    cron = " ".join(fields)
    try:
        CronSim(cron, datetime.now())
    except CronSimError as error:
        field = str(error).removeprefix("Bad ")
        raise QueryError(f"the schedule {typed!r} has a bad {field} field") from None
    return cron


def parse_timezone(zone: object) -> str:
    name = check_name(zone.key if isinstance(zone, ZoneInfo) else zone, "timezone").strip()
    try:
        return ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        for known in available_timezones():
            if known.lower() == name.lower():
                return known
    raise QueryError(f"timezone must be a name such as UTC or Europe/Berlin, not {name!r}")


def in_words(cron: str) -> str:
    return CronSim(cron, datetime.now()).explain()


def due_times(cron: str, timezone: str, at: float, *, reverse: bool = False) -> Iterator[float]:
    """Yield the due times after `at`, or in reverse, those up to it."""
    start = datetime.fromtimestamp(int(at) + reverse, ZoneInfo(timezone))
    for moment in CronSim(cron, start, reverse=reverse):
        # In the hour that a change of the clocks repeats, cronsim can start on the wrong side.
        if ((due_at := moment.timestamp()) <= at) == reverse:
            yield due_at
