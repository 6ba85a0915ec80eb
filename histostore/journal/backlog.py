"""What waits for Redis, and what is given up when too much does."""

import json
import time
from collections import defaultdict, deque

from histostore.journal.rows import count_runs
from histostore.storage.connection import Command
from histostore.storage.schema.job_tables import SKIPS
from histostore.storage.schema.tables import DROPS, JOBS, Event, Stream, Table
from histostore.storage.write.batches import Batch, Row
from histostore.storage.write.inbox_entry import dump_batch, load_batch
from histostore.storage.write.writer import GUARD_SECONDS, Call

# An hour of 200 classes that run every minute is 12,000 job rows, and fewer that add to them.
LIMIT_ROWS = 25_000
_EVENTS_PER_STREAM = 500
_LIMIT_COMMANDS = 2000


class Backlog:
    """Rows merged by series and minute, so that its size does not grow with the job rate."""

    def __init__(self) -> None:
        # Numbered batches that Redis has not confirmed. Some may have arrived.
        self.calls: list[Call] = []
        # Clean-up that is safe to repeat or to leave undone.
        self.commands: deque[Command] = deque(maxlen=_LIMIT_COMMANDS)
        self._minutes: dict[int, dict[tuple[Table, tuple[str, ...]], dict[int, int]]] = {}
        self._events: dict[Stream, deque[Event]] = defaultdict(
            lambda: deque(maxlen=_EVENTS_PER_STREAM)
        )
        self._unreported_drops = 0

    def __bool__(self) -> bool:
        return any((self.calls, self.commands, self._minutes, self._events, self._unreported_drops))

    def add(self, item: Row | Event) -> None:
        if isinstance(item, Event):
            self._events[item.stream].append(item)
            return
        rows = self._minutes.setdefault(item.at, {})
        held = rows.setdefault((item.table, item.names), item.values)
        if held is not item.values:
            item.table.merge(held, item.values)

    def take(self, row_count: int) -> tuple[list[Row], list[Event]]:
        """Remove the oldest rows and all events, to be numbered and sent."""
        rows = self._take_oldest(row_count)
        if self._unreported_drops:
            rows.append(_drop_row(self._unreported_drops))
            self._unreported_drops = 0
        events = [event for events in self._events.values() for event in events]
        self._events.clear()
        return rows, events

    def _take_oldest(self, row_count: int) -> list[Row]:
        taken: list[Row] = []
        for minute in sorted(self._minutes):
            rows = self._minutes[minute]
            while rows and len(taken) < row_count:
                (table, names), values = rows.popitem()
                taken.append(Row(table, names, minute, values))
            if rows:
                break
            del self._minutes[minute]
        return taken

    def trim(self, limit_rows: float | None = None) -> int:
        """Drop stale calls, and the oldest rows past the limit. Return the runs dropped."""
        self.calls = [call for call in self.calls if not call.is_confirmed]
        excess = sum(map(len, self._minutes.values())) + sum(len(c.batch.rows) for c in self.calls)
        excess = int(max(excess - (LIMIT_ROWS if limit_rows is None else limit_rows), 0))
        dropped = 0
        for call in self.calls:
            # Once its guard may be gone, sending a batch again could count it twice.
            is_stale = time.time() - call.sealed_at > GUARD_SECONDS - 2 * 3600
            if excess > 0 or is_stale:
                # The count goes out under the batch's own number. If the batch did arrive,
                # Redis ignores the count, so no run is both stored and reported as dropped.
                runs = _runs_in(call.batch.rows)
                kept = [row for row in call.batch.rows if row.table is DROPS]
                excess -= len(call.batch.rows) - len(kept) - bool(runs)
                call.batch.rows = [*kept, _drop_row(runs)] if runs else kept
                dropped += runs
        runs = self._drop(self._take_oldest(excess))
        return dropped + runs

    def _drop(self, rows: list[Row]) -> int:
        runs = _runs_in(rows)
        earlier = sum(sum(row.values.values()) for row in rows if row.table is DROPS)
        self._unreported_drops += runs + earlier
        return runs

    def count_runs(self) -> int:
        calls = [call for call in self.calls if not call.is_confirmed]
        return _runs_in(self._rows()) + sum(_runs_in(call.batch.rows) for call in calls)

    def _rows(self) -> list[Row]:
        return [
            Row(*series, minute, values)
            for minute, rows in self._minutes.items()
            for series, values in rows.items()
        ]

    def dump(self) -> bytes:
        """Return all of it, for ``load`` in another process."""
        events = [event for events in self._events.values() for event in events]
        calls = [
            (call.writer_id, call.sequence, call.sealed_at, dump_batch(call.batch))
            for call in self.calls
            if not call.is_confirmed
        ]
        document = {
            "unnumbered": dump_batch(Batch(self._rows(), events)),
            "calls": calls,
            "commands": list(self.commands),
            "drops": self._unreported_drops,
        }
        return json.dumps(document, separators=(",", ":")).encode()

    def load(self, data: bytes, *, is_expired: bool) -> int:
        """Add another process's backlog, or only count its runs as dropped. Return that count."""
        document = json.loads(data)
        unnumbered = load_batch(*document["unnumbered"])
        self.calls += [
            Call(load_batch(*batch), writer_id, sequence, sealed_at)
            for writer_id, sequence, sealed_at, batch in document["calls"]
        ]
        self.commands += document["commands"]
        self._unreported_drops += document["drops"]
        if is_expired:
            return self._drop(unnumbered.rows)
        for row in unnumbered.rows:
            self.add(row)
        for event in unnumbered.events:
            self.add(event)
        return 0


def _runs_in(rows: list[Row]) -> int:
    runs = sum(count_runs(row.values) for row in rows if row.table is JOBS)
    return runs + sum(sum(row.values.values()) for row in rows if row.table is SKIPS)


def _drop_row(runs: int) -> Row:
    return Row(DROPS, (), int(time.time() // 60) * 60, {DROPS.positions["runs"]: runs})
