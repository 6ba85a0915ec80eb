"""From a period and an end, as people give them, to the steps and the tier to read."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from histostore.errors import QueryError
from histostore.names import epoch_seconds
from histostore.query.results import instant
from histostore.settings import LONGEST_RETENTION_SECONDS, Settings, parse_duration
from histostore.storage.schema.tables import MINUTES, TEN_MINUTES, Tier

Period = str | float | timedelta | None
Instant = str | float | datetime | None

HOUR_SECONDS = 3600
DAY_SECONDS = 24 * HOUR_SECONDS
_JUST_BEFORE_SECONDS = 2**-10
_MAX_TEXT_LENGTH = 64
_UTC_SUFFIX = re.compile(r" *(UTC|GMT)$")
_EPOCH_TEXT = re.compile(r"\d{9,}(\.\d+)?")
# Python would read the offset as a time of day in UTC.
_DATE_WITH_OFFSET = re.compile(r"(\d{4}-\d\d-\d\d|\d{8})[+-].*")
# An unescaped "+" in a query string arrives as a space.
_OFFSET_AFTER_SPACE = re.compile(r"([T ]\d\d:\d\d[\d:.]*) (\d\d:?\d\d)$")


@dataclass(frozen=True)
class Window:
    """The steps that begin from `start` to `end`, both included, in epoch seconds."""

    start: int
    end: float
    step_seconds: int
    tier: Tier

    @property
    def steps(self) -> range:
        return range(self.start, int(self.end) + 1, self.step_seconds)

    @property
    def stop(self) -> int:
        """When the last step ends."""
        return self.steps[-1] + self.step_seconds

    def header(self, warnings: Iterable[str] = ()) -> dict[str, Any]:
        """Return the keywords that every `Report` takes."""
        return {
            "start": instant(self.start),
            "end": instant(int(self.end + _JUST_BEFORE_SECONDS)),
            "step_seconds": self.step_seconds,
            "warnings": tuple(dict.fromkeys(warnings)),
        }


def check_range(period: Period, end: Instant) -> tuple[float | None, float | None]:
    """Return the period and the end in seconds, or raise if no store could answer for them."""
    length = None if period is None or period == "" else parse_duration(period, "period")
    if length is not None and length > LONGEST_RETENTION_SECONDS:
        raise QueryError("period must be at most trend_retention, which is never over 90d")
    last = parse_instant(end, "end")
    if last is not None and not (length or DAY_SECONDS) <= last <= time.time() + DAY_SECONDS:
        raise QueryError("end must be after 1970 and at most a day ahead; numbers are in seconds")
    return length, last


def resolve(
    settings: Settings, period: Period = None, end: Instant = None, default: float = HOUR_SECONDS
) -> Window:
    """Return the window, by the minute if minute rows still cover it, else by ten minutes."""
    now = time.time()
    length, last = check_range(period, end)
    length = length or min(default, settings.trend_retention)
    if length > settings.trend_retention:
        raise QueryError(
            f"period must be at most {settings.trend_retention / HOUR_SECONDS:g}h, "
            "which is how long data is kept (trend_retention)"
        )
    by_minute = _floor((last or now) - length, 60) >= _floor(now - settings.retention, 60)
    step_seconds, tier = (60, MINUTES) if by_minute else (600, TEN_MINUTES)
    if last is None:
        return Window(_floor(now - length, step_seconds), now, step_seconds, tier)
    # Both edges move the same way, so that neighbouring windows share no step.
    start, stop = (math.ceil(at / step_seconds) * step_seconds for at in (last - length, last))
    return Window(min(start, stop - step_seconds), stop - _JUST_BEFORE_SECONDS, step_seconds, tier)


def parse_instant(value: Instant, what: str) -> float | None:
    """Read epoch seconds, an aware datetime, or ISO 8601 text (UTC if it names no zone)."""
    if not isinstance(value, str):
        return None if value is None else epoch_seconds(value, what)
    if len(value) > _MAX_TEXT_LENGTH:
        raise QueryError(f"{what} is longer than {_MAX_TEXT_LENGTH} characters")
    text = _UTC_SUFFIX.sub("Z", value.strip().upper())
    if not text:
        return None
    if _EPOCH_TEXT.fullmatch(text):
        return float(text)
    if _DATE_WITH_OFFSET.fullmatch(text):
        raise QueryError(f"{what} has an offset but no time; write it as 2026-03-01T00:00+01:00")
    try:
        moment = datetime.fromisoformat(
            _OFFSET_AFTER_SPACE.sub(r"\1+\2", text).replace("Z", "+00:00")
        )
    except ValueError:
        raise QueryError(
            f"{what} must be an ISO 8601 instant such as 2026-03-01T14:30:00Z, "
            f"or epoch seconds, not {value!r}"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()


def _floor(at: float, step_seconds: int) -> int:
    return int(at // step_seconds) * step_seconds
