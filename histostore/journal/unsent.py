"""What waits for Redis, and what is given up when too much does."""

import json
import time
import zlib
from collections import deque
from itertools import chain
from operator import attrgetter

from histostore.journal.rows import drop_row, runs_in
from histostore.storage.connection import Command, batched
from histostore.storage.schema.job_tables import WORKER_NAMES
from histostore.storage.schema.lines import FAILED_RUNS, PLACES
from histostore.storage.schema.tables import DROPS, Event, Stream, Table
from histostore.storage.schema.tenants import TENANTS
from histostore.storage.write.batches import Batch, Row
from histostore.storage.write.inbox_entry import dump_batch, load_batch
from histostore.storage.write.writer import GUARD_SECONDS, Call

# An hour of 200 classes that run every minute is 12,000 job rows, and fewer that add to them.
LIMIT_ROWS = 25_000
_EVENTS_PER_STREAM = 500
_LIMIT_COMMANDS = 2000
_ROWS_PER_LINE = 500
# A series needs only one row of these for so many seconds, so they leave the room to the runs.
_SHARED_SECONDS: dict[Table, int] = {PLACES: 600, TENANTS: 600, FAILED_RUNS: 2**40}


class Unsent:
    """Rows merged by series and minute, so that its size does not grow with the job rate."""

    def __init__(self) -> None:
        # Numbered batches that Redis has not confirmed. Some may have arrived.
        self.calls: list[Call] = []
        # Clean-up that is safe to repeat or to leave undone.
        self.commands: deque[Command] = deque(maxlen=_LIMIT_COMMANDS)
        self._rows: dict[tuple[Table, tuple[str, ...], int], Row] = {}
        self._events: dict[tuple[Stream, str], deque[Event]] = {}
        self._unreported_drops = 0
        self._named: tuple[float, str] | None = None  # a worker's name is stored once an hour

    def __bool__(self) -> bool:
        return any((self.calls, self.commands, self._rows, self._events, self._unreported_drops))

    def add(self, item: Row | Event) -> None:
        if isinstance(item, Event):
            if item.stream is WORKER_NAMES:
                if (named := (item.at // 3600, item.text)) == self._named:
                    return
                self._named = named
            events = deque[Event](maxlen=item.stream.latest or _EVENTS_PER_STREAM)
            self._events.setdefault((item.stream, item.name), events).append(item)
            return
        if held := self._rows.get(key := _key_of(item)):
            item.table.merge(held.values, item.values)
            item = held if held.at >= item.at else held._replace(at=item.at)
        self._rows[key] = item

    def take(self, row_count: int) -> tuple[list[Row], list[Event]]:
        """Remove the oldest rows and all events, to be numbered and sent."""
        rows = self._take_oldest(row_count)
        if self._unreported_drops:
            rows.append(drop_row(self._unreported_drops, time.time()))
            self._unreported_drops = 0
        events = [event for events in self._events.values() for event in events]
        self._events.clear()
        return rows, events

    def _take_oldest(self, row_count: int) -> list[Row]:
        ordered = sorted(self._rows.values(), key=attrgetter("at")) if row_count > 0 else []
        return [self._rows.pop(_key_of(row)) for row in ordered[:row_count]]

    def trim(self, limit_rows: float | None = None) -> int:
        """Drop stale calls, and the oldest rows past the limit. Return the runs dropped."""
        self.calls = [call for call in self.calls if not call.is_confirmed]
        excess = len(self._rows) + sum(len(call.batch.rows) for call in self.calls)
        excess = int(max(excess - (LIMIT_ROWS if limit_rows is None else limit_rows), 0))
        dropped = 0
        for call in self.calls:
            # Once its guard may be gone, sending a batch again could count it twice.
            is_stale = time.time() - call.sealed_at > GUARD_SECONDS - 2 * 3600
            if excess > 0 or is_stale:
                # The count goes out under the batch's own number. If the batch did arrive,
                # Redis ignores the count, so no run is both stored and reported as dropped.
                runs = runs_in(call.batch.rows)
                kept = [row for row in call.batch.rows if row.table is DROPS]
                excess -= len(call.batch.rows) - len(kept) - bool(runs)
                call.batch.rows = [*kept, drop_row(runs, time.time())] if runs else kept
                dropped += runs
        runs = runs_in(rows := self._take_oldest(excess))
        earlier = sum(sum(row.values.values()) for row in rows if row.table is DROPS)
        self._unreported_drops += runs + earlier
        return dropped + runs

    def count_runs(self) -> int:
        calls = [call.batch.rows for call in self.calls if not call.is_confirmed]
        return runs_in(chain(self._rows.values(), *calls))

    def dump(self) -> bytes:
        """Return all of it, compressed, in lines of which none is large."""
        events = [event for events in self._events.values() for event in events]
        calls = [
            (call.writer_id, call.sequence, call.sealed_at, dump_batch(call.batch))
            for call in self.calls
            if not call.is_confirmed
        ]
        first = {
            "unnumbered": dump_batch(Batch([], events)),
            "calls": calls,
            "commands": list(self.commands),
            "drops": self._unreported_drops,
        }
        parts = batched(self._rows.values(), _ROWS_PER_LINE)
        rest = ({"unnumbered": dump_batch(Batch(part, []))} for part in parts)
        stream = zlib.compressobj(1)
        lines = (json.dumps(each, separators=(",", ":")) + "\n" for each in chain([first], rest))
        return b"".join([*(stream.compress(line.encode()) for line in lines), stream.flush()])

    def load(self, data: bytes) -> None:
        """Add a line that `dump` gave."""
        document = json.loads(data)
        unnumbered = load_batch(*document["unnumbered"])
        self.calls += [
            Call(load_batch(*batch), writer_id, sequence, sealed_at)
            for writer_id, sequence, sealed_at, batch in document.get("calls", ())
        ]
        self.commands += document.get("commands", ())
        self._unreported_drops += document.get("drops", 0)
        self.add_all([*unnumbered.rows, *unnumbered.events])

    def add_all(self, items: list[Row | Event]) -> None:
        for item in items:
            self.add(item)


def _key_of(row: Row) -> tuple[Table, tuple[str, ...], int]:
    return row.table, row.names, row.at // _SHARED_SECONDS.get(row.table, 60)
