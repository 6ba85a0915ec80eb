"""One turn at adding the inbox's batches to the rows, exactly once."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

from histostore.storage import scripts
from histostore.storage.connection import Command, Connection, batched
from histostore.storage.replies import WRONG_TYPE, fields_in, pairs
from histostore.storage.schema.keys import RELEASED_INBOX, SHARDS, Keys
from histostore.storage.schema.state import State, Stated
from histostore.storage.schema.tables import TOTALS_IDLE_SECONDS
from histostore.storage.write import batches, inbox_entry
from histostore.storage.write.batch_sum import BatchSum
from histostore.storage.write.batches import Batch, Rules
from histostore.storage.write.tallies import StoredTallies

# Counted after merging, which bounds both the memory of a turn and its script calls.
_ROWS_PER_FOLD = 10_000
_BATCHES_PER_ROUND_TRIP = 100
_CALLS_PER_ROUND_TRIP = 32
_WORK_SECONDS, _PAUSE_SECONDS = 0.002, 0.0002
_CURSOR = re.compile(rb"(\d{1,17}) (\d{1,17}) (\d{1,9})!?")

T = TypeVar("T")


class _Cursor(NamedTuple):
    """A shard has every batch up to ``done``, and the first ``parts`` of those up to ``upto``."""

    done: int = 0
    upto: int = 0
    parts: int = 0

    @classmethod
    def parse(cls, text: bytes) -> "_Cursor | None":
        match = _CURSOR.fullmatch(text)
        return cls(*map(int, match.groups())) if match else None

    def __bytes__(self) -> bytes:
        return b"%d %d %d" % self


class Folded(NamedTuple):
    """Every batch up to the serial ``upto`` is in the rows. Those that were read held ``rows``.

    Each of ``reports`` is a reason of damage, with the entry to set aside if there is one.
    """

    upto: int
    rows: int
    reports: list[tuple[Any, ...]]


@dataclass(frozen=True)
class Fold:
    """``command`` makes a call of inbox.lua. ``on_applied`` gets the damage that each call met."""

    connection: Connection
    keys: Keys
    inbox: int
    command: Callable[..., Command]
    on_applied: Callable[[list[bytes]], None]

    @property
    def _cursor_field(self) -> bytes:
        return b"folded" if self.inbox == RELEASED_INBOX else b"folded:%d" % self.inbox

    def run(self, head: int, last: int, begun: int, now: float) -> Folded | None:
        """Fold the batches after ``head``, at most to ``last``. None means another is at work."""
        replies = self.connection.fetch(("HGETALL", self.keys.state(shard)) for shard in SHARDS)
        hashes = dict(zip(SHARDS, replies, strict=True))
        texts = {s: fields_in(h).get(self._cursor_field, b"") for s, h in hashes.items()}
        found = {shard: own for shard, text in texts.items() if (own := _Cursor.parse(text))}
        # A shard gets its cursor before a fold begins. So one without it either has no part in
        # what was begun, or was evicted and may have all of it.
        cursors = dict.fromkeys(SHARDS, _Cursor(max(head, begun), max(head, begun))) | found
        folded_serials = {shard: cursor.done for shard, cursor in cursors.items()}
        # A shard that was left half done must be finished with the very same batches.
        unfinished = min((each.upto for each in cursors.values() if each.parts), default=0)
        upto, rows, renew = unfinished or last, 0, self.command("renew", head)
        sums: dict[Stated, BatchSum] = defaultdict(BatchSum)
        reports: list[tuple[Any, ...]] = []
        for serial, packed in self._read(head, upto, renew):
            rows += inbox_entry.rows_in(packed)
            if entry := inbox_entry.unpack(packed, self.inbox):
                sums[entry.stated].add(serial, entry, folded_serials)
            else:
                reports.append(("aside", packed))
            if sum(map(len, sums.values())) >= _ROWS_PER_FOLD and not unfinished:
                upto = serial
                break
        if any(each.left_out - found.keys() for each in sums.values()):
            reports.append(("gone",))

        if unfinished:
            shards = [shard for shard, own in cursors.items() if own.parts and own.upto == upto]
        else:
            shards = [s for s in SHARDS if any(each.concerns(s) for each in sums.values())]
        # The "!" has apply.lua try its commands first.
        first_cursors = {s: bytes(cursors[s]) + b"!" for s in shards if s not in found}
        if not self._set_cursors(first_cursors, hashes):
            return None
        self.connection.fetch([self.command("begin", upto)] if shards else [])
        state = State.merge(replies, now)
        for stated, each in sums.items():
            state = state.with_statement(stated, each.last_sent_at, each.host)
        rules, texts = Rules(state), texts | first_cursors
        tallies = StoredTallies(rules)
        if not self._read_tallies(tallies, {shard: texts[shard] for shard in shards}, sums):
            return None
        calls = (c for s in shards for c in self._calls(s, texts[s], upto, sums, rules, tallies))
        if not self._apply(_with_pauses(calls), renew):
            return None
        return Folded(head, 0, []) if unfinished else Folded(upto, rows, reports)

    def _read(self, after: int, upto: int, renew: Command) -> Iterator[tuple[int, bytes]]:
        """Yield each entry after its serial."""
        page: Command = ("WITHSCORES", "LIMIT", 0, _BATCHES_PER_ROUND_TRIP)
        for number in count():
            wanted = "ZRANGEBYSCORE", self.keys.inbox(self.inbox)[1], after + 1, upto, *page
            entries = pairs(self.connection.fetch([wanted, renew] if number else [wanted])[0])
            for entry, score in _with_pauses(entries):
                yield (after := int(float(score))), entry
            if len(entries) < _BATCHES_PER_ROUND_TRIP:
                return

    def _set_cursors(self, cursors: dict[str, bytes], hashes: dict[str, Any]) -> bool:
        """Give shards their first cursor. False means that another has just done so."""
        commands: list[Command] = []
        for shard, cursor in cursors.items():
            key, held = self.keys.state(shard), hashes[shard]
            if held is WRONG_TYPE:
                commands.append(("DEL", key))
            is_garbled = self._cursor_field in fields_in(held)
            commands.append(("HSET" if is_garbled else "HSETNX", key, self._cursor_field, cursor))
            if not fields_in(held):
                commands.append(("EXPIRE", key, TOTALS_IDLE_SECONDS))
        replies = zip(commands, self.connection.fetch(commands), strict=True)
        return all(reply for command, reply in replies if command[0] == "HSETNX")

    def _read_tallies(
        self, tallies: StoredTallies, cursors: dict[str, bytes], sums: dict[Stated, BatchSum]
    ) -> bool:
        """Cursors are read again last. If one has moved, the tallies may hold these batches."""
        wanted = {
            s: own for s in cursors if (own := {t for e in sums.values() for t in e.tallied(s)})
        }
        if not wanted:
            return True
        tallies.read(self.connection, self.keys, [each for own in wanted.values() for each in own])
        again = (("HGET", self.keys.state(shard), self._cursor_field) for shard in wanted)
        return self.connection.fetch(again) == [cursors[shard] for shard in wanted]

    def _calls(
        self,
        shard: str,
        cursor_text: bytes,
        upto: int,
        sums: dict[Stated, BatchSum],
        rules: Rules,
        tallies: StoredTallies,
    ) -> Iterator[Command]:
        """Each call moves the cursor on, and does nothing unless it finds the one before."""
        done, _, taken = _Cursor.parse(cursor_text) or _Cursor()
        state = rules.state
        parts = ((own, part) for own in sorted(sums) for part in sums[own].take_parts(shard))
        filled = batches.fill(islice(parts, taken, None))
        # With no part left, because batches were evicted, the cursor must still be completed.
        following: Any = next(filled, (None, 0, Batch([], [])))
        first_at = state.numbers.get("first_at", int(state.now))
        sent_at = max((each.last_sent_at for each in sums.values()), default=0)
        if state.latest > state.now:
            sent_at = max(sent_at, int(state.latest))
        while following:
            (own, more, batch), following = following, next(filled, None)
            taken += more
            cursor = _Cursor(done, upto, taken) if following else _Cursor(upto, upto)
            first_at = min([first_at, *(row.at for row in batch.rows)])
            fields = {"first_at": first_at, **(state.fields_of(own) if own else {})}
            news = json.dumps([str(each) for pair in fields.items() for each in pair])
            keys, arguments = batches.encode(shard, tallies.add(batch), self.keys, rules)
            cursors = self._cursor_field, cursor_text, bytes(cursor)
            yield scripts.run("apply", keys, *cursors, sent_at, news, *arguments)
            cursor_text = bytes(cursor)

    def _apply(self, calls: Iterator[Command], renew: Command) -> bool:
        extra: list[Command] = []
        for some in batched(calls, _CALLS_PER_ROUND_TRIP):
            replies = self.connection.fetch([*some, *extra])[: len(some)]
            for reply in replies:
                if reply is not None:
                    self.on_applied(reply)
            if None in replies:
                return False
            extra = [renew]
        return True


def _with_pauses(items: Iterable[T]) -> Iterator[T]:
    """Let the process's jobs run. zlib frees the GIL too briefly for them to get or demand it."""
    paused_at = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - paused_at > _WORK_SECONDS:
            time.sleep(_PAUSE_SECONDS)
            paused_at = time.perf_counter()
