"""What an instrumented Huey does beside its own work, where there is no hook for it."""

from __future__ import annotations

import time
from contextvars import ContextVar
from typing import Any

from huey import Huey

from histostore.integrations.huey import messages
from histostore.integrations.huey.consumer import ConsumerHooks
from histostore.integrations.huey.schedules import marked
from histostore.integrations.huey.tasks import DUE_AT, TaskHooks

# An attribute of a task on its way into or out of the schedule. It gets no stamp: it is due at its
# eta however late the scheduler is, and the schedule holds equal messages only once.
_IS_SCHEDULED = "_histostore_is_scheduled"

# Whether the messages being read have left the storage, unlike those that pending() lists.
_is_taking: ContextVar[bool] = ContextVar("histostore_is_taking", default=False)


class Instrumented(Huey):  # type: ignore[misc]
    _histostore_consumer: ConsumerHooks | None = None

    def _connect_histostore(self) -> None:
        self._histostore_tasks = TaskHooks(self)
        self._histostore_tasks.connect()
        messages.add_stamping(self.serializer)

    def create_consumer(self, **options: Any) -> Any:
        consumer = super().create_consumer(**options)
        start_consumer = consumer.start

        def start() -> None:
            self._histostore_consumer = ConsumerHooks(consumer, self._histostore_tasks.attempts)
            self._histostore_consumer.start()
            start_consumer()

        consumer.start = start
        return consumer

    def notify_interrupted_tasks(self) -> None:
        """A consumer's last step. On SIGHUP it then replaces itself, without atexit."""
        super().notify_interrupted_tasks()
        self._histostore_tasks.finish_all()
        if self._histostore_consumer is not None:
            self._histostore_consumer.life.stop()

    def execute(self, task: Any, timestamp: Any = None) -> Any:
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
            if _is_taking.get():
                self._histostore_tasks.record_unreadable(data, error)
            raise
        setattr(task, DUE_AT, due_at)
        return task

    def dequeue(self) -> Any:
        task = _taking(super().dequeue)
        if task is not None and self._histostore_consumer is not None:
            self._histostore_consumer.tasks_taken += 1
        return task

    def read_periodic(self, timestamp: Any = None) -> Any:
        return [marked(task) for task in super().read_periodic(timestamp)]

    def add_schedule(self, task: Any) -> Any:
        setattr(task, _IS_SCHEDULED, True)
        return super().add_schedule(task)

    def read_schedule(self, timestamp: Any = None) -> Any:
        if self._histostore_consumer is not None:
            self._histostore_consumer.start_in_scheduler()
        tasks = _taking(super().read_schedule, timestamp)
        for task in tasks:
            setattr(task, _IS_SCHEDULED, True)
        return tasks


def _taking(read: Any, *args: Any) -> Any:
    token = _is_taking.set(True)
    try:
        return read(*args)
    finally:
        _is_taking.reset(token)
