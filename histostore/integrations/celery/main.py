"""The life of a Celery worker's main process, which holds the reporter."""

from __future__ import annotations

import _thread
import atexit
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from celery import signals
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.concurrency.solo import TaskPool as SoloPool

from histostore.integrations.celery.broker import CeleryBroker, held_tasks
from histostore.integrations.celery.messages import served_queues
from histostore.integrations.celery.pool import Children, KilledTasks
from histostore.integrations.celery.put_back import PutBack
from histostore.integrations.celery.tasks import TaskHooks
from histostore.integrations.common import guarded, has_insights, make_reporter
from histostore.process.live import WorkerInfo
from histostore.process.runtime import become_worker, runtime

if TYPE_CHECKING:
    from histostore.fleet import Reporter


class MainProcess:
    def __init__(self, worker: Any, hooks: TaskHooks) -> None:
        self._worker = worker
        self._hooks = hooks
        self._undo = ExitStack()
        self._killed: KilledTasks | None = None
        self._children: Children | None = None
        self._reporter: Reporter | None = None

    def start(self) -> None:
        # A boot step stops before the pool has drained. The signal comes later, but not on a cold
        # shutdown; atexit covers that one, but not the restart on SIGHUP.
        signals.worker_shutdown.connect(self._finish, sender=self._worker, weak=False)
        atexit.register(self._finish)
        worker, app = self._worker, self._worker.app
        info = WorkerInfo(
            worker.hostname,
            queues=lambda: served_queues(app),
            slots=self._count_slots,
            held=guarded(lambda: held_tasks(worker)),
            broker=CeleryBroker(app),
        )
        become_worker(info)
        PutBack(self._undo)
        if isinstance(self._worker.pool, PreforkPool):
            self._killed = KilledTasks(self._worker.app, self._hooks.attempts)
            self._killed.start(self._undo)
            runtime().handover.collect_from_children()
        if has_insights():
            self._start_reporter()

    @guarded
    def close(self) -> None:
        if self._children is not None and self._reporter is not None:
            self._children.close(self._reporter)

    @guarded
    def _close_soon(self, **_: Any) -> None:
        # Boot steps learn of a shutdown up to seconds later. This runs in a signal handler, where
        # waiting for a lock, as threading.Thread does, could hang the worker.
        _thread.start_new_thread(self.close, ())

    def _count_slots(self) -> int:
        pool = self._worker.pool
        # The solo pool ignores --concurrency, and the others may be resized.
        return 1 if isinstance(pool, SoloPool) else int(pool.num_processes or pool.limit)

    def _start_reporter(self) -> None:
        options: dict[str, Any] = {"workers": "self"}
        if self._killed is not None:
            self._children = Children.of(self._worker.pool, self._killed)
            workers = self._children.pids if self._children else "children"
            options = {"workers": workers, "crashes": "told", "count_failures": False}
        queues = served_queues(self._worker.app)
        self._reporter = make_reporter("celery", self._hooks.attempts, queues, **options)
        if self._reporter is not None:
            if self._children is not None:
                self._children.report_to(self._reporter)
                signals.worker_shutting_down.connect(self._close_soon)
            self._reporter.start()

    @guarded
    def _finish(self, **_: Any) -> None:
        atexit.unregister(self._finish)
        signals.worker_shutdown.disconnect(self._finish, sender=self._worker)
        self._hooks.disconnect_start()
        self._undo.close()
        if self._reporter is not None:
            self._reporter.stop()
        runtime().finish()
