"""From a period and an end, as people give them, to the steps and the tier to read."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from histostore.errors import QueryError
from histostore.names import epoch_seconds
from histostore.query import formats
from histostore.query.results import instant, optional_instant
from histostore.settings import LONGEST_RETENTION_SECONDS, Settings, parse_duration
from histostore.storage.read.rows import Rows
from histostore.storage.read.snapshot import Select, Snapshot, every
from histostore.storage.schema.state import State
from histostore.storage.schema.tables import HOURS, MINUTES, RUN_TIERS, TEN_MINUTES, Table, Tier

Period = str | float | timedelta | None
Instant = str | float | datetime | None

HOUR_SECONDS = 3600
DAY_SECONDS = 24 * HOUR_SECONDS
WEEK_SECONDS = 7 * DAY_SECONDS
STEP_NAMES = {MINUTES: "minute", TEN_MINUTES: "10 minutes", HOURS: "hour"}
_JUST_BEFORE_SECONDS = 2**-10
_MAX_TEXT_LENGTH = 64
_YEAR_3000 = 32_503_680_000
_IMPOSSIBLE_END = "end must be after 1970 and at most a day ahead; numbers are in seconds"
_UTC_SUFFIX = re.compile(r" *(UTC|GMT)$")
_EPOCH_TEXT = re.compile(r"\d{9,}(\.\d+)?")
# Python would read the offset as a time of day in UTC.
_DATE_WITH_OFFSET = re.compile(r"(\d{4}-\d\d-\d\d|\d{8})[+-].*")
# An unescaped "+" in a query string arrives as a space.
_OFFSET_AFTER_SPACE = re.compile(r"([T ]\d\d:\d\d[\d:.]*) (\d\d:?\d\d)$")


@dataclass(frozen=True)
class Window:
    """The steps that begin from `start` to `end`, both included, in epoch seconds.

    `kept_since` is set if the window begins earlier, and the store lacks runs from before it.
    """

    start: int
    end: float
    step_seconds: int
    tier: Tier
    now: float = math.inf
    kept_since: float | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def steps(self) -> range:
        return range(self.start, int(self.end) + 1, self.step_seconds)

    @property
    def stop(self) -> int:
        """When the last step ends."""
        return self.steps[-1] + self.step_seconds

    @property
    def last_instant(self) -> float:
        return self.stop - _JUST_BEFORE_SECONDS

    @property
    def span(self) -> tuple[Tier, float, float]:
        """What `Snapshot.read` takes, for a table that has the window's tier."""
        return self.tier, self.start, self.end

    def tier_of(self, table: Table) -> Tier:
        """A table that lacks the window's tier is read by the minute."""
        return self.tier if self.tier in table.tiers else table.tiers[0]

    def read(self, snapshot: Snapshot, table: Table, select: Select = every) -> Rows:
        return snapshot.read(table, self.tier_of(table), self.start, self.last_instant, select)

    def header(self, warnings: Iterable[str] = ()) -> dict[str, Any]:
        """Return the keywords that every `Report` takes."""
        return {
            "start": instant(self.start),
            "end": instant(int(self.end + _JUST_BEFORE_SECONDS)),
            "step_seconds": self.step_seconds,
            "warnings": tuple(dict.fromkeys([*self.warnings, *warnings])),
            "notes": self.notes,
            "kept_since": optional_instant(self.kept_since),
        }


def check_range(period: Period, end: Instant) -> tuple[float | None, float | None]:
    """Return the period and the end in seconds, or raise if no store could answer for them."""
    length = None if period is None or period == "" else parse_duration(period, "period")
    if length is not None and length > LONGEST_RETENTION_SECONDS:
        raise QueryError("period must be at most history_retention, which is never over 90d")
    last = parse_instant(end, "end")
    if last is not None and not (length or DAY_SECONDS) <= last < _YEAR_3000:
        raise QueryError(_IMPOSSIBLE_END)
    return length, last


