"""Reading a namespace, marking deploys in it, and clearing it."""

import math
import struct
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from histostore.errors import StoreError
from histostore.settings import Settings
from histostore.storage import marks
from histostore.storage.batches import index_seconds
from histostore.storage.connection import Connection
from histostore.storage.damage import Damage, commonest_pattern, describe, names_in
from histostore.storage.inbox import Inbox
from histostore.storage.keys import EVENT_BLOCK_SECONDS, SHARDS, Keys, SeriesId, identify
from histostore.storage.live import LiveReader
from histostore.storage.replies import WRONG_TYPE, numbers_in, parse_spill, scored
from histostore.storage.rows import Block, Rows, UnreadableBlock
from histostore.storage.single_runs import SingleRuns
from histostore.storage.state import State
from histostore.storage.tables import FORMAT_VERSION, STEPS_PER_BLOCK, Stream, Table, Tier

# A few megabytes: a part stays in the processor's cache, and the next one reuses its memory.
_SERIES_PER_PART = 100
# A key this near its expiry may be gone by the server's clock, and that is no damage.
_CLOCK_MARGIN_SECONDS = 600
# A reader that may not fold, or cannot, does not try again for each query of a page.
_FOLD_RETRY_SECONDS = 5

Names = tuple[str, ...]


class _Series(NamedTuple):
    names: Names
    id: SeriesId
    last_at: float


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
    ) -> Rows:
        """Return the steps that begin from ``start`` to ``end`` and are inside the retention.

        ``details`` are tables that add to this one, to be read into ``Rows.details``.
        """
        [rows] = self.read_parts(table, tier, start, end, select, details, sys.maxsize)
        return rows

    def read_parts(
        self,
        table: Table,
        tier: Tier,
        start: float,
        end: float,
        select: Callable[[Names], bool] | None = None,
        details: Sequence[Table] = (),
        series_per_part: int = _SERIES_PER_PART,
    ) -> Iterator[Rows]:
        """Yield the same rows a few series at a time. The last part's ``problems`` cover all."""
        oldest = time.time() - tier.retention_seconds(self.settings)
        first_step = max(math.ceil(start / tier.step_seconds), int(oldest // tier.step_seconds))
        window = range(first_step, int(end // tier.step_seconds) + 1)
        since = first_step * tier.step_seconds
        found, damages = self._find_series(table, since)
        by_owner: dict[tuple[Table, Names], list[_Series]] = defaultdict(list)
        for detail in details:
            detail_series, detail_damages = self._find_series(detail, since)
            damages += detail_damages
            for series in detail_series:
                by_owner[detail, series.names[:2]].append(series)
        if select is not None:
            found = [series for series in found if select(series.names)]
            damages = [damage for damage in damages if _concerns(damage, select)]
        for first in range(0, len(found) or 1, series_per_part):
            part = found[first : first + series_per_part]
            rows = self._read_rows(table, tier, part, window, oldest, damages)
            for detail in details:
                wanted = [s for names in dict.fromkeys(rows.names) for s in by_owner[detail, names]]
                rows.attach(self._read_rows(detail, tier, wanted, window, oldest, damages))
            rows.problems = describe(damages)
            yield rows

    def _read_rows(
        self,
        table: Table,
        tier: Tier,
        found: list[_Series],
        window: range,
        oldest: float,
        damages: list[Damage],
    ) -> Rows:
        keyed = self._read_blocks(table, tier, found, window, oldest, damages) if window else []

        spills = {}
        spilled = [n for n, (_, block) in enumerate(keyed) if block.spill_count and block.steps]
        replies = self._fetch(("HGETALL", self._keys.spill(keyed[n][0])) for n in spilled)
        for block_index, reply in zip(spilled, replies, strict=True):
            block = keyed[block_index][1]
            spills[block_index] = parse_spill(reply)
            if len(spills[block_index]) < block.spill_count:
                damages.append(Damage("gone", table.code, found[block.series].id.index_entry))

        # Only series with a row in the window are named.
        blocks = [block for _, block in keyed]
        present = dict.fromkeys(block.series for block in blocks if block.steps)
        numbers = {series: number for number, series in enumerate(present)}
        blocks = [Block(numbers.get(block.series, 0), *block[1:]) for block in blocks]
        names = [found[series].names for series in present]
        shards = [found[series].id.shard for series in present]
        return Rows(table, tier, names, shards, blocks, spills)

    def _read_blocks(
        self,
        table: Table,
        tier: Tier,
        found: list[_Series],
        window: range,
        oldest: float,
        damages: list[Damage],
    ) -> list[tuple[str, Block]]:
        first, last = window[0] // STEPS_PER_BLOCK, window[-1] // STEPS_PER_BLOCK
        newest = [int(series.last_at // tier.block_seconds) for series in found]
        wanted = [
            (position, number, self._keys.block(table, tier, series.id, number))
            for position, series in enumerate(found)
            for number in range(first, min(last, newest[position]) + 1)
        ]
        replies = self._fetch(("GET", key) for _, _, key in wanted)

        # The index names each series' newest block, and each block the one before it.
        expected = set(enumerate(newest))
        keyed, absent = [], []
        for (position, number, key), value in zip(wanted, replies, strict=True):
            try:
                if value is None:
                    absent.append((position, number))
                    continue
                if value is WRONG_TYPE:
                    raise UnreadableBlock("type")
                block = Block.parse(value, table, tier, position, number, window)
            except UnreadableBlock as error:
                damages.append(Damage(error.args[0], table.code, found[position].id.index_entry))
            else:
                keyed.append((key, block))
                expected.add((position, number - block.blocks_back))
        for position, number in expected.intersection(absent):
            is_newest = number == newest[position]
            held_at = found[position].last_at if is_newest else number * tier.block_seconds
            if held_at > oldest + _CLOCK_MARGIN_SECONDS:
                damages.append(Damage("gone", table.code, found[position].id.index_entry))
        return keyed

    def _find_series(self, table: Table, since: float) -> tuple[list[_Series], list[Damage]]:
        commands: list[Sequence[Any]] = []
        for shard in SHARDS:
            index_key = self._keys.index(table, shard)
            commands += [
                ("ZRANGEBYSCORE", index_key, since, "+inf", "WITHSCORES"),
                ("EXISTS", index_key),
                ("HGETALL", self._keys.state(shard)),
                ("ZRANGEBYSCORE", self._keys.damage(shard), since, "+inf"),
            ]
        replies = iter(self._fetch(commands))
        found, damages = [], [Damage("waiting", "state")] if self._is_behind else []
        for shard in SHARDS:
            index, has_index, state, noted = islice(replies, 4)
            if WRONG_TYPE in (index, state, noted):
                damages.append(Damage("type", table.code))
            for entry, last_at in scored(index):
                if (names := names_in(entry)) is not None:
                    found.append(_Series(names, identify(entry)._replace(shard=shard), last_at))
            numbers = numbers_in(state)
            if numbers.get("format", FORMAT_VERSION) > FORMAT_VERSION:
                damages.append(Damage("newer", table.code))
            written_at = numbers.get(f"written_at:{table.code}", 0)
            if not has_index and written_at > max(since, time.time() - 86_400):
                damages.append(Damage("index", table.code))
            if noted is not WRONG_TYPE:
                damages += [
                    damage
                    for damage in map(Damage.parse, noted)
                    if damage.table_code in (table.code, "notes", "state")
                ]
        if any(damage.reason == "full" for damage in damages):
            damages.append(Damage("full", "state", commonest_pattern(s.names for s in found)))
        return sorted(found), damages

    def _series_ids(self, table: Table, since: float) -> list[tuple[Names, SeriesId]]:
        return [(series.names, series.id) for series in self._find_series(table, since)[0]]

    def series_names(self, table: Table, since: float) -> list[Names]:
        """Return the series that have a row in the minute of ``since`` or later."""
        return [series.names for series in self._find_series(table, since // 60 * 60)[0]]

    def totals(self, table: Table) -> list[tuple[Names, dict[str, int]]]:
        """Return each series' running sums, which outlive its rows."""
        found, _ = self._find_series(table, 0)
        replies = self._fetch(("GET", self._keys.totals(table, series.id)) for series in found)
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
        inbox = self._inbox.read_reply(reply)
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
            for series in self._find_series(table, now - index_seconds(self.settings))[0]:
                keys.append(self._keys.totals(table, series.id))
                keys += self.runs.key_names(table, series.id, self.settings)
                for tier in table.tiers:
                    first = int(now - tier.retention_seconds(self.settings)) // tier.block_seconds
                    for number in range(first, int(series.last_at) // tier.block_seconds + 1):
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


def _concerns(damage: Damage, select: Callable[[Names], bool]) -> bool:
    names = names_in(damage.index_entry)
    return names is None or damage.table_code == "state" or select(names)
