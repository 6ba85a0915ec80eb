"""The long-lived RQ worker's side of a work horse: what its job did, and how it ended."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import rq.worker
from rq.job import Job, JobStatus
from rq.version import VERSION

from histostore.integrations._common import guarded
from histostore.integrations._rq_horse import Pipe, Report
from histostore.integrations._rq_jobs import (
    UNKNOWN_JOB_CLASS,
    job_class_of,
    outcome_after_failure,
    wait_seconds_of,
)
from histostore.recording import lifecycle

if TYPE_CHECKING:
    from resource import struct_rusage

    from histostore.fleet import Reporter

# RQ 2 spawns its own worker class whatever ours is, so that horse cannot report.
_SPAWNED_HORSES_ARE_SILENT = VERSION.startswith("2.")
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass
class _Horse:
    job: Job
    wait_seconds: float | None
    pipe: Pipe
    has_ended: bool = False
    wait_status: int = 0
    peak_bytes: int | None = None
    killed_reason: str | None = None


class HorseWatch:
    """Follows one worker's horses, of which there is one at a time."""

    def __init__(self, worker: rq.worker.Worker, is_ignored: Callable[[str], bool]) -> None:
        self._worker = worker
        self._is_ignored = is_ignored
        self._horse: _Horse | None = None
        self._is_silent = _SPAWNED_HORSES_ARE_SILENT and isinstance(worker, rq.worker.SpawnWorker)
        self._worker_counters = (0.0, 0.0, 0.0)

    @guarded
    def expect_horse(self, job: Job) -> None:
        recorder = lifecycle.current_recorder()
        measure_cost = recorder is not None and recorder.settings.insights
        self._horse = _Horse(job, wait_seconds_of(job), Pipe(measure_cost=measure_cost))

    def leave(self) -> None:
        """Called in the horse, which has a copy of this object if it was forked."""
        if self._horse is not None:
            self._horse.pipe.leave_to_worker()

    def note_end(self, pid: int | None, status: int | None, usage: struct_rusage | None) -> None:
        if self._horse is not None:
            self._horse.has_ended = True
            if status is not None and usage is not None:
                self._horse.wait_status = status
                self._horse.peak_bytes = usage.ru_maxrss * _MAXRSS_UNIT_BYTES

    def note_killed(self, *, by_timeout: bool) -> None:
        if self._horse is not None:
            self._horse.killed_reason = "timeout" if by_timeout else "crashed"

    @guarded
    def settle(self, reporter: Reporter | None) -> None:
        """Record the horse's job, and tell the reporter, if given one, of an unplanned end."""
        horse, self._horse = self._horse, None
        if horse is None:
            return
        report = horse.pipe.collect()
        if self._is_silent and horse.has_ended:
            report = self._report_from_counters(horse)
        report = report or Report(UNKNOWN_JOB_CLASS, horse.wait_seconds)
        reason = horse.killed_reason
        if report.outcome is None:
            if not horse.has_ended:
                return  # the worker is quitting on an error; the horse will record the job itself
            # The status is the worker's own word only if RQ has handled the horse's death.
            status = horse.job.get_status(refresh=False)
            report.outcome = outcome_after_failure(status) if reason else "failure"
            if reason is None and status != JobStatus.STOPPED:
                reason = "crashed"  # os._exit(0), which RQ takes for a normal end
        report.record(horse.job.origin, self._is_ignored)
        if reason is not None and reporter is not None:
            was_signalled = os.WIFSIGNALED(horse.wait_status)
            reporter.worker_ended(
                reason,
                job_class=report.job_class,
                signal=os.WTERMSIG(horse.wait_status) if was_signalled else None,
                memory_bytes=horse.peak_bytes,
            )

    def _report_from_counters(self, horse: _Horse) -> Report:
        """Read what the horse added to RQ's counters for this worker, in one round trip.

        The job's own record will not do: it may be deleted at once, or be running elsewhere again.
        """
        with self._worker.connection.pipeline(transaction=False) as pipeline:
            pipeline.hmget(
                self._worker.key, ["successful_job_count", "failed_job_count", "total_working_time"]
            )
            pipeline.hget(horse.job.key, "status")
            counters, status = pipeline.execute()
        before, now = self._worker_counters, tuple(float(value or 0) for value in counters)
        self._worker_counters = (now[0], now[1], now[2])
        report = Report(job_class_of(horse.job), horse.wait_seconds)
        if now[0] > before[0]:
            report.outcome, report.seconds = "success", max(now[2] - before[2], 0.0)
        elif now[1] > before[1]:
            is_over = status in (None, b"failed", b"stopped")
            report.outcome = "failure" if is_over else "retry"
        return report
