"""Translates the hooks of a Huey consumer, and of its worker processes if it has any."""

from __future__ import annotations

import os
from typing import Any

from histostore.integrations.common import guarded
from histostore.integrations.huey.broker import HueyBroker
from histostore.integrations.huey.schedules import follow_consumer
from histostore.integrations.life_cycle import LifeCycle, start_child, stop_child, worker_name
from histostore.process.live import WorkerInfo
from histostore.process.queue_sampler import QueueSampler
from histostore.process.runtime import runtime
from histostore.reasons import CRASHED
from histostore.recording.attempts import Attempts


class ConsumerHooks:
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
