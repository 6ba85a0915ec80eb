"""The inbox: where flushes wait, and how anyone folds them into rows exactly once.

Redis spends far more on adding to a row than on keeping a batch. So a flush only leaves its batch
here, and now and then one process merges what the whole fleet has left and adds the sums.
"""

import json
import re
import socket
import struct
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from histostore.settings import Settings
from histostore.storage import batches, fleet_tables, live, scripts  # noqa: F401  (every table)
from histostore.storage.batch_sum import BatchSum
from histostore.storage.batches import Batch, Row
from histostore.storage.connection import Command, Connection
from histostore.storage.damage import Damage
from histostore.storage.keys import SHARDS, Keys
from histostore.storage.replies import pairs
from histostore.storage.tables import Event, SparseRow, Stream, Table

# Workers fold once this many rows wait, or the last fold is this many flush intervals old.
_DUE_ROWS = 100_000
_WORKERS_WAIT_INTERVALS = 2.5
# A run waits up to one interval in its worker, so a reader that folds sooner sees it within two.
_READERS_WAIT_INTERVALS = 0.9
_OVERDUE_MICROSECONDS = 30_000_000
# Counted after merging, which bounds both the memory of a turn and its script calls.
_ROWS_PER_FOLD = 10_000
_BATCHES_PER_ROUND_TRIP = 100
_CALLS_PER_ROUND_TRIP = 32
_WORK_SECONDS, _PAUSE_SECONDS = 0.002, 0.0002
# Longer than the lease, so that one who died while folding is outwaited.
_LEASE_WAIT_SECONDS = 1.2
_LONGEST_PAUSE_SECONDS = 0.25
# What decides how a batch is stored, whoever folds it.
_WRITER_SETTINGS = ("insights", "retention", "trend_retention", "max_series")
_ADD, _REPLY = struct.Struct(">5q"), struct.Struct(">q?4q16x")
_MARK = re.compile(rb"(\d{1,17}) (\d{1,17}) (\d{1,9})!?")

T = TypeVar("T")


class InboxState(NamedTuple):
    """Times are the server's, in microseconds. A batch's serial is the time that it arrived."""

    now: int = 0
    head: int = 0  # every batch up to this serial is in the rows
    last: int = 0
    rows: int = 0
    interval: int = 0  # the shortest flush interval among the writers
    is_free: bool = True

    @property
    def is_due_for_workers(self) -> bool:
        return self.rows >= _DUE_ROWS or self._has_waited(_WORKERS_WAIT_INTERVALS)

    @property
    def is_due_for_readers(self) -> bool:
        return self._has_waited(_READERS_WAIT_INTERVALS)

    @property
    def is_overdue(self) -> bool:
        """Whether it is well past the time at which a living worker would have folded."""
        earlier = self._replace(now=self.now - _OVERDUE_MICROSECONDS)
        return self.head > 0 and earlier._has_waited(2 * _WORKERS_WAIT_INTERVALS)

    def _has_waited(self, intervals: float) -> bool:
        return self.rows > 0 and self.now - self.head >= intervals * self.interval


class Stamp(NamedTuple):
    writer_id: str
    sequence: int
    confirmed: int  # the last number that the writer knows to have arrived
    now_us: int


class _Mark(NamedTuple):
    """A shard has every batch up to ``done``, and the first ``parts`` of those up to ``upto``."""

    done: int = 0
    upto: int = 0
    parts: int = 0

    @classmethod
    def parse(cls, text: bytes) -> "_Mark":
        match = _MARK.fullmatch(text)
        return cls(*map(int, match.groups())) if match else cls()

    def __bytes__(self) -> bytes:
        return b"%d %d %d" % self


