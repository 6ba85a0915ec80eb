"""Hands what a reporter finds to the recorder, whose heartbeat writes it exactly once."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable

from histostore.fleet.deaths import Worker
from histostore.fleet.ledger import BookedTime, UsageMean
from histostore.recording.lifecycle import current_recorder
from histostore.recording.slot_files import SlotContents
from histostore.storage.fleet_tables import FLEET, RestartEvent, Sample, Usage, usage_rows
from histostore.storage.tables import JOBS, Event, Table

_LATENESS_SECONDS = 2
_MAX_RUNNING_CLASSES = 8


class Books:
    """The records of one reporter."""

    def __init__(self, supervisor: str, queue_group: str) -> None:
        self._supervisor = supervisor
        self._queue_group = queue_group
        self._id = uuid.uuid4().hex[:12]
        self._booked = BookedTime()

    def add_sample(self, mean: UsageMean, sample_interval: float, *, is_last: bool = False) -> None:
        """Book the span that ends now. An empty last one only says that no more will come."""
        now = time.time()
        span = self._booked.book(now, mean.seconds) if mean.seconds else None
        if span is None and not is_last:
            return
        start, end = span or (now, now)
        usage = mean.usage() if span else Usage()
        valid_until = now + 2 * sample_interval + _LATENESS_SECONDS
        sample = Sample(self._id, self._supervisor, start, end, usage, valid_until, is_last)
        rows = usage_rows(start, end, usage)
        _send(((FLEET, (self._supervisor,), at, row) for at, row in rows), sample.to_event())

    def add_restart(self, worker: Worker, reason: str) -> None:
        event = RestartEvent(
            at=worker.died_at or time.time(),
            supervisor=self._supervisor,
            queue_group=self._queue_group,
            reason=reason,
            running=worker.running[:_MAX_RUNNING_CLASSES],
            signal=worker.signal,
            memory_bytes=worker.memory_bytes,
        )
        _send(
            ((table, names, event.at, row) for table, names, row in event.rows()), event.to_event()
        )

    def add_lost_jobs(self, slot: SlotContents) -> None:
        """Count each job that was running when its worker died as one failure."""
        if slot.jobs:
            _send((JOBS, names, time.time(), {"failures": 1}) for names in slot.jobs)


def _send(
    rows: Iterable[tuple[Table, tuple[str, ...], float, dict[str, int]]], event: Event | None = None
) -> None:
    recorder = current_recorder()
    if recorder is None:
        return
    for table, names, at, row in rows:
        recorder.add_row(table, names, at, row)
    if event is not None:
        recorder.add_event(event)
    recorder.wake()
