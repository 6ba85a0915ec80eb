"""The schedules of ``rq cron`` and of rq-scheduler, which a worker reads from RQ's Redis.

Neither stores its time zone, so we take only the next due time, as the scheduler worked it out.
"""

import math
import os
import time
from contextlib import suppress
from typing import Any

import rq.defaults
from rq.job import Job

from histostore.integrations.common import guarded
from histostore.integrations.heads import address_of
from histostore.integrations.rq.jobs import epoch_seconds_of, facts_of, function_in
from histostore.process.declarer import Declared, every, start_declaring
from histostore.recording.attempts import Attempts
from histostore.storage.schema.schedules import Definition

# Only from RQ 3.1 does its cron say which jobs it has sent.
_HAS_CRON = hasattr(rq.defaults, "DEFAULT_CRON_JOB_HISTORY_LIMIT")
if _HAS_CRON:
    from rq.cron import CronScheduler

_CRON_JOBS_FRESH_SECONDS = 1
_SCHEDULED_JOBS = "rq:scheduler:scheduled_jobs"
# Single jobs share that set, and an application may have very many.
_SCHEDULED_JOBS_READ = 5000
# Twice the time between rq-scheduler's looks at that set, by default.
_OVERDUE_SECONDS = 120


class RqSchedules:
    def __init__(self, worker: Any, attempts: Attempts) -> None:
        self._worker, self._attempts = worker, attempts
        self._cron_jobs: list[Any] = []
        self._cron_jobs_read_at = -math.inf
        self._single_jobs: set[bytes] = set()

    @guarded
    def start(self, redis: Any) -> None:
        """`redis` is a client that the worker's own thread does not use."""
        self._redis = redis
        role = f"rq {address_of(redis)}"
        start_declaring(role, self._read, self._attempts.is_ignored, of_scheduler=True)

    @guarded
    def refresh(self) -> None:
        """Call it before each job's fork, once the worker is busy: until then a stop raises."""
        if time.monotonic() > self._cron_jobs_read_at + _CRON_JOBS_FRESH_SECONDS:
            self._cron_jobs_read_at = time.monotonic()
            crons = _crons(self._worker.connection)
            self._cron_jobs = [each for cron in crons for each in cron.get_jobs()]

    @guarded
    def schedule_of(self, job: Job) -> str | None:
        if job.meta and _repeats(job.meta):
            return _name_of(job)
        if self._cron_jobs_read_at == -math.inf:  # a spawned horse inherits nothing
            self.refresh()
        # RQ describes such a job as a call of its function.
        called = (job.description or "").partition("(")[0]
        for each in self._cron_jobs:
            is_alike = called.endswith(each.func_name.rpartition(".")[2])
            if is_alike and self._worker.connection.zscore(each.job_history_key, job.id):
                return str(each.name)
        return None

    def _read(self) -> dict[str, list[Declared]]:
        found: dict[str, list[Declared]] = {}
        # The record of a cron that was killed stays for a while, beside that of its successor.
        for cron in sorted(_crons(self._redis), key=lambda each: each.created_at, reverse=True):
            own = found.setdefault(f"rq-cron:{os.path.basename(cron.config_file)}", [])
            taken = {each.definition.name for each in own}
            for job in (each for each in cron.get_jobs() if each.name not in taken):
                due_at = job.next_enqueue_time and epoch_seconds_of(job.next_enqueue_time)
                job_class = self._attempts.name_of(job.func_name, (job.args, job.kwargs))
                text = _text(job.cron, job.interval)
                own.append(_declared(due_at, job.name, job_class, job.queue_name, "rq", text, None))
        return found | {"rq-scheduler": self._of_rq_scheduler()}

    def _of_rq_scheduler(self) -> list[Declared]:
        """Its own ``get_jobs()`` deletes entries whose job is gone."""
        worker = self._worker
        due_at = dict(
            self._redis.zrange(_SCHEDULED_JOBS, 0, _SCHEDULED_JOBS_READ - 1, withscores=True)
        )
        self._single_jobs &= due_at.keys()
        ids = list(due_at.keys() - self._single_jobs)
        with self._redis.pipeline(transaction=False) as pipeline:
            for job_id in ids:
                pipeline.hget(worker.job_class.key_for(job_id.decode()), "meta")
            metas = pipeline.execute()
        for job_id, meta in zip(ids, metas, strict=True):
            self._single_jobs.add(job_id)
            with suppress(Exception):  # RQ too takes a meta that it cannot load for an empty one
                if meta and _repeats(worker.serializer.loads(meta)):
                    self._single_jobs.remove(job_id)
        repeating = sorted(job_id.decode() for job_id in due_at.keys() - self._single_jobs)
        found, jobs = [], worker.job_class.fetch_many(repeating, self._redis, worker.serializer)
        for job in filter(None, jobs):
            text = _text(job.meta.get("cron_string"), job.meta.get("interval"))
            job_class = name = _name_of(job)
            if self._attempts.namer is not None:
                job_class = self._attempts.name_of(name, facts_of(job)[5])
            facts = name, job_class, job.origin, "rq-scheduler", text, None
            found.append(_declared(due_at[job.id.encode()], *facts))
        return found


def _name_of(job: Job) -> str:
    """Unpickling would import the modules of its arguments into every later horse."""
    return function_in(job.description) or facts_of(job)[0]


def _declared(due_at: float | None, *definition: Any) -> Declared:
    due_times = [due_at] if due_at else []
    is_stalled = any(at < time.time() - _OVERDUE_SECONDS for at in due_times)
    return Declared(Definition(*definition), lambda at: due_times, due_at, is_stalled)


def _crons(redis: Any) -> list[Any]:
    return CronScheduler.all(redis, cleanup=False) if _HAS_CRON else []


def _repeats(meta: Any) -> bool:
    return bool(meta.get("cron_string") or meta.get("interval"))


def _text(cron: str | None, interval_seconds: float | None) -> str:
    return cron or every(interval_seconds or 0)
