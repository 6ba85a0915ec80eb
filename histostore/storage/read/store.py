"""Reading a namespace, marking deploys in it, and clearing it."""

import math
import struct
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from histostore.errors import StoreError
from histostore.settings import Settings
from histostore.storage.connection import Connection
from histostore.storage.read.block_reader import BlockReader
from histostore.storage.read.index import Index, Names, Series, find
from histostore.storage.read.live import LiveReader
from histostore.storage.read.rows import Rows
from histostore.storage.read.single_runs import SingleRuns
from histostore.storage.replies import numbers_in, scored
from histostore.storage.schema.damage import Damage, describe, names_in
from histostore.storage.schema.keys import EVENT_BLOCK_SECONDS, SHARDS, Keys, SeriesId
from histostore.storage.schema.state import State
from histostore.storage.schema.tables import MINUTES, Stream, Table, Tier
from histostore.storage.write import marks
from histostore.storage.write.batches import index_seconds
from histostore.storage.write.inbox import Inbox

# A few megabytes: a part stays in the processor's cache, and the next one reuses its memory.
_SERIES_PER_PART = 100
# Up to this length, a window has about as few blocks of minutes as of both tiers.
_SUMMED_FROM_MINUTES = 180
# A reader that may not fold, or cannot, does not try again for each query of a page.
_FOLD_RETRY_SECONDS = 5


