"""What an instrumented Huey does beside its own work, where there is no hook for it."""

from __future__ import annotations

import inspect
import os
import time
from traceback import walk_stack
from typing import Any

from huey import Huey

from histostore.integrations.common import call_before, guarded
from histostore.integrations.huey import messages
from histostore.integrations.huey.broker import HueyBroker
from histostore.integrations.huey.schedules import as_scheduled, follow_consumer
from histostore.integrations.huey.tasks import DUE_AT, TaskHooks
from histostore.integrations.life_cycle import LifeCycle, start_child, stop_child, worker_name
from histostore.process.live import WorkerInfo
from histostore.process.queue_sampler import QueueSampler
from histostore.process.runtime import runtime
from histostore.reasons import CRASHED
from histostore.recording.attempts import Attempts

# An attribute of a task on its way into or out of the schedule. It gets no stamp: it is due at its
# eta however late the scheduler is, and the schedule holds equal messages only once.
_IS_SCHEDULED = "_histostore_is_scheduled"

# The messages that these read have left the storage, unlike those that pending() lists.
_TAKING_CODES = [inspect.unwrap(each).__code__ for each in (Huey.dequeue, Huey.read_schedule)]


class Instrumented(Huey):  # type: ignore[misc]
    _histostore_consumer: ConsumerHooks | None = None

    def _connect_histostore(self) -> None:
        self._histostore_tasks = TaskHooks(self)
        messages.add_stamping(self.serializer)

    def create_consumer(self, **options: Any) -> Any:
        def start() -> None:
            self._histostore_consumer = ConsumerHooks(consumer, self._histostore_tasks.attempts)
            self._histostore_consumer.start()

        consumer = super().create_consumer(**options)
        call_before(consumer, "start", start)
        return consumer

    def notify_interrupted_tasks(self) -> None:
        """A consumer's last step. On SIGHUP it then replaces itself, without atexit."""
        super().notify_interrupted_tasks()
        self._histostore_tasks.finish_all()
        if self._histostore_consumer is not None:
            self._histostore_consumer.life.stop()

    def execute(self, task: Any, timestamp: Any = None) -> Any:
        if self._histostore_consumer is not None:
            self._histostore_consumer.tasks_taken += 1
        try:
            result = super().execute(task, timestamp)
        except BaseException as error:
            self._histostore_tasks.finish(task, error)
            if self._histostore_consumer is not None and isinstance(error, SystemExit):
                self._histostore_consumer.has_task_exited = True
            raise
        self._histostore_tasks.finish(task)
        return result

    def serialize_task(self, task: Any) -> Any:
        self._histostore_tasks.notice_sending(task)
        sent_at = None if vars(task).pop(_IS_SCHEDULED, False) else time.time()
        return messages.write(super().serialize_task, task, sent_at)

    def deserialize_task(self, data: bytes) -> Any:
        try:
            task, due_at = messages.read(self, super().deserialize_task, data)
        except Exception as error:
            callers = walk_stack(inspect.currentframe())
            if any(frame.f_code in _TAKING_CODES for frame, _ in callers):
                self._histostore_tasks.record_unreadable(data, error)
            raise
        setattr(task, DUE_AT, due_at)
        return task

    def read_periodic(self, timestamp: Any = None) -> Any:
        return [as_scheduled(task) for task in super().read_periodic(timestamp)]

    def add_schedule(self, task: Any) -> Any:
        setattr(task, _IS_SCHEDULED, True)
        return super().add_schedule(task)

    def read_schedule(self, timestamp: Any = None) -> Any:
        if self._histostore_consumer is not None:
            self._histostore_consumer.start_in_scheduler()
        tasks = super().read_schedule(timestamp)
        for task in tasks:
            setattr(task, _IS_SCHEDULED, True)
        return tasks


class ConsumerHooks:
    """Translates the hooks of a consumer, and of its worker processes if it has any."""

    def __init__(self, consumer: Any, attempts: Attempts) -> None:
        self.life = LifeCycle("huey", attempts)
        self.tasks_taken = 0
        self.has_task_exited = False
        self._consumer = consumer
        self._name = worker_name("huey", os.getpid())
        self._forks = consumer.worker_type == "process"
        self._attempts = attempts
        self._has_started_in_scheduler = False
        self._max_tasks: int | None = getattr(consumer, "max_tasks", None)  # from Huey 3 on

    @guarded
    def start(self) -> None:
        consumer, huey = self._consumer, self._consumer.huey
        info = WorkerInfo(
            self._name,
            queues=lambda: [huey.name],
            slots=lambda: consumer.workers,
            broker=None if self._forks else HueyBroker(huey),
            children=self._worker_pids if self._forks else None,
        )
        self.life.start(info)
        consumer.stop = self.life.before(consumer.stop)
        if self._forks:
            huey.on_startup("histostore")(self._start_child)
            huey.on_shutdown("histostore")(self._stop_child)

    @guarded
    def start_in_scheduler(self) -> None:
        """A process that forks must keep off the storage: its children would share a connection."""
        if not self._has_started_in_scheduler:
            self._has_started_in_scheduler, own = True, runtime()
            if self._forks and own.settings.enabled and own.settings.live:
                QueueSampler(own.settings, HueyBroker(self._consumer.huey), own.add_row).start()
            follow_consumer(self._consumer, self._attempts)

    def _worker_pids(self) -> list[int]:
        return [process.pid for _, process in self._consumer.worker_threads if process.pid]

    def _start_child(self) -> None:
        start_child(self._name, runs_one_job=self._max_tasks == 1, awaits_parent=False)

    def _stop_child(self) -> None:
        is_used_up = self._max_tasks and self.tasks_taken >= self._max_tasks
        stop_child(CRASHED if self.has_task_exited else "max_jobs" if is_used_up else None)
