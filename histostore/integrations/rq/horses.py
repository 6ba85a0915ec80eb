"""Work horses. A horse records its job and leaves it for the worker to send, or dies trying."""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import rq.worker
from rq.job import Job, JobStatus
from rq.version import VERSION

from histostore import settings
from histostore.integrations.common import guarded
from histostore.integrations.rq.jobs import due_at, job_class_of, runs_again
from histostore.journal import files, status_reader
from histostore.process.runtime import become_pool_child, runtime
from histostore.recording.attempts import UNKNOWN, Attempts, error_of_lost_job, outcome_of

if TYPE_CHECKING:
    from resource import struct_rusage

    from histostore.fleet import Reporter

# A spawned horse is a new interpreter: the environment is all that it shares with its worker.
_WORKER_VARIABLE = "HISTOSTORE_RQ_WORKER"
_HORSE_SETTINGS = ("insights", "live", "error_messages", "flush_interval")
# RQ 2 spawns its own worker class whatever ours is, so that horse cannot record.
_SPAWNED_HORSES_ARE_SILENT = VERSION.startswith("2.")
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


@guarded
def become_horse(worker_name: str) -> bool:
    """Take on the worker's settings. False means that the worker records nothing."""
    if _WORKER_VARIABLE not in os.environ:
        return False
    handover_key, shared_settings = json.loads(os.environ.pop(_WORKER_VARIABLE))
    settings.set_current(replace(settings.current(), enabled=True, **shared_settings))
    become_pool_child(worker_name, runs_one_job=True, handover_key=handover_key)
    runtime().prepare_for_runs()
    return True


@dataclass
class _Horse:
    job: Job
    due_at: float
    started: float
    has_ended: bool = False
    wait_status: int = 0
    peak_bytes: int | None = None
    killed_reason: str | None = None


class Horses:
    """The worker's side of its horses, of which there is one at a time."""

    def __init__(self, worker: rq.worker.Worker, attempts: Attempts) -> None:
        self._worker = worker
        self._attempts = attempts
        self._horse: _Horse | None = None
        self._marker: tuple[int, str] | None = None
        self._is_silent = _SPAWNED_HORSES_ARE_SILENT and isinstance(worker, rq.worker.SpawnWorker)
        self._worker_counters = (0.0, 0.0, 0.0)

    @guarded
    def expect(self, job: Job) -> None:
        own = runtime()
        settings.set_current(own.settings)  # or every forked horse would parse them again
        if self._marker is None:
            with suppress(OSError):
                status_reader.sweep(own.folder)
                self._marker = status_reader.watch(own.folder, os.getpid())
        own.handover.collect_from_children()
        self._horse = _Horse(job, due_at(job), time.perf_counter())
        if not self._is_silent:
            shared = {name: getattr(own.settings, name) for name in _HORSE_SETTINGS}
            os.environ[_WORKER_VARIABLE] = json.dumps([own.handover.key, shared])

    def note_end(self, pid: int | None, status: int | None, usage: struct_rusage | None) -> None:
        if self._horse is not None:
            self._horse.has_ended = True
            if status is not None and usage is not None:
                self._horse.wait_status = status
                self._horse.peak_bytes = usage.ru_maxrss * _MAXRSS_UNIT_BYTES

    def note_killed(self, *, by_timeout: bool) -> None:
        if self._horse is not None:
            self._horse.killed_reason = "timeout" if by_timeout else "crashed"

    def close(self) -> None:
        marker, self._marker = self._marker, None
        if marker is not None:
            files.release(*marker)

    @guarded
    def settle(self, reporter: Reporter | None) -> None:
        """Record the job if its horse could not, and tell a given reporter of an unplanned end."""
        os.environ.pop(_WORKER_VARIABLE, None)
        horse, self._horse = self._horse, None
        if horse is None or not horse.has_ended:
            return  # the worker is quitting on an error; the horse will record the job itself
        job, reason = horse.job, horse.killed_reason
        job_class, is_recorded = self._count_silent(horse) if self._is_silent else _collect(horse)
        if not is_recorded:
            # The status is the worker's own only if RQ has handled the horse's death.
            status = job.get_status(refresh=False)
            self._attempts.record_ended(
                job_class,
                job.origin,
                job.id,
                outcome=outcome_of(failed=True, runs_again=bool(reason) and runs_again(status)),
                error=error_of_lost_job(reason),
                seconds=time.perf_counter() - horse.started,
                due_at=horse.due_at,
            )
            if reason is None and status != JobStatus.STOPPED:
                reason = "crashed"  # os._exit(0), which RQ takes for a normal end
        if reason is not None and reporter is not None:
            was_signalled = os.WIFSIGNALED(horse.wait_status)
            reporter.worker_ended(
                reason,
                job_class=job_class,
                signal=os.WTERMSIG(horse.wait_status) if was_signalled else None,
                memory_bytes=horse.peak_bytes,
            )

    def _count_silent(self, horse: _Horse) -> tuple[str, bool]:
        """Record what the horse added to RQ's counters for this worker, in one round trip.

        The job's own record will not do: it may be deleted at once, or be running elsewhere again.
        """
        job = horse.job
        with self._worker.connection.pipeline(transaction=False) as pipeline:
            pipeline.hmget(
                self._worker.key, ["successful_job_count", "failed_job_count", "total_working_time"]
            )
            pipeline.hget(job.key, "status")
            counters, status = pipeline.execute()
        before, now = self._worker_counters, tuple(float(value or 0) for value in counters)
        self._worker_counters = (now[0], now[1], now[2])
        job_class, succeeded = job_class_of(job, self._attempts), now[0] > before[0]
        if horse.killed_reason or not (succeeded or now[1] > before[1]):
            return job_class, False
        again = not succeeded and status not in (None, b"failed", b"stopped")
        self._attempts.record_ended(
            job_class,
            job.origin,
            job.id,
            outcome=outcome_of(failed=not succeeded, runs_again=again),
            seconds=now[2] - before[2],
            due_at=horse.due_at,
        )
        return job_class, True


def _collect(horse: _Horse) -> tuple[str, bool]:
    """Take the horse's status file. Return the job that it names, and whether that is recorded."""
    for status in status_reader.read_children(runtime().folder, os.getpid()):
        if not status.is_alive and files.remove(status.path):
            job_class = status.jobs[0].job_class if status.jobs else UNKNOWN
            return job_class, status.was_closed and not status.jobs
    return UNKNOWN, horse.wait_status == 0 and horse.killed_reason is None
