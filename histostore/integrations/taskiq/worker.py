"""Translates the hooks of a taskiq worker process. The manager never imports the application."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from histostore.integrations.common import guarded
from histostore.integrations.life_cycle import LifeCycle, command_pid, worker_name
from histostore.integrations.taskiq.broker import TaskiqBroker, place_in_batch, rest_of_batch
from histostore.integrations.taskiq.messages import served_queues
from histostore.integrations.taskiq.tasks import TaskHooks, notice_sending, notice_storing
from histostore.process.live import WorkerInfo, waiting_of
from histostore.reasons import SHUTDOWN
from histostore.recording.attempts import UNKNOWN, Attempts
from histostore.storage.schema.live import Waiting


class WorkerProcess:
    def __init__(self, attempts: Attempts) -> None:
        self.life = LifeCycle("taskiq", attempts)
        self.exit_reason = SHUTDOWN
        self._attempts = attempts
        self._tasks: TaskHooks | None = None
        self._slots: int | None = None
        self._batch = place_in_batch(None)

    @guarded
    def follow(self, receiver: Any) -> None:
        """A receiver inside an application is followed by a new one after each broker error."""
        is_first, self.exit_reason = self._tasks is None, SHUTDOWN
        self._tasks = TaskHooks(receiver, self._attempts)
        self._tasks.connect()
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
        notice_sending(broker.formatter)
        notice_storing(broker.result_backend)
        listen, queues = broker.listen, served_queues(broker)

        async def listen_and_count() -> AsyncIterator[Any]:
            async with aclosing(listen()) as listening:
                async for message in listening:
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
        jobs: dict[str, list[tuple[str | None, float | None]]] = defaultdict(list)
        for attempt in self._tasks.unfinished.copy() if self._tasks else ():
            if attempt.run is None:
                jobs[attempt.queue or UNKNOWN].append((attempt.name, attempt.due_at))
        for stream, added_at in rest_of_batch(*self._batch):
            jobs[stream or own_queue].append((None, added_at))
        jobs[own_queue] += [(None, None)] * (self._tasks.prefetched if self._tasks else 0)
        return {queue: waiting_of(each) for queue, each in jobs.items() if each}
