"""What waits for Redis, and what is given up when too much does."""

import time
from collections import defaultdict, deque

from histostore.recording.buffer import count_runs
from histostore.storage.batches import GUARD_SECONDS, Row
from histostore.storage.tables import DROPS, JOBS, Event, Stream, Table
from histostore.storage.writer import Call

# An hour of 200 classes that run every minute is 12,000 rows.
LIMIT_ROWS = 15_000
_EVENTS_PER_STREAM = 500


class Backlog:
    """Rows merged by series and minute, so that its size does not grow with the job rate."""

    def __init__(self) -> None:
        self._minutes: dict[int, dict[tuple[Table, tuple[str, ...]], dict[int, int]]] = {}
        self._events: dict[Stream, deque[Event]] = defaultdict(
            lambda: deque(maxlen=_EVENTS_PER_STREAM)
        )
        self._unreported_drops = 0

    def __bool__(self) -> bool:
        return bool(self._minutes or self._events or self._unreported_drops)

    def add(self, item: Row | Event) -> None:
        if isinstance(item, Event):
            self._events[item.stream].append(item)
            return
        rows = self._minutes.setdefault(item.at, {})
        held = rows.setdefault((item.table, item.names), item.values)
        if held is not item.values:
            item.table.merge(held, item.values)

    def take(self, row_count: int) -> tuple[list[Row], list[Event]]:
        """Remove the oldest rows and all events, for sending."""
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

    def trim(self, unconfirmed: list[Call]) -> int:
        """After a failed flush, drop the oldest rows past the limit. Return the runs dropped."""
        excess = sum(map(len, self._minutes.values())) - LIMIT_ROWS
        excess += sum(len(call.batch.rows) for call in unconfirmed)
        dropped = 0
        for call in unconfirmed:
            # Once its guard may have expired, sending a batch again could count it twice.
            is_stale = time.time() - call.sealed_at > GUARD_SECONDS - 2 * 3600
            if excess > 0 or is_stale:
                # The count goes out under the batch's own number. If the batch did arrive,
                # Redis ignores the count, so no run is both stored and reported as dropped.
                runs = _runs_in(call.batch.rows)
                kept = [row for row in call.batch.rows if row.table is DROPS]
                excess -= len(call.batch.rows) - len(kept) - bool(runs)
                call.batch.rows = [*kept, _drop_row(runs)] if runs else kept
                dropped += runs
        runs = _runs_in(self._take_oldest(excess))
        self._unreported_drops += runs
        return dropped + runs

    def count_runs(self, unconfirmed: list[Call]) -> int:
        # Copies, because the exit hook asks while the heartbeat may still be at work.
        rows = [row for call in unconfirmed for row in call.batch.rows]
        for minute, held in self._minutes.copy().items():
            rows += [Row(*series, minute, values.copy()) for series, values in held.copy().items()]
        return _runs_in(rows)


def _runs_in(rows: list[Row]) -> int:
    return sum(count_runs(row.values) for row in rows if row.table is JOBS)


def _drop_row(runs: int) -> Row:
    return Row(DROPS, (), int(time.time() // 60) * 60, {DROPS.positions["runs"]: runs})
