"""The taskiq middleware, which runs in producers and in worker processes."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from taskiq import AsyncBroker, TaskiqMessage, TaskiqMiddleware
from taskiq.cli.scheduler.run import SchedulerLoop
from taskiq.receiver import Receiver
from taskiq.result_backends.dummy import DummyResultBackend

from histostore.integrations.common import call_around, call_before, guarded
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
from histostore.reasons import CRASHED, SHUTDOWN
from histostore.recording.attempts import UNKNOWN, Attempts
from histostore.storage.schema.live import Waiting


def connect(broker: AsyncBroker) -> Histostore:
    _follow_taskiq()
    return Histostore.of(broker) or Histostore()


class Histostore(TaskiqMiddleware):
    """Translates the hooks of a worker process. The manager never imports the application."""

    def __init__(self) -> None:
        super().__init__()
        self.attempts = Attempts()
        self._life = LifeCycle("taskiq", self.attempts)
        self._exit_reason = SHUTDOWN
        self._tasks: TaskHooks | None = None  # a producer has none
        self._batch: tuple[Any, ...] = b"", (), None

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
        # A task that ends an `async with broker` comes here too.
        if self._tasks is not None and current_attempt.get() is None:
            self._tasks.finish_all()
            self._life.stop(self._exit_reason)

    async def listen(self, listen: Any, receiver: Receiver, finish_event: Any) -> None:
        self._follow(receiver)
        # The command's signal handler sets this event, even while a task blocks the loop.
        finish_event.set = self._life.before(finish_event.set)
        self._exit_reason = SHUTDOWN
        try:
            await listen(receiver, finish_event)
        except Exception:
            self._exit_reason = CRASHED
            raise
        if receiver.max_tasks_to_execute and not finish_event.is_set():
            self._exit_reason = "max_jobs"

    @guarded
    def _follow(self, receiver: Any) -> None:
        """A receiver inside an application is followed by a new one after each broker error."""
        earlier, self._tasks = self._tasks, TaskHooks(receiver, self.attempts)
        if earlier is not None:
            return
        broker, main_pid = receiver.broker, command_pid()
        call_before(broker.formatter, "dumps", notice_sending)
        call_around(broker, "listen", self._listen_and_count)
        if not isinstance(broker.result_backend, DummyResultBackend):
            call_around(broker.result_backend, "set_result", notice_storing)
        queues = served_queues(broker)
        slots = receiver.sem and receiver.sem._value  # the limit is kept nowhere else
        info = WorkerInfo(
            worker_name("taskiq", main_pid),
            queues=lambda: queues,
            slots=lambda: slots,
            held=guarded(lambda: self._held(queues[0] if queues else UNKNOWN)),
            broker=TaskiqBroker(broker),
            main_pid=main_pid,
        )
        self._life.start(info)

    async def _listen_and_count(self, listen: Any) -> AsyncIterator[Any]:
        async with aclosing(listen()) as listening:
            code = getattr(listening, "ag_code", None)
            reads_batches = code and "msg_list" in code.co_varnames
            async for message in listening:
                if reads_batches:
                    self._batch = place_in_batch(listening)
                if self._tasks is not None:
                    self._tasks.prefetched += 1
                yield message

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
def _follow_taskiq() -> None:
    """No hook is given the receiver or the scheduler. A receiver that listens is a worker."""

    def listen(method: Any, receiver: Receiver, finish_event: Any) -> Any:
        if middleware := Histostore.of(receiver.broker):
            return middleware.listen(method, receiver, finish_event)
        return method(receiver, finish_event)

    def start_scheduler(loop: SchedulerLoop, **_: Any) -> None:
        if middleware := Histostore.of(loop.scheduler.broker):
            Schedules(loop.scheduler, middleware.attempts).follow()

    call_around(Receiver, "listen", listen)
    call_before(SchedulerLoop, "run", start_scheduler)
