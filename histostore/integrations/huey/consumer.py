"""The life of a Huey consumer, and of its worker processes if it has any."""

from __future__ import annotations

import os
import socket
from typing import TYPE_CHECKING, Any

from histostore.integrations.common import guarded, has_insights, make_reporter
from histostore.integrations.huey.broker import HueyBroker
from histostore.integrations.siblings import count_jobs_of_dead_siblings
from histostore.process.live import WorkerInfo
from histostore.process.queue_sampler import QueueSampler
from histostore.process.runtime import become_pool_child, become_worker, runtime
from histostore.recording.attempts import Attempts

if TYPE_CHECKING:
    from histostore.fleet import Reporter


class ConsumerHooks:
    def __init__(self, consumer: Any, attempts: Attempts) -> None:
        self.tasks_taken = 0
        self._consumer = consumer
        self._attempts = attempts
        self._name = f"huey@{socket.gethostname()}:{os.getpid()}"
        self._forks = consumer.worker_type == "process"
        self._is_measuring = not self._forks
        self._reporter: Reporter | None = None

    @guarded
    def start(self) -> None:
        consumer, huey = self._consumer, self._consumer.huey
        info = WorkerInfo(
            self._name,
            queues=lambda: [huey.name],
            slots=lambda: consumer.workers,
            broker=None if self._forks else HueyBroker(huey),
        )
        become_worker(info)
        if self._forks:
            runtime().handover.collect_from_children()
            huey.on_startup("histostore")(self._start_child)
            huey.on_shutdown("histostore")(self._stop_child)
        workers = self._worker_pids if self._forks else "self"
        self._reporter = make_reporter("huey", self._attempts, [huey.name], workers=workers)
        if self._reporter is not None:
            self._reporter.start()

    @guarded
    def measure_in_scheduler(self) -> None:
        """A process that forks must keep off the storage: its children would share a connection."""
        if not self._is_measuring:
            self._is_measuring, own = True, runtime()
            if own.settings.enabled and own.settings.live:
                QueueSampler(own.settings, HueyBroker(self._consumer.huey), own.add_row).start()

    @guarded
    def finish(self) -> None:
        if self._reporter is not None:
            self._reporter.stop()
        runtime().finish()

    def _worker_pids(self) -> list[int]:
        return [process.pid for _, process in self._consumer.worker_threads if process.pid]

    @guarded
    def _start_child(self) -> None:
        count_jobs_of_dead_siblings()
        become_pool_child(self._name, runs_one_job=self._max_tasks == 1)

    @guarded
    def _stop_child(self) -> None:
        if has_insights() and self._consumer.stop_flag.is_set():
            runtime().write_exit_reason("shutdown")
        elif has_insights() and self._max_tasks and self.tasks_taken >= self._max_tasks:
            runtime().write_exit_reason("max_jobs")
        runtime().finish()

    @property
    def _max_tasks(self) -> int | None:
        return getattr(self._consumer, "max_tasks", None)  # from Huey 3 on