class Store:
    """Every method raises StoreError when Redis cannot be used."""

    def __init__(self, settings: Settings) -> None:
        self.settings = self._own_settings = settings
        self._connection = Connection(settings)
        self._keys = Keys(settings.namespace)
        self._fetch = self._connection.fetch
        self._inbox = Inbox(self._connection, settings.namespace)
        self._folds_again_at = -math.inf
        self._is_behind = False
        self.live = LiveReader(self._connection, settings.namespace)
        self.runs = SingleRuns(self._keys, self._fetch, self._series_ids)

    @property
    def client(self) -> Any:
        return self._connection.client

    def ping(self) -> None:
        with self._connection.explaining_errors():
            self.client.ping()

    def close(self) -> None:
        self._connection.close()

    def read(
        self,
        table: Table,
        tier: Tier,
        start: float,
        end: float,
        select: Callable[[Names], bool] | None = None,
        details: Sequence[Table] = (),
        *,
        sums_only: bool = False,
    ) -> Rows:
        """Return the steps that begin from ``start`` to ``end`` and are inside the retention.

        ``details`` are tables that add to this one, to be read into ``Rows.details``. With
        ``sums_only``, one ten-minute row may stand for its minutes.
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
        select: Callable[[Names], bool] | None = None,
        details: Sequence[Table] = (),
        series_per_part: int | None = None,
        *,
        sums_only: bool = False,
    ) -> Iterator[Rows]:
        """Yield the same rows a few series at a time. The last part's ``problems`` cover all."""
        oldest = time.time() - tier.retention_seconds(self.settings)
        first_step = max(math.ceil(start / tier.step_seconds), int(oldest // tier.step_seconds))
        window = range(first_step, int(end // tier.step_seconds) + 1)
        since = first_step * tier.step_seconds
        (index, *of_details), damages = find(self._connection, self._keys, [table, *details], since)
        damages += [Damage("waiting", "state")] if self._is_behind else []
        if select is not None:
            index = {series: last_at for series, last_at in index.items() if select(series.names)}
            damages = [damage for damage in damages if _concerns(damage, select)]
        cut_tens = None
        if sums_only and tier is MINUTES and len(window) > _SUMMED_FROM_MINUTES:
            cut_tens = _cut_tens(window, max(index.values(), default=0))

        def read(table: Table, index: Index, series: list[Series]) -> Rows:
            wanted = table, series, [index[each] for each in series]
            reader = BlockReader(self._keys, self._connection, self.settings, *wanted, damages)
            return reader.read(tier, window, cut_tens)

        found, by_owners = _in_order(index), [_by_owner(each) for each in of_details]
        size = series_per_part or _SERIES_PER_PART * (1 if cut_tens is None else 3)
        for first in range(0, len(found) or 1, size):
            rows = read(table, index, found[first : first + size])
            for detail, own, by_owner in zip(details, of_details, by_owners, strict=True):
                wanted = [series for owner in rows.owners for series in by_owner.get(owner, ())]
                rows.attach(read(detail, own, wanted))
            rows.problems = describe(damages)
            yield rows

    def _index(self, table: Table, since: float) -> Index:
        return find(self._connection, self._keys, [table], since)[0][0]

    def _series_ids(self, table: Table, since: float) -> list[tuple[Names, SeriesId]]:
        return [(series.names, series.id) for series in _in_order(self._index(table, since))]

    def series_names(self, table: Table, since: float) -> list[Names]:
        """Return the series that have a row in the minute of ``since`` or later, in no order."""
        return [series.names for series in self._index(table, since // 60 * 60)]

    def totals(self, table: Table) -> list[tuple[Names, dict[str, int]]]:
        """Return each series' running sums, which outlive its rows."""
        found = _in_order(self._index(table, 0))
        keys = [self._keys.totals(table, series.id) for series in found]
        replies = self._connection.get_all(keys, [series.id.shard for series in found])
        layout = struct.Struct(f">{len(table.fields)}q")
        totals: dict[Names, Counter[str]] = defaultdict(Counter)
        for series, value in zip(found, replies, strict=True):
            if isinstance(value, bytes) and len(value) == layout.size:
                amounts = zip(table.fields, layout.unpack(value), strict=True)
                totals[series.names].update(
                    {field.name: amount for field, amount in amounts if field.merge == "sum"}
                )
        return [(names, dict(sums)) for names, sums in totals.items()]

    def events(self, stream: Stream, start: float, end: float) -> list[tuple[float, str]]:
        start = max(start, time.time() - stream.retention_seconds(self.settings))
        hours = range(int(start // EVENT_BLOCK_SECONDS), int(end // EVENT_BLOCK_SECONDS) + 1)
        replies = self._fetch(
            ("ZRANGEBYSCORE", self._keys.events(stream, hour), start, end, "WITHSCORES")
            for hour in hours
        )
        return [(at, text) for reply in replies for text, at in scored(reply)]

    def deploys(self, start: float, end: float) -> list[tuple[float, str]]:
        start = max(start, time.time() - marks.MARK_RETENTION_SECONDS)
        # Marks are kept to the millisecond, and one that was just made may have been rounded up.
        bounds = (start, end + 0.0005)
        [reply] = self._fetch([("ZRANGEBYSCORE", self._keys.deploys, *bounds, "WITHSCORES")])
        return [(at, entry.partition(" ")[2]) for entry, at in scored(reply)]

    def mark_deploy(self, label: str, at: float) -> bool:
        return marks.add_mark(self._connection, self._keys, label, at)

    def refresh(self) -> State:
        """Bring the rows up to date, and complete ``settings`` with those of the writers."""
        commands = [("HGETALL", self._keys.state(shard)) for shard in SHARDS]
        *hashes, inbox = self._connection.pipelined([*commands, self._inbox.command("look")])
        if self._catch_up(inbox) or any(isinstance(each, Exception) for each in hashes):
            hashes = self._fetch(commands)
        state = State.merge(map(numbers_in, hashes))
        self.settings = state.complete(self._own_settings)
        return state

    def _catch_up(self, reply: Any) -> bool:
        """Fold what waits in the inbox, if it is time. Return whether this was tried."""
        if isinstance(reply, Exception):
            return False
        inbox = self._inbox.finish_look(reply)
        is_tried = inbox.is_due_for_readers and time.monotonic() >= self._folds_again_at
        is_done = False
        if is_tried:
            with suppress(StoreError):
                is_done = self._inbox.catch_up(inbox)
            if not is_done:
                self._folds_again_at = time.monotonic() + _FOLD_RETRY_SECONDS
        self._is_behind = inbox.is_overdue and not is_done
        return is_tried

    def last_write_at(self) -> float | None:
        """Return when a batch last arrived, by the server's clock."""
        return self.refresh().last_write_at

    def key_names(self, tables: Iterable[Table], streams: Iterable[Stream] = ()) -> list[bytes]:
        """Return every key that may hold these tables and streams, without a SCAN."""
        now = time.time()
        keys = [self._keys.deploys, *self._keys.inbox]
        keys += [key(shard) for shard in SHARDS for key in (self._keys.state, self._keys.damage)]
        for table in tables:
            keys += [self._keys.index(table, shard) for shard in SHARDS]
            for series, last_at in self._index(table, now - index_seconds(self.settings)).items():
                keys.append(self._keys.totals(table, series.id))
                keys += self.runs.key_names(table, series.id, self.settings)
                for tier in table.tiers:
                    first = int(now - tier.retention_seconds(self.settings)) // tier.block_seconds
                    for number in range(first, int(last_at) // tier.block_seconds + 1):
                        block_key = self._keys.block(table, tier, series.id, number)
                        keys += (block_key, self._keys.spill(block_key))
        for stream in streams:
            first = int(now - stream.retention_seconds(self.settings)) // EVENT_BLOCK_SECONDS
            hours = range(first, int(now) // EVENT_BLOCK_SECONDS + 2)
            keys += [self._keys.events(stream, hour) for hour in hours]
        return [key.encode() for key in dict.fromkeys(keys)]

    def clear(self) -> int:
        """Remove the namespace's keys, and return how many there were."""
        with self._connection.explaining_errors():
            keys = set(self.client.scan_iter(match=self._keys.pattern, count=1000))
        return sum(self._fetch(("UNLINK", key) for key in keys))


def _in_order(index: Index) -> list[Series]:
    return sorted(index, key=attrgetter("names"))


def _by_owner(index: Index) -> dict[str, list[Series]]:
    by_owner = defaultdict(list)
    for series in index:
        by_owner[series.owner].append(series)
    return by_owner


def _cut_tens(minutes: range, last_at: float) -> frozenset[int]:
    """Return the ten minutes at the window's ends that may hold runs outside it."""
    ends = (minutes.start, minutes.stop) if last_at >= minutes.stop * 60 else (minutes.start,)
    return frozenset(minute // 10 for minute in ends if minute % 10)


def _concerns(damage: Damage, select: Callable[[Names], bool]) -> bool:
    names = names_in(damage.index_entry)
    return names is None or damage.table_code == "state" or select(names)
