"""The life of one of taskiq's worker processes. Their manager never imports the application."""

from __future__ import annotations

import multiprocessing
import os
import socket
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from histostore.integrations.common import guarded, make_reporter
from histostore.integrations.siblings import count_jobs_of_dead_siblings
from histostore.integrations.taskiq.broker import TaskiqBroker, rest_of_batch
from histostore.integrations.taskiq.messages import served_queues
from histostore.integrations.taskiq.tasks import TaskHooks, notice_sending
from histostore.journal.processes import starter_pid
from histostore.process.live import WorkerInfo, waiting_of
from histostore.process.runtime import become_worker, runtime
from histostore.recording.attempts import UNKNOWN, Attempts
from histostore.storage.schema.live import Waiting

if TYPE_CHECKING:
    from histostore.fleet import Reporter


class WorkerProcess:
    """Each is its own reporter, and records the crash of the one that it replaces."""

    def __init__(self, attempts: Attempts) -> None:
        self.exit_reason: str | None = None
        self._attempts = attempts
        self._tasks: TaskHooks | None = None
        self._reporter: Reporter | None = None
        self._slots: int | None = None
        self._listening: Any = None

    @guarded
    def follow(self, receiver: Any) -> None:
        """A receiver inside an application is followed by a new one after each broker error."""
        is_first, self.exit_reason = self._tasks is None, None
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
        if self._reporter is not None:
            if self.exit_reason == "max_jobs":
                runtime().write_exit_reason("max_jobs")
            elif self.exit_reason is not None:
                self._reporter.worker_ended(self.exit_reason)
            self._reporter.stop()
        runtime().finish()

    def _start(self, broker: Any) -> None:
        notice_sending(broker.formatter)
        listen, queues = broker.listen, served_queues(broker)

        async def listen_and_count() -> AsyncIterator[Any]:
            async with aclosing(listen()) as self._listening:
                async for message in self._listening:
                    if self._tasks is not None:
                        self._tasks.prefetched += 1
                    yield message

        broker.listen = listen_and_count
        # The taskiq command starts its processes through multiprocessing.
        main_pid = starter_pid() if multiprocessing.parent_process() else os.getpid()
        if main_pid != os.getpid():
            count_jobs_of_dead_siblings()
        info = WorkerInfo(
            f"taskiq@{socket.gethostname()}:{main_pid}",
            queues=lambda: queues,
            slots=lambda: self._slots,
            held=guarded(lambda: self._held(queues[0] if queues else UNKNOWN)),
            broker=TaskiqBroker(broker),
            main_pid=main_pid,
        )
        become_worker(info)
        self._reporter = make_reporter("taskiq", self._attempts, queues, workers="self")
        if self._reporter is not None:
            self._reporter.start()

    def _held(self, own_queue: str) -> dict[str, Waiting]:
        """Count what this process has taken and not started, also for want of a thread."""
        jobs: dict[str, list[tuple[str | None, float | None]]] = defaultdict(list)
        for attempt in self._tasks.unfinished.copy() if self._tasks else ():
            if attempt.run is None:
                jobs[attempt.queue or UNKNOWN].append((attempt.name, attempt.due_at))
        for stream, added_at in rest_of_batch(self._listening):
            jobs[stream or own_queue].append((None, added_at))
        jobs[own_queue] += [(None, None)] * (self._tasks.prefetched if self._tasks else 0)
        return {queue: waiting_of(each) for queue, each in jobs.items() if each}
