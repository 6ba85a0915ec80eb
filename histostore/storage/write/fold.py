"""One turn at adding the inbox's batches to the rows, exactly once."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from histostore.storage import scripts
from histostore.storage.connection import Command, Connection
from histostore.storage.replies import pairs
from histostore.storage.schema.keys import SHARDS, Keys
from histostore.storage.write import batches, inbox_entry
from histostore.storage.write.batch_sum import BatchSum
from histostore.storage.write.batches import Batch
from histostore.storage.write.inbox_entry import WriterSettings

# Counted after merging, which bounds both the memory of a turn and its script calls.
_ROWS_PER_FOLD = 10_000
_BATCHES_PER_ROUND_TRIP = 100
_CALLS_PER_ROUND_TRIP = 32
_WORK_SECONDS, _PAUSE_SECONDS = 0.002, 0.0002
_MARK = re.compile(rb"(\d{1,17}) (\d{1,17}) (\d{1,9})!?")

T = TypeVar("T")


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


class Folded(NamedTuple):
    """Every batch up to the serial ``upto`` is in the rows. Those that were read held ``rows``."""

    upto: int
    rows: int


@dataclass(frozen=True)
class Fold:
    """``renew`` extends the turn's lease. ``on_applied`` gets the damage that each call met."""

    connection: Connection
    keys: Keys
    renew: Command
    on_applied: Callable[[list[bytes]], None]

    def run(self, head: int, last: int) -> Folded | None:
        """Fold the batches after ``head``, at most to ``last``. None means another is at work."""
        stored = self.connection.fetch(("HGET", self.keys.state(s), "folded") for s in SHARDS)
        texts = {s: t if isinstance(t, bytes) else b"" for s, t in zip(SHARDS, stored, strict=True)}
        marks = {shard: _Mark.parse(text) for shard, text in texts.items()}
        folded_serials = {shard: mark.done for shard, mark in marks.items()}
        # A shard that was left half done must be finished with the very same batches.
        unfinished = min((m.upto for m in marks.values() if m.parts), default=0)
        upto, rows = unfinished or last, 0
        sums: dict[WriterSettings, BatchSum] = defaultdict(BatchSum)
        for serial, sent_at, own, batch in self._read(head, upto):
            sums[own].add(serial, sent_at, batch, folded_serials)
            rows += inbox_entry.count_rows(batch)
            if sum(map(len, sums.values())) >= _ROWS_PER_FOLD and not unfinished:
                upto = serial
                break

        if unfinished:
            shards = [shard for shard, mark in marks.items() if mark.parts and mark.upto == upto]
        else:
            shards = [s for s in SHARDS if any(each.concerns(s) for each in sums.values())]
        calls = (call for shard in shards for call in self._calls(shard, texts[shard], upto, sums))
        if not self._apply(_with_pauses(calls)):
            return None
        return Folded(head, 0) if unfinished else Folded(upto, rows)

    def _read(self, after: int, upto: int) -> Iterator[tuple[int, int, WriterSettings, Batch]]:
        """Yield each batch that is whole, after its serial, its time and its writer's settings."""
        page: Command = ("WITHSCORES", "LIMIT", 0, _BATCHES_PER_ROUND_TRIP)
        renew: list[Command] = []
        while True:
            wanted = "ZRANGEBYSCORE", self.keys.inbox[1], after + 1, upto, *page
            entries = pairs(self.connection.fetch([wanted, *renew])[0])
            for entry, score in _with_pauses(entries):
                after = int(float(score))
                if unpacked := inbox_entry.unpack(entry):
                    yield after, *unpacked
            if len(entries) < _BATCHES_PER_ROUND_TRIP:
                return
            renew = [self.renew]

    def _calls(
        self, shard: str, mark_text: bytes, upto: int, sums: dict[WriterSettings, BatchSum]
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
            written_at = sums[own].last_sent_at if own else upto // 10**6
            keys, arguments = batches.encode(shard, batch, self.keys, inbox_entry.settings_of(own))
            yield scripts.run("apply", keys, mark_text, bytes(mark), written_at, *arguments)
            mark_text = bytes(mark)

    def _apply(self, calls: Iterator[Command]) -> bool:
        renew: list[Command] = []
        while some := list(islice(calls, _CALLS_PER_ROUND_TRIP)):
            replies = self.connection.fetch([*some, *renew])[: len(some)]
            for reply in replies:
                if reply is not None:
                    self.on_applied(reply)
            if None in replies:
                return False
            renew = [self.renew]
        return True


def _with_pauses(items: Iterable[T]) -> Iterator[T]:
    """Let the process's jobs run. zlib frees the GIL too briefly for them to get or demand it."""
    paused_at = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - paused_at > _WORK_SECONDS:
            time.sleep(_PAUSE_SECONDS)
            paused_at = time.perf_counter()
