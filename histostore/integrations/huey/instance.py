"""What an instrumented Huey does beside its own work, where there is no hook for it."""

import inspect
import time
from traceback import walk_stack
from typing import Any, cast

from huey import Huey

from histostore.integrations.common import call_before, holding
from histostore.integrations.huey import messages
from histostore.integrations.huey.consumer import follow_consumer
from histostore.integrations.huey.tasks import SCHEDULED_ID_ENDING, TaskHooks

# The messages that these read have left the storage, unlike those that pending() lists.
_TAKING_CODES = [inspect.unwrap(each).__code__ for each in (Huey.dequeue, Huey.read_schedule)]


def connect(huey: Huey) -> TaskHooks:
    if not isinstance(huey, _Instrumented):
        # A subclass, so that what other tools patch into Huey is called, whenever they patch it.
        huey.__class__ = type(type(huey).__name__, (_Instrumented, type(huey)), {})
        huey._histostore = TaskHooks(huey)
        messages.add_stamping(huey.serializer)
    return cast(TaskHooks, huey._histostore)


class _Instrumented(Huey):  # type: ignore[misc]
    """A task in the schedule gets no stamp.

    It is due at its eta however late the scheduler is, and the schedule holds equal messages once.
    """

    _histostore: TaskHooks

    def create_consumer(self, **options: Any) -> Any:
        consumer = super().create_consumer(**options)
        call_before(consumer, "start", lambda: follow_consumer(consumer, self._histostore))
        return consumer

    def notify_interrupted_tasks(self) -> None:
        super().notify_interrupted_tasks()
        self._histostore.finish_all()

    def _execute(self, task: Any, timestamp: Any) -> Any:
        self._histostore.start(task)
        try:
            result = super()._execute(task, timestamp)
        except BaseException as error:
            self._histostore.finish(task, error)
            raise
        self._histostore.finish(task)
        return result

    def serialize_task(self, task: Any) -> Any:
        self._histostore.notice_sending(task)
        is_scheduled = vars(task).pop("_histostore_is_scheduled", False)
        with holding(messages.to_write, None if is_scheduled else time.time()):
            return super().serialize_task(task)

    def deserialize_task(self, data: bytes) -> Any:
        messages.last_read.set(None)
        try:
            task = super().deserialize_task(data)
        except Exception as error:
            callers = walk_stack(inspect.currentframe())
            if any(frame.f_code in _TAKING_CODES for frame, _ in callers):
                self._histostore.record_unreadable(data, error)
            raise
        task._histostore_sent_at = messages.last_read.get()
        return task

    def read_periodic(self, timestamp: Any = None) -> Any:
        tasks, ending = super().read_periodic(timestamp), SCHEDULED_ID_ENDING
        return [type(task)(id=task.id[: -len(ending)] + ending) for task in tasks]

    def add_schedule(self, task: Any) -> Any:
        task._histostore_is_scheduled = True
        return super().add_schedule(task)

    def read_schedule(self, timestamp: Any = None) -> Any:
        tasks = super().read_schedule(timestamp)
        for task in tasks:
            task._histostore_is_scheduled = True
        return tasks
