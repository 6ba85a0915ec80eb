"""Reading a namespace at one instant, under one set of settings."""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from operator import add
from typing import TYPE_CHECKING, Any

from histostore.settings import Settings
from histostore.storage.checks import CheckStore
from histostore.storage.connection import Command, Connection, batched
from histostore.storage.read.index import Index, Indexes, Named, Names, Series
from histostore.storage.read.live import LiveReader
from histostore.storage.read.schedules import ScheduleReader
from histostore.storage.replies import scored
from histostore.storage.schema.damage import Damage, describe, names_in
from histostore.storage.schema.keys import EVENT_BLOCK_SECONDS, SHARDS, Keys, series_id
from histostore.storage.schema.state import State
from histostore.storage.schema.tables import MINUTES, Stream, Table, Tier
from histostore.storage.write.marks import MARK_RETENTION_SECONDS

if TYPE_CHECKING:
    from histostore.storage.read.rows import Rows

# A few megabytes: a part stays in the processor's cache, and the next one reuses its memory.
_ROWS_PER_PART, _MOST_SERIES_PER_PART = 12_000, 200
_SERIES_PER_ROUND_TRIP = 50
# Up to this length, a window has about as few blocks of minutes as of both tiers.
_SUMMED_FROM_MINUTES = 180

Select = Callable[[Names], bool]


