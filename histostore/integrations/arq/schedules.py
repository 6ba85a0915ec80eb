"""arq's cron jobs, which every worker sends to itself."""

import functools
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from arq.cron import next_cron

from histostore.process.declarer import Declared, in_words, start_declaring
from histostore.recording.attempts import Attempts
from histostore.storage.schema.schedules import Definition

_FIELDS = ("month", "day", "weekday", "hour", "minute", "second")


def schedule_of(worker: Any, function: str, job_id: str) -> str | None:
    """A job that was sent by hand has another id, unless cron's own ids are random too."""
    for job in worker.cron_jobs:
        if job.name == function:
            is_alike = not job.unique or job_id.startswith(f"{job.name}:")
            if job_id == job.job_id if job.job_id else is_alike:
                return function
    return None


def follow_worker(worker: Any, attempts: Attempts) -> None:
    scheduler = f"arq-cron:{worker.queue_name}"

    def declared(job: Any) -> Declared:
        fields = {name: getattr(job, name) for name in _FIELDS}
        text = in_words({**fields, "second": job.second or None})
        job_class, zone = attempts.name_of(job.name, ((), {})), str(worker.timezone)
        definition = Definition(job.name, job_class, worker.queue_name, "arq", text, zone)
        return Declared(definition, functools.partial(_due_after, fields, worker.timezone))

    schedules = [declared(job) for job in worker.cron_jobs if not attempts.is_ignored(job.name)]
    start_declaring(scheduler, lambda: {scheduler: schedules}, of_scheduler=True)


def _due_after(fields: dict[str, Any], zone: Any, at: float) -> Iterator[float]:
    moment = datetime.fromtimestamp(int(at), zone)
    while True:
        moment = next_cron(moment, **fields, microsecond=0)
        yield moment.timestamp()
