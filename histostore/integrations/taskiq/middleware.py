"""The taskiq middleware, which runs in producers and in worker processes."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from taskiq import AsyncBroker, TaskiqMessage, TaskiqMiddleware, TaskiqScheduler
from taskiq.receiver import Receiver

from histostore.integrations.common import call_before, guarded
from histostore.integrations.life_cycle import LifeCycle, command_pid, worker_name
from histostore.integrations.taskiq.broker import TaskiqBroker, place_in_batch, rest_of_batch
from histostore.integrations.taskiq.messages import served_queues, stamp
from histostore.integrations.taskiq.schedules import Schedules
from histostore.integrations.taskiq.tasks import (
    TaskHooks,
    attempt_at,
    current_attempt,
    notice_sending,
    notice_storing,
)
from histostore.process.live import WorkerInfo, waiting_by_queue
from histostore.reasons import SHUTDOWN
from histostore.recording.attempts import UNKNOWN, Attempts
from histostore.storage.schema.live import Waiting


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
        if attempt := attempt_at(message.task_id):
            attempt.error = exception

    def shutdown(self) -> None:
        if current_attempt.get() is None:  # and not a task that ends an `async with broker`
            self.process.finish()


class WorkerProcess:
    """Translates the hooks of a worker process. The manager never imports the application."""

    def __init__(self, attempts: Attempts) -> None:
        self.life = LifeCycle("taskiq", attempts)
        self.exit_reason = SHUTDOWN
        self._attempts = attempts
        self._tasks: TaskHooks | None = None
        self._slots: int | None = None
        self._batch: tuple[Any, ...] = b"", (), None

    @guarded
    def follow(self, receiver: Any) -> None:
        """A receiver inside an application is followed by a new one after each broker error."""
        is_first, self.exit_reason = self._tasks is None, SHUTDOWN
        self._tasks = TaskHooks(receiver, self._attempts)
        self._slots = receiver.sem and receiver.sem._value  # the limit is kept nowhere else
        if is_first:
            self._start(receiver.broker)

    @guarded
    def finish(self) -> None:
        if self._tasks is None:
            return  # a producer
        self._tasks.finish_all()
        self.life.stop(self.exit_reason)

    def _start(self, broker: Any) -> None:
        call_before(broker.formatter, "dumps", notice_sending)
        backend = broker.result_backend
        backend.set_result = functools.partial(notice_storing, backend.set_result)
        listen, queues = broker.listen, served_queues(broker)

        async def listen_and_count() -> AsyncIterator[Any]:
            async with aclosing(listen()) as listening:
                code = getattr(listening, "ag_code", None)
                reads_batches = code and "msg_list" in code.co_varnames
                async for message in listening:
                    if reads_batches:
                        self._batch = place_in_batch(listening)
                    if self._tasks is not None:
                        self._tasks.prefetched += 1
                    yield message

        broker.listen = listen_and_count
        main_pid = command_pid()
        info = WorkerInfo(
            worker_name("taskiq", main_pid),
            queues=lambda: queues,
            slots=lambda: self._slots,
            held=guarded(lambda: self._held(queues[0] if queues else UNKNOWN)),
            broker=TaskiqBroker(broker),
            main_pid=main_pid,
        )
        self.life.start(info)

    def _held(self, own_queue: str) -> dict[str, Waiting]:
        """Count what this process has taken and not started, also for want of a thread."""
        jobs: list[tuple[str, str | None, float | None]] = []
        for attempt in self._tasks.unfinished.copy() if self._tasks else ():
            if attempt.run is None:
                name, queue, _, due_at, *_ = attempt.facts
                jobs.append((queue or UNKNOWN, name, due_at))
        jobs += [(stream or own_queue, None, at) for stream, at in rest_of_batch(*self._batch)]
        jobs += [(own_queue, None, None)] * (self._tasks.prefetched if self._tasks else 0)
        return waiting_by_queue(jobs)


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
