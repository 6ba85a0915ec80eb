"""The life of an arq worker: one process with no supervisor, which sends cron jobs to itself."""

import functools
import signal
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from arq.cron import next_cron

from histostore.integrations.arq.broker import ArqBroker
from histostore.integrations.arq.jobs import JobHooks
from histostore.integrations.life_cycle import LifeCycle, worker_name
from histostore.process.declarer import Declared, in_words, start_declaring
from histostore.process.live import WorkerInfo
from histostore.recording.attempts import Attempts
from histostore.storage.schema.schedules import Definition

_CRON_FIELDS = ("month", "day", "weekday", "hour", "minute", "second")


def follow_worker(worker: Any, attempts: Attempts) -> None:
    if not hasattr(worker, "_histostore_life"):  # with --watch, it starts many times
        worker._histostore_life = _connect(worker, attempts)
    queue, broker = worker.queue_name, ArqBroker(vars(worker))
    info = WorkerInfo(
        worker_name("arq"), lambda: [queue], lambda: worker.max_jobs, broker=broker, polls=True
    )
    worker._histostore_life.start(info)

    def declared(job: Any) -> Declared:
        fields = {name: getattr(job, name) for name in _CRON_FIELDS}
        text = in_words({**fields, "second": job.second or None})
        job_class, zone = attempts.name_of(job.name, ((), {})), worker.timezone
        facts = job.name, job_class, queue, "arq", text, str(zone)
        definition = Definition(*facts, has_several_senders=not job.unique)
        return Declared(definition, functools.partial(_due_after, fields, zone))

    scheduler = f"arq-cron:{queue}"
    found = {scheduler: [declared(job) for job in worker.cron_jobs]}
    start_declaring(scheduler, lambda: found, attempts.is_ignored, of_scheduler=True)


def _connect(worker: Any, attempts: Attempts) -> LifeCycle:
    life, on_shutdown = LifeCycle("arq", attempts), worker.on_shutdown

    async def shut_down(ctx: dict[Any, Any]) -> None:
        try:
            if on_shutdown is not None:
                await on_shutdown(ctx)
        finally:
            life.stop()

    JobHooks(worker, attempts)
    worker.on_shutdown = shut_down
    # The loop handles a signal only once a job lets it, and that may be never.
    for number in (signal.SIGINT, signal.SIGTERM) if worker._handle_signals else ():
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, life.before(handler))
            signal.siginterrupt(number, False)  # as the loop had it
    return life


def _due_after(fields: dict[str, Any], zone: Any, at: float) -> Iterator[float]:
    moment = datetime.fromtimestamp(int(at), zone)
    while True:
        moment = next_cron(moment, **fields, microsecond=0)
        yield moment.timestamp()
