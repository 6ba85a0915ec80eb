"""The taskiq middleware, which runs in producers and in worker processes."""

from __future__ import annotations

import functools
from typing import Any

from taskiq import AsyncBroker, TaskiqMessage, TaskiqMiddleware, TaskiqScheduler
from taskiq.receiver import Receiver

from histostore.integrations.common import guarded
from histostore.integrations.taskiq.messages import stamp
from histostore.integrations.taskiq.schedules import Schedules
from histostore.integrations.taskiq.tasks import current_attempt
from histostore.integrations.taskiq.worker import WorkerProcess
from histostore.recording.attempts import Attempts


class Histostore(TaskiqMiddleware):
    def __init__(self) -> None:
        super().__init__()
        self.attempts = Attempts()
        self.process = WorkerProcess(self.attempts)

    @classmethod
    def of(cls, broker: AsyncBroker) -> Histostore | None:
        return next((each for each in broker.middlewares if isinstance(each, cls)), None)

    def pre_send(self, message: TaskiqMessage) -> TaskiqMessage:
        stamp(message)
        return message

    def on_error(self, message: TaskiqMessage, result: Any, exception: BaseException) -> None:
        attempt = current_attempt.get()
        if attempt is not None and attempt.job_id == message.task_id:
            attempt.error = exception

    def shutdown(self) -> None:
        if current_attempt.get() is None:  # and not a task that ends an `async with broker`
            self.process.finish()


@functools.cache
def follow_receivers() -> None:
    """No hook is given the receiver. One that listens is a worker; InMemoryBroker's never does."""
    listen = Receiver.listen

    @functools.wraps(listen)
    async def listen_and_record(self: Receiver, finish_event: Any) -> None:
        middleware = Histostore.of(self.broker)
        if middleware is None:
            return await listen(self, finish_event)
        process = middleware.process
        process.follow(self)
        # The command's signal handler sets this event, even while a task blocks the loop.
        finish_event.set = process.life.before(finish_event.set)
        try:
            await listen(self, finish_event)
        except Exception:
            process.exit_reason = "crashed"
            raise
        if self.max_tasks_to_execute and not finish_event.is_set():
            process.exit_reason = "max_jobs"

    Receiver.listen = listen_and_record  # type: ignore[method-assign]


@functools.cache
def follow_schedulers() -> None:
    """No hook is given the scheduler either."""
    startup = TaskiqScheduler.startup

    @functools.wraps(startup)
    async def start_and_follow(self: TaskiqScheduler) -> None:
        await startup(self)
        if middleware := Histostore.of(self.broker):
            guarded(Schedules(self, middleware.attempts).follow)()

    TaskiqScheduler.startup = start_and_follow  # type: ignore[method-assign]