class Inbox:
    """Every method that asks Redis raises StoreError when it cannot be used."""

    def __init__(
        self,
        connection: Connection,
        namespace: str,
        on_damage: Callable[[list[Damage]], None] = lambda damages: None,
    ) -> None:
        self.progress = 0  # grows while Redis keeps taking batches or rows
        self._connection = connection
        self._keys = Keys(namespace)
        self._on_damage = on_damage

    def add(
        self, batch: Batch, settings: Settings, stamp: Stamp, interval_seconds: float
    ) -> Command:
        own = [getattr(settings, name) for name in _WRITER_SETTINGS]
        # The id and number keep two batches with the same figures apart.
        document = json.dumps([*stamp[:2], own, dump_batch(batch)], separators=(",", ":"))
        numbers = _ADD.pack(*stamp[1:], _size(batch), round(interval_seconds * 1e6))
        keys = *self._keys.inbox, self._keys.guard(stamp.writer_id)
        host = json.dumps([socket.gethostname()])
        return scripts.run("inbox", keys, "add", numbers, zlib.compress(document.encode(), 1), host)

    def command(self, action: str, *arguments: int) -> Command:
        return scripts.run("inbox", self._keys.inbox, action, *arguments)

    def read_reply(self, reply: bytes) -> InboxState:
        now, is_free, *fields = _REPLY.unpack_from(reply)
        if damage := reply[_REPLY.size :]:
            self._report([damage])
        return InboxState._make([now, *fields, is_free])

    def look(self) -> InboxState:
        return self._ask("look")

    def catch_up(self, state: InboxState) -> bool:
        """Bring into the rows all that ``state`` saw. False if another holds the turn for long."""
        goal = state.last if state.rows else 0
        began = stuck_since = time.monotonic()
        while state.head < goal:
            head = state.head
            if state.is_free:
                state = self.fold(state)
            else:
                time.sleep(min(0.01 + (time.monotonic() - began) / 2, _LONGEST_PAUSE_SECONDS))
                state = self.look()
            if state.head != head:
                stuck_since = time.monotonic()
                self.progress += 1
            elif not state.is_free and time.monotonic() - stuck_since > _LEASE_WAIT_SECONDS:
                return False
        return True

    def fold(self, state: InboxState) -> InboxState:
        """Fold the oldest batches, unless somebody else has begun to since ``state``.

        Whoever meets another's work gives up, so that slow processes cannot pile up.
        """
        state = self._ask("take", state.head)
        if not state.is_free:
            return state
        if (trimming := self._fold_once(state)) is None:
            return self.look()
        return self._ask("trim", state.head, *trimming)

    def _fold_once(self, state: InboxState) -> tuple[int, int, int, int] | None:
        """Return what ``trim`` needs, or None after meeting the work of another."""
        stored = self._connection.fetch(("HGET", self._keys.state(s), "folded") for s in SHARDS)
        texts = {s: t if isinstance(t, bytes) else b"" for s, t in zip(SHARDS, stored, strict=True)}
        marks = {shard: _Mark.parse(text) for shard, text in texts.items()}
        # A shard that was left half done must be finished with the very same batches.
        unfinished = min((m.upto for m in marks.values() if m.parts), default=0)
        upto = unfinished or state.last
        sums: dict[tuple[Any, ...], BatchSum] = defaultdict(BatchSum)
        folded_serials = {shard: mark.done for shard, mark in marks.items()}
        rows = 0
        for serial, own, batch in self._read(state.head, upto):
            sums[own].add(serial, batch, folded_serials)
            rows += _size(batch)
            if sum(map(len, sums.values())) >= _ROWS_PER_FOLD and not unfinished:
                upto = serial
                break

        if unfinished:
            shards = [shard for shard, mark in marks.items() if mark.parts and mark.upto == upto]
        else:
            shards = [s for s in SHARDS if any(each.concerns(s) for each in sums.values())]
        calls = (call for shard in shards for call in self._calls(shard, texts[shard], upto, sums))
        if not self._apply(_with_pauses(calls), state.head):
            return None
        if unfinished:
            return state.head, 0, 0, 0  # this only ends the turn
        expected = state.rows if upto == state.last else rows
        return upto, expected, max(expected - rows, 0), int(upto == state.last)

    def _read(self, after: int, upto: int) -> Iterator[tuple[int, tuple[Any, ...], Batch]]:
        """Yield each batch that is whole, with its serial and its writer's settings."""
        page: Command = ("WITHSCORES", "LIMIT", 0, _BATCHES_PER_ROUND_TRIP)
        renew: list[Command] = []
        head = after
        while True:
            wanted = "ZRANGEBYSCORE", self._keys.inbox[1], after + 1, upto, *page
            reply = self._connection.fetch([wanted, *renew])[0]
            entries = pairs(reply)
            for entry, score in _with_pauses(entries):
                after = int(float(score))
                try:
                    _, _, own, batch = json.loads(zlib.decompress(entry))
                    yield after, tuple(own), load_batch(*batch)
                except (zlib.error, LookupError, TypeError, ValueError):
                    continue
            if len(entries) < _BATCHES_PER_ROUND_TRIP:
                return
            renew = [self.command("renew", head)]

    def _calls(
        self, shard: str, mark_text: bytes, upto: int, sums: dict[tuple[Any, ...], BatchSum]
    ) -> Iterator[Command]:
        """Each call moves the shard's mark on, and does nothing unless it finds the one before."""
        done, _, count = _Mark.parse(mark_text)
        parts = ((own, part) for own in sorted(sums) for part in sums[own].take_parts(shard))
        filled = batches.fill(islice(parts, count, None))
        # With no part left, because batches were evicted, the mark must still be completed.
        following: Any = next(filled, ((), 0, Batch([], [])))
        while following:
            (own, taken, batch), following = following, next(filled, None)
            count += taken
            mark = _Mark(done, upto, count) if following else _Mark(upto, upto)
            written_at = (sums[own].newest_serial if own else upto) // 10**6
            keys, arguments = batches.encode(shard, batch, self._keys, _settings(own))
            yield scripts.run("apply", keys, mark_text, bytes(mark), written_at, *arguments)
            mark_text = bytes(mark)

    def _apply(self, calls: Iterator[Command], head: int) -> bool:
        renew: list[Command] = []
        while some := list(islice(calls, _CALLS_PER_ROUND_TRIP)):
            replies = self._connection.fetch([*some, *renew])[: len(some)]
            for reply in replies:
                self._report(reply)
            if None in replies:
                return False
            self.progress += 1
            renew = [self.command("renew", head)]
        return True

    def _ask(self, action: str, *arguments: int) -> InboxState:
        return self.read_reply(self._connection.fetch([self.command(action, *arguments)])[0])

    def _report(self, entries: list[bytes] | None) -> None:
        if entries:
            self._on_damage([Damage.parse(entry) for entry in entries])


def _with_pauses(items: Iterable[T]) -> Iterator[T]:
    """Let the process's jobs run. zlib frees the GIL too briefly for them to get or demand it."""
    paused_at = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - paused_at > _WORK_SECONDS:
            time.sleep(_PAUSE_SECONDS)
            paused_at = time.perf_counter()


def dump_batch(batch: Batch) -> Any:
    rows = [(r.table.code, r.names, r.at, [*r.values], [*r.values.values()]) for r in batch.rows]
    return rows, [(astuple(stream), at, text) for stream, at, text in batch.events]


def load_batch(rows: list[Any], events: list[Any]) -> Batch:
    return Batch(
        [
            Row(Table.by_code[code], tuple(names), at, SparseRow(zip(places, values, strict=True)))
            for code, names, at, places, values in rows
        ],
        [Event(Stream(*stream), at, text) for stream, at, text in events],
    )


def _size(batch: Batch) -> int:
    return len(batch.rows) + len(batch.events) or 1


@lru_cache(maxsize=16)
def _settings(own: tuple[Any, ...]) -> Settings:
    return Settings(**dict(zip(_WRITER_SETTINGS, own, strict=False)))