def period_and_end(
    period: Period, start: Instant, end: Instant, now: Callable[[], float]
) -> tuple[float | None, float | None]:
    """Turn any two of the three into those that `resolve` takes. A start alone lasts until now."""
    length, last = check_range(period, end)
    if (first := parse_instant(start, "start")) is None:
        return length, last
    if length and last:
        raise QueryError("Give at most two of start, end and period")
    if not 0 < first < (until := last or now()):
        raise QueryError(f"start must be after 1970, and before {'end' if last else 'now'}")
    if length:
        return (length, first + length) if first + length < until else (until - first, None)
    return check_range(until - first, last)


def resolve(
    settings: Settings, period: Period, end: Instant, default: float, state: State
) -> Window:
    """Return whole steps that cover the period, of the finest tier that still has all of it."""
    length, last = check_range(period, end)
    longest = settings.history_retention
    length = length or min(default, longest)
    if length > longest:
        raise QueryError(
            f"period must be at most {formats.period(longest)}, "
            "which is how long data is kept (history_retention)"
        )
    if last is not None and last > state.now + DAY_SECONDS:
        raise QueryError(_IMPOSSIBLE_END)
    first = (last or state.now) - length
    tier = _tier(first, settings, state)
    step = tier.step_seconds
    start, stop = _floor(first, step), math.ceil((last or 0) / step) * step
    notes, warnings = [], []
    if first - start >= 60 or stop - (last or 0) >= 60:
        covered = f"{_time(start)} to {_time(stop) if last else 'now'}"
        notes.append(f"Figures are kept per {STEP_NAMES[tier]} here, so they cover {covered}.")

    expired_at = _floor(state.now - tier.retention_seconds(settings), step)
    complete_at = _floor(state.kept_since(tier, settings), step)
    born_at = state.first_at or 0
    if start < expired_at:
        warnings.append(f"Runs from before {_time(expired_at)} are no longer kept.")
    if max(start, expired_at) < born_at >= complete_at:
        notes.append(f"The store is younger than this period: it begins at {_time(born_at)}.")
    elif max(start, expired_at) < complete_at:
        notes.append(
            f"Runs from before {_time(complete_at)} are no longer kept if their workers had a "
            "shorter retention, or an earlier release."
        )
    since = max(expired_at, complete_at, born_at)
    until = stop - _JUST_BEFORE_SECONDS if last else state.latest
    kept_since = since if start < since else None
    return Window(start, until, step, tier, state.now, kept_since, (*notes,), (*warnings,))


def window_between(snapshot: Snapshot, start: float, end: float | None = None) -> Window:
    """Return the window of as much of this time as is kept. Without an end it lasts until now."""
    settings = snapshot.settings
    seconds = min(max((end or snapshot.now) - start, 1), settings.history_retention)
    return resolve(settings, seconds, end, 0, snapshot.state)


def _tier(first: float, settings: Settings, state: State) -> Tier:
    def covers(tier: Tier, since: float) -> bool:
        return first >= _floor(since, tier.step_seconds)

    lives = {tier: tier.retention_seconds(settings) for tier in RUN_TIERS}
    complete = [tier for tier in RUN_TIERS if covers(tier, state.kept_since(tier, settings))]
    retained = [tier for tier in RUN_TIERS if covers(tier, state.now - lives[tier])]
    return [*complete, *retained, max(RUN_TIERS, key=lives.__getitem__)][0]


def _time(at: float) -> str:
    return formats.moment(instant(at))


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
        return epoch_seconds(float(text), what)
    if _DATE_WITH_OFFSET.fullmatch(text):
        raise QueryError(f"{what} has an offset but no time; write it as 2026-03-01T00:00+01:00")
    text = _OFFSET_AFTER_SPACE.sub(r"\1+\2", text).replace("Z", "+00:00")
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise QueryError(
            f"{what} must be an ISO 8601 instant such as 2026-03-01T14:30:00Z, "
            f"or epoch seconds, not {value!r}"
        ) from None
    return epoch_seconds(moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc), what)


def _floor(at: float, step_seconds: int) -> int:
    return int(at // step_seconds) * step_seconds
