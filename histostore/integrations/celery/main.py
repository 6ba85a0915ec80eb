"""Translates the hooks of a Celery worker's main process."""

from __future__ import annotations

import atexit
from contextlib import ExitStack
from typing import Any

from celery import signals
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.concurrency.solo import TaskPool as SoloPool

from histostore.integrations.celery.broker import CeleryBroker, held_tasks
from histostore.integrations.celery.messages import served_queues
from histostore.integrations.celery.pool import Children
from histostore.integrations.celery.put_back import PutBack
from histostore.integrations.celery.tasks import TaskHooks
from histostore.integrations.celery.wrapping import connect
from histostore.integrations.common import guarded, if_supported
from histostore.integrations.life_cycle import LifeCycle
from histostore.process.live import WorkerInfo


class MainProcess:
    def __init__(self, worker: Any, hooks: TaskHooks) -> None:
        self.life = LifeCycle("celery", hooks.attempts)
        self._worker = worker
        self._hooks = hooks
        self._undo = ExitStack()

    def start(self) -> None:
        # A boot step stops before the pool has drained. The signal comes later, but not on a cold
        # shutdown; atexit covers that one, but not the restart on SIGHUP.
        signals.worker_shutdown.connect(self._finish, sender=self._worker, weak=False)
        atexit.register(self._finish)
        # Boot steps learn of a shutdown up to seconds later.
        connect(signals.worker_shutting_down, lambda **_: self.life.stopping(), self._undo)
        worker, app, children = self._worker, self._worker.app, None
        PutBack(self._undo)
        if isinstance(worker.pool, PreforkPool):
            children = if_supported("celery")(Children)(
                worker, self._hooks.attempts, self.life, self._undo
            )
        info = WorkerInfo(
            worker.hostname,
            queues=lambda: served_queues(worker),
            slots=self._count_slots,
            held=guarded(lambda: held_tasks(worker)),
            broker=CeleryBroker(app),
            children=children.pids if children else None,
        )
        self.life.start(info, tells_of_children=True)

    def _count_slots(self) -> int:
        pool, autoscaler = self._worker.pool, getattr(self._worker, "autoscaler", None)
        if isinstance(pool, SoloPool):
            return 1  # it ignores --concurrency, while the others may be resized
        if autoscaler is not None and isinstance(pool, PreforkPool):
            return int(autoscaler.max_concurrency)
        # Before Celery 5.7 a green pool's num_processes counts only the busy greenlets.
        return int(pool._pool.size if pool.is_green else pool.num_processes or pool.limit)

    @guarded
    def _finish(self, **_: Any) -> None:
        atexit.unregister(self._finish)
        signals.worker_shutdown.disconnect(self._finish, sender=self._worker)
        self._hooks.disconnect_start()
        self._undo.close()
        self.life.stop()
