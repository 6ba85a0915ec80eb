"""Translates the life of a consumer: its scheduler, and its worker processes if it has any."""

import functools
import time
from datetime import datetime, timezone
from typing import Any

from huey.consumer import Scheduler, Worker

from histostore.integrations.common import call_around, call_before
from histostore.integrations.huey.broker import HueyBroker
from histostore.integrations.huey.tasks import TaskHooks, name_of
from histostore.integrations.life_cycle import LifeCycle, start_child, stop_child, worker_name
from histostore.process.declarer import Declared, minutes_where, start_declaring
from histostore.process.live import WorkerInfo
from histostore.process.queue_sampler import QueueSampler
from histostore.process.runtime import runtime
from histostore.reasons import CRASHED
from histostore.recording.attempts import Attempts
from histostore.storage.schema.schedules import Definition


def follow_consumer(consumer: Any, tasks: TaskHooks) -> None:
    huey, forks, name = consumer.huey, consumer.worker_type == "process", worker_name("huey")
    life, max_tasks = LifeCycle("huey", tasks.attempts), getattr(consumer, "max_tasks", None)

    def start_in_scheduler(scheduler: Any) -> None:
        """A process that forks must keep off the storage: its children would share a connection."""
        if scheduler.huey is huey:
            if forks and (own := runtime()).settings.enabled and own.settings.live:
                QueueSampler(own.settings, HueyBroker(huey), own.add_row).start()
            _declare_schedules(huey, tasks.attempts, of_scheduler=bool(consumer.periodic))

    def end_child(shutdown: Any, worker: Any) -> None:
        shutdown(worker)
        if worker.huey is huey:
            is_used_up = max_tasks and worker.task_count >= max_tasks
            stop_child(CRASHED if tasks.has_exited else "max_jobs" if is_used_up else None)

    def end(notify_interrupted_tasks: Any) -> None:
        """A consumer's last step. On SIGHUP it then replaces itself, without atexit."""
        notify_interrupted_tasks()
        life.stop()

    def worker_pids() -> list[int]:
        return [process.pid for _, process in consumer.worker_threads if process.pid]

    info = WorkerInfo(
        name,
        queues=lambda: [huey.name],
        slots=lambda: consumer.workers,
        broker=None if forks else HueyBroker(huey),
        children=worker_pids if forks else None,
        polls=not huey.storage.blocking,
    )
    life.start(info)
    consumer.stop = life.before(consumer.stop)
    call_around(huey, "notify_interrupted_tasks", end)
    call_before(Scheduler, "initialize", start_in_scheduler)
    if forks:
        start = functools.partial(
            start_child, name, runs_one_job=max_tasks == 1, awaits_parent=False
        )
        huey.on_startup("histostore")(start)
        call_around(Worker, "shutdown", end_child)


def _declare_schedules(huey: Any, attempts: Attempts, *, of_scheduler: bool) -> None:
    """A periodic task has a predicate of the minute, and no text."""
    scheduler, zone = f"huey-scheduler:{huey.name}", "UTC" if huey.utc else time.tzname[0]

    def is_due(task: Any, at: float) -> bool:
        moment = datetime.fromtimestamp(at, timezone.utc if huey.utc else None)
        return bool(task.validate_datetime(moment.replace(tzinfo=None)))

    def declared(task: Any) -> Declared:
        job_class = attempts.name_of(name_of(task), task.data)
        definition = Definition(name_of(task), job_class, huey.name, "huey", None, zone)
        return Declared(definition, minutes_where(functools.partial(is_due, task)))

    def read() -> dict[str, list[Declared]]:
        tasks = huey._registry.periodic_tasks
        wanted = (task for task in tasks if not huey.is_revoked(task, peek=True))
        return {scheduler: [declared(task) for task in wanted]}

    start_declaring(scheduler, read, attempts.is_ignored, of_scheduler=of_scheduler)
