"""Work horses. A forked one writes into a journal that its worker has made, and opens nothing."""

import json
import os
import pickle
from contextlib import suppress
from dataclasses import replace
from typing import Any

import rq.worker
from rq.job import Job, JobStatus
from rq.version import VERSION

from histostore import settings
from histostore.integrations.common import guarded, warn_once
from histostore.integrations.life_cycle import LifeCycle, start_child
from histostore.integrations.rq.jobs import facts_of, runs_again
from histostore.journal.processes import MAXRSS_UNIT_BYTES
from histostore.process.lending import Lender
from histostore.process.runtime import runtime
from histostore.reasons import CRASHED, SHUTDOWN
from histostore.recording.attempts import UNKNOWN, Attempts, outcome_of

# A spawned horse is a new interpreter: the environment is all that it shares with its worker.
_WORKER_VARIABLE = "HISTOSTORE_RQ_WORKER"
_HORSE_SETTINGS = "insights live error_messages flush_interval expected_errors profile_rate"
# A method brings its object along, and no process starts with a variable of over 128 kB.
_MOST_OPTION_BYTES = 16_000
# RQ 2 spawns its own worker class whatever ours is, so that horse cannot record.
_SPAWNED_HORSES_ARE_SILENT = VERSION.startswith("2.")


class Horses:
    """The worker's side of its horses, of which there is one at a time."""

    def __init__(self, worker: rq.worker.Worker, attempts: Attempts, life: LifeCycle) -> None:
        # Once the horse has ended: its pid, wait status and usage, and why RQ says it was killed.
        self.ending: tuple[Any, ...] | None = None
        self.killed_reason: str | None = None
        self.options: tuple[Any, ...] = ()  # the constructor's, which RQ does not give a new one
        self._worker = worker
        self._attempts = attempts
        self._life = life
        self._lender = Lender()
        self._spawns = isinstance(worker, getattr(rq.worker, "SpawnWorker", ()))
        self._is_silent = _SPAWNED_HORSES_ARE_SILENT and self._spawns
        self._worker_counters = [0.0, 0.0, 0.0]

    def pids(self) -> list[int]:
        return [pid] if (pid := self._worker.horse_pid) and not self._is_silent else []

    @guarded
    def expect(self) -> None:
        self.ending = self.killed_reason = None
        if not self._spawns:
            self._lender.lend()
        elif not self._is_silent:
            own = runtime()
            shared = {name: getattr(own.settings, name) for name in _HORSE_SETTINGS.split()}
            options = [*map(_pickled, self.options)]
            os.environ[_WORKER_VARIABLE] = json.dumps([own.collector.key, shared, options])

    @guarded
    def become_horse(self) -> bool:
        """Take on the worker's settings. False means that the worker records nothing."""
        if self._lender.borrow():
            return True
        if _WORKER_VARIABLE not in os.environ:
            return False
        key, shared_settings, options = json.loads(os.environ.pop(_WORKER_VARIABLE))
        options = [guarded(pickle.loads)(bytes.fromhex(each)) for each in options]
        self._attempts.set_options(None, *options)
        settings.set_current(replace(settings.current(), enabled=True, **shared_settings))
        start_child(self._worker.name, runs_one_job=True, awaits_parent=True, store_key=key)
        runtime().prepare_for_runs()
        return True

    @guarded
    def settle(self, job: Job) -> None:
        """Say how the horse ended, unless it has recorded its job and left in good order."""
        if self._spawns:
            os.environ.pop(_WORKER_VARIABLE, None)
        if self.ending is None:
            self._lender.let_go()  # the worker quits on an error; the horse will record the job
        elif not (self._lender.take_back() or (self._is_silent and self._count_silent(job))):
            self._tell(job, *self.ending)
            self._lender.let_go()

    def _tell(self, job: Job, pid: int, wait_status: int, usage: Any) -> None:
        # The status is the worker's own only if RQ has handled the horse's death.
        status, reason = job.get_status(refresh=False), self.killed_reason
        # Naming the job would unpickle it, and so import its modules into every later horse.
        facts: Any = facts_of(job) if self._is_silent else (UNKNOWN, job.origin, job.id)
        is_clean = not (wait_status or reason or self._is_silent)
        self._life.child_ended(
            pid,
            # A job that calls os._exit(0) looks like a normal end to RQ, but is still running.
            reason or (SHUTDOWN if status == JobStatus.STOPPED else None if is_clean else CRASHED),
            job=None if is_clean else self._attempts.job(*facts),
            outcome=outcome_of(failed=True, runs_again=bool(reason) and runs_again(status)),
            signal=os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else 0,
            memory_bytes=usage.ru_maxrss * MAXRSS_UNIT_BYTES if usage else 0,
        )

    def _count_silent(self, job: Job) -> bool:
        """Record what the horse added to RQ's counters for this worker, in one round trip.

        The job's own record will not do: it may be deleted at once, or be running elsewhere again.
        """
        with self._worker.connection.pipeline(transaction=False) as pipeline:
            pipeline.hmget(
                self._worker.key, ["successful_job_count", "failed_job_count", "total_working_time"]
            )
            pipeline.hget(job.key, "status")
            counters, status = pipeline.execute()
        before, self._worker_counters = self._worker_counters, [float(n or 0) for n in counters]
        now = self._worker_counters
        succeeded = now[0] > before[0]
        if self.killed_reason or not (succeeded or now[1] > before[1]):
            return False
        again = not succeeded and status not in (None, b"failed", b"stopped")
        outcome = outcome_of(failed=not succeeded, runs_again=again)
        self._attempts.record_ended(*facts_of(job), outcome=outcome, seconds=now[2] - before[2])
        return True


def _pickled(option: Any) -> str:
    with suppress(Exception):
        data = pickle.dumps(option)
        if getattr(option, "__module__", None) != "__main__" and len(data) < _MOST_OPTION_BYTES:
            return data.hex()
    warn_once(f"histostore leaves out {option!r}: a spawned horse cannot import it from a module")
    return pickle.dumps(None).hex()