def every(names: Names) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The time, the settings and each table's series stay as first read. Rows do not.

    Every method raises StoreError when Redis cannot be used.
    """

    connection: Connection
    live: LiveReader
    settings: Settings
    state: State
    indexes: Indexes
    is_behind: bool = False  # batches wait that nobody has folded
    saves_judgements: bool = False  # only a checker that holds the lock does

    @property
    def now(self) -> float:
        return self.state.now

    @cached_property
    def keys(self) -> Keys:
        return Keys(self.settings.namespace)

    @cached_property
    def checks(self) -> CheckStore:
        return CheckStore(self.connection, self.settings.namespace)

    @cached_property
    def schedules(self) -> ScheduleReader:
        return ScheduleReader(self.connection, self.settings.namespace)

    def fetch(self, commands: Iterable[Command]) -> list[Any]:
        return self.connection.fetch(commands)

    def kept_since(self, tier: Tier) -> float:
        """Return the time from which reading this tier gives every run."""
        return self.state.kept_since(tier, self.settings)

    def read(
        self,
        table: Table,
        tier: Tier,
        start: float,
        end: float,
        select: Select = every,
        details: Sequence[Table] = (),
        *,
        sums_only: bool = False,
    ) -> Rows:
        """Return the steps that begin from ``start`` to ``end`` and are inside the retention.

        ``details`` are tables that add to this one, to be read into ``Rows.details``. With
        ``sums_only``, one ten-minute row may stand for its minutes. Hours in which released
        workers wrote are summed from the next finer tier.
        """
        wanted = table, tier, start, end, select, details
        [rows] = self.read_parts(*wanted, sys.maxsize, sums_only=sums_only)
        return rows

    def read_parts(
        self,
        table: Table,
        tier: Tier,
        start: float,
        end: float,
        select: Select = every,
        details: Sequence[Table] = (),
        series_per_part: int | None = None,
        *,
        sums_only: bool = False,
    ) -> Iterator[Rows]:
        """Yield the same rows a few series at a time. The last part's ``warnings`` cover all."""
        # Not at the top: doctor uses a snapshot where numpy is not installed.
        from histostore.storage.read.block_reader import BlockReader

        oldest = self.now - tier.retention_seconds(self.settings)
        first_step = max(math.ceil(start / tier.step_seconds), int(oldest // tier.step_seconds))
        window = range(first_step, int(end // tier.step_seconds) + 1)
        since, indexes = first_step * tier.step_seconds, self.indexes.of(table, *details)
        noted = (damage for index in indexes for damage, at in index.damages if at >= since)
        damages = [damage for damage in noted if _concerns(damage, select)]
        damages += [Damage("waiting", "state")] if self.is_behind else []
        found, cut_tens = self.index(table, since, select), None
        if sums_only and tier is MINUTES and len(window) > _SUMMED_FROM_MINUTES:
            cut_tens = _cut_tens(window, max(found.values(), default=0))

        def read(table: Table, index: Index, series: list[Series]) -> Rows:
            wanted = table, series, [index.last_at[each] for each in series], damages
            reader = BlockReader(self.keys, self.connection, self.settings, self.state, *wanted)
            return reader.read(tier, window, cut_tens)

        steps = len(window) if cut_tens is None else len(window) // 10
        size = series_per_part or min(_ROWS_PER_PART // (steps + 1) + 1, _MOST_SERIES_PER_PART)
        for series in [*batched(found, size)] or [[]]:
            rows = read(table, indexes[0], series)
            classes, owners = {names[0] for names in rows.names if details}, set(rows.owners)
            for detail, index in zip(details, indexes[1:], strict=True):
                owned = (each for each in index.named(classes) if each.owner in owners)
                if wanted := [each for each in owned if index.last_at[each] >= since]:
                    rows.attach(read(detail, index, wanted))
            rows.warnings = describe(damages)
            yield rows

    def index(self, table: Table, since: float, select: Select = every) -> dict[Series, float]:
        """Return the series that have a row in the minute of ``since`` or later, by name."""
        [index], minute = self.indexes.of(table), since // 60 * 60
        found = index.named(select) if isinstance(select, Named) else index.last_at
        return {s: at for s in found if (at := index.last_at[s]) >= minute and select(s.names)}

    def series_names(self, table: Table, since: float) -> list[Names]:
        return [series.names for series in self.index(table, since)]

    def attachments(
        self, table: Table, since: float, select: Select
    ) -> Iterator[tuple[Names, list[Any]]]:
        """Yield those series, each with the values that are kept for the whole of it."""
        for some in batched(self.index(table, since, select), _SERIES_PER_ROUND_TRIP):
            keys = (self.keys.by_series(a, series.id) for series in some for a in table.attachments)
            values = self.fetch(("HGET", key, 0) for key in keys)
            names = (series.names for series in some)
            yield from zip(names, batched(values, len(table.attachments)), strict=True)

    def packed_totals(self, table: Table) -> list[tuple[Series, bytes]]:
        found = self.index(table, 0)
        keys = [self.keys.totals(table, series.id) for series in found]
        replies = self.connection.get_all(keys)
        return [pair for pair in zip(found, replies, strict=True) if is_totals(table, pair[1])]

    def totals(self, table: Table) -> list[tuple[Names, dict[str, int]]]:
        """Return each series' running sums, which outlive its rows."""
        parts = ((series.names, packed) for series, packed in self.packed_totals(table))
        return add_totals(table, parts)

    def events(
        self, stream: Stream, start: float, end: float, most: int = sys.maxsize
    ) -> list[tuple[float, str]]:
        """Return the `most` latest of a span, oldest first."""
        start = max(start, self.now - stream.retention_seconds(self.settings))
        hours = range(int(start // EVENT_BLOCK_SECONDS), int(end // EVENT_BLOCK_SECONDS) + 1)
        days = [*batched((self.keys.events(stream, hour) for hour in hours), 24)]
        if len(days) > 1:  # most streams are empty on most days
            days = [*compress(days, self.connection.pipelined(("EXISTS", *keys) for keys in days))]
        found: list[tuple[float, str]] = []
        while days and len(found) < most:
            commands = (("ZRANGEBYSCORE", key, start, end, "WITHSCORES") for key in days.pop())
            found[:0] = [(at, text) for reply in self.fetch(commands) for text, at in scored(reply)]
        return found[-most:]

    def latest_events(
        self, stream: Stream, names: Sequence[str], count: int
    ) -> dict[str, list[tuple[float, str]]]:
        """Return up to `count` events for each name of a stream with ``latest``, oldest first."""
        keys = (self.keys.latest_events(stream, series_id((name,))) for name in names)
        replies = self.fetch(("ZRANGE", key, -count, -1, "WITHSCORES") for key in keys)
        events = ([(at, text) for text, at in scored(reply)] for reply in replies)
        return dict(zip(names, events, strict=True))

    def event_names(self, stream: Stream, since: float = 0) -> list[str]:
        """Return the names that have an event from this time on, in no order."""
        keys = (self.keys.event_names(stream, shard) for shard in SHARDS)
        replies = self.fetch(("ZRANGEBYSCORE", key, since, "+inf", "WITHSCORES") for key in keys)
        entries = (entry for reply in replies for entry, _ in scored(reply))
        return [name for entry in entries for name in names_in(entry) or ()]

    def deploys(self, start: float, end: float) -> list[tuple[float, str]]:
        start = max(start, self.now - MARK_RETENTION_SECONDS)
        # Marks are kept to the millisecond, and one that was just made may have been rounded up.
        bounds = (start, end + 0.0005)
        [reply] = self.fetch([("ZRANGEBYSCORE", self.keys.deploys, *bounds, "WITHSCORES")])
        return [(at, entry.partition(" ")[2]) for entry, at in scored(reply)]


def is_totals(table: Table, value: object) -> bool:
    return isinstance(value, bytes) and len(value) == 8 * len(table.fields)


def add_totals(
    table: Table, parts: Iterable[tuple[Names, bytes]]
) -> list[tuple[Names, dict[str, int]]]:
    """Add up the packed totals that have the same names."""
    layout, totals = struct.Struct(f">{len(table.fields)}q"), dict[Names, Iterable[int]]()
    for names, packed in parts:
        amounts = layout.unpack(packed)
        totals[names] = [*map(add, totals[names], amounts)] if names in totals else amounts
    return [
        (names, {f.name: n for f, n in zip(table.fields, own, strict=True) if f.merge == "sum"})
        for names, own in totals.items()
    ]


def _cut_tens(minutes: range, last_at: float) -> frozenset[int]:
    """Return the ten minutes at the window's ends that may hold runs outside it."""
    ends = (minutes.start, minutes.stop) if last_at >= minutes.stop * 60 else (minutes.start,)
    return frozenset(minute // 10 for minute in ends if minute % 10)


def _concerns(damage: Damage, select: Select) -> bool:
    names = names_in(damage.index_entry)
    return names is None or damage.table_code == "state" or select(names)
