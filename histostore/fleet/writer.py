"""Turns what a reporter finds into rows and events, which the next flush sends."""

from __future__ import annotations

import time
import uuid

from histostore.fleet.deaths import Worker
from histostore.fleet.suspects import suspect_of
from histostore.fleet.usage import CoveredTime, UsageMean
from histostore.journal.status_reader import Status
from histostore.process.runtime import runtime
from histostore.reasons import SHUTDOWN
from histostore.recording.attempts import Attempts, error_of_lost_job
from histostore.storage.schema.fleet_tables import (
    FLEET,
    STOP_EVENTS,
    SUSPECTS,
    RestartEvent,
    Sample,
    Usage,
    usage_rows,
)
from histostore.storage.schema.tables import Event

_LATENESS_SECONDS = 2
_MAX_RUNNING_CLASSES = 8


class FleetWriter:
    """The records of one reporter."""

    def __init__(self, supervisor: str, queue_group: str, *, count_failures: bool) -> None:
        self._supervisor = supervisor
        self._queue_group = queue_group
        self._count_failures = count_failures
        self._id = uuid.uuid4().hex[:12]
        self._covered = CoveredTime()

    def add_sample(self, mean: UsageMean, *, is_last: bool = False) -> None:
        """Add the span that ends now. An empty last one only says that no more will come."""
        now, settings = time.time(), runtime().settings
        span = self._covered.claim(now, mean.seconds) if mean.seconds else None
        if span is None and not is_last:
            return
        start, end = span or (now, now)
        usage = mean.usage() if span else Usage()
        # Until the next sample has left the inbox, for readers that cannot fold it.
        valid_seconds = 2 * (settings.sample_interval + settings.flush_interval) + _LATENESS_SECONDS
        sample = Sample(self._id, self._supervisor, start, end, usage, now + valid_seconds, is_last)
        for at, row in usage_rows(start, end, usage):
            runtime().add_row(FLEET, (self._supervisor,), at, row)
        runtime().add_item(sample.to_event())
        if is_last:
            runtime().add_item(Event(STOP_EVENTS, now, self._supervisor))

    def add_restart(self, worker: Worker, reason: str) -> None:
        """Record a worker's end, unless it was planned."""
        if reason == SHUTDOWN:
            return
        if worker.status is not None:
            runtime().explain_silence(worker.status.worker_id)
        restart = RestartEvent(
            at=worker.died_at or time.time(),
            supervisor=self._supervisor,
            queue_group=self._queue_group,
            reason=reason,
            running=worker.running[:_MAX_RUNNING_CLASSES],
            signal=worker.signal,
            memory_bytes=worker.memory_bytes,
        )
        suspect = suspect_of(worker, reason)
        if suspect is not None:
            runtime().add_row(SUSPECTS, *suspect.row(restart))
            runtime().add_item(suspect.to_event(restart))
        for table, names, row in restart.rows():
            runtime().add_row(table, names, restart.at, row)
        runtime().add_item(restart.to_event())

    def add_lost_jobs(self, status: Status, *, always: bool = False) -> None:
        """Count each job that was running when its worker died as one failure."""
        for job in status.jobs:
            if (always or self._count_failures) and not job.is_ignored:
                error = error_of_lost_job(status.reason)
                Attempts().record_ended(job.job_class, job.queue, job.job_id, error=error)
