"""Translates the hooks of a Celery worker's main process."""

import atexit
import math
from collections import deque
from contextlib import ExitStack
from typing import Any

from billiard.pool import EX_OK, EX_RECYCLE
from celery import signals
from celery.app.task import Context
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.concurrency.solo import TaskPool as SoloPool
from celery.worker import state
from celery.worker.request import Request

from histostore.integrations.celery.broker import CeleryBroker, held_tasks
from histostore.integrations.celery.messages import connect, facts_of, served_queues
from histostore.integrations.celery.tasks import TaskHooks
from histostore.integrations.common import SENT_AT, call_before, guarded, if_supported
from histostore.integrations.life_cycle import LifeCycle
from histostore.journal.reader import Job
from histostore.process.live import WorkerInfo
from histostore.reasons import CRASHED, SHUTDOWN
from histostore.recording.attempts import Attempts

_PUT_BACK_TASKS_REMEMBERED = 1000


class MainProcess:
    def __init__(self, worker: Any, hooks: TaskHooks) -> None:
        self.life = LifeCycle("celery", hooks.attempts)
        self._worker = worker
        self._hooks = hooks
        self._undo = ExitStack()
        # A boot step stops before the pool has drained. The signal comes later, but not on a cold
        # shutdown; atexit covers that one, but not the restart on SIGHUP.
        signals.worker_shutdown.connect(self._finish, sender=self._worker, weak=False)
        atexit.register(self._finish)
        # Boot steps learn of a shutdown up to seconds later.
        connect(signals.worker_shutting_down, lambda **_: self.life.stopping(), self._undo)
        app, children = worker.app, None
        _PutBack(self._undo)
        if isinstance(worker.pool, PreforkPool):
            children = if_supported("celery")(_Children)(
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


class _Children:
    """Says why each child of the prefork pool ended. Celery has no signal for that."""

    def __init__(self, worker: Any, attempts: Attempts, life: LifeCycle, undo: ExitStack) -> None:
        self._app = worker.app
        self._attempts = attempts
        self._life = life
        self._timed_out: dict[int, Request] = {}  # by pid, until the child is reaped
        pool = worker.pool._pool
        self._processes: list[Any] = pool._pool
        self._reap = pool._join_exited_workers
        # The pool's public on_process_down is replaced whenever the broker reconnects.
        pool._join_exited_workers = self._reap_and_tell
        call_before(Request, "on_timeout", self._on_timeout, undo)

    def pids(self) -> list[int]:
        return [process.pid for process in list(self._processes) if process.pid]

    def _on_timeout(self, request: Request, soft: bool, *_: Any, **__: Any) -> None:
        if not soft:
            self._timed_out[request.worker_pid] = request

    def _reap_and_tell(self, *args: Any, **kwargs: Any) -> Any:
        before, requests = list(self._processes), list(state.active_requests)
        exit_codes = self._reap(*args, **kwargs)
        for process in before:
            if process not in self._processes:
                self._tell(process, requests)
        return exit_codes

    @guarded
    def _tell(self, process: Any, requests: list[Request]) -> None:
        pid, code = process.pid, process.exitcode or 0
        if _shutdown_was_asked_for():
            self._life.stopping()
        if request := self._timed_out.pop(pid, None):
            # The signal is Celery's own, and explains nothing.
            return self._life.child_ended(pid, "timeout", job=self._job_of(request))
        # A recycled child has sent its last result, which may not have been read yet.
        request = next((r for r in requests if r.worker_pid == pid and code != EX_RECYCLE), None)
        # A scale-down is controlled, and so is a revoke with terminate.
        is_controlled = getattr(process, "_controlled_termination", False)
        is_planned = is_controlled or (request is None and code in (EX_OK, EX_RECYCLE))
        reason, job = SHUTDOWN if is_planned else CRASHED, request and self._job_of(request)
        return self._life.child_ended(pid, reason, job=job, signal=max(-code, 0))

    def _job_of(self, request: Request) -> Job:
        context = Context(request.request_dict, id=request.id)
        return self._attempts.job(*facts_of(request.task_name, context, self._app, self._attempts))


def _shutdown_was_asked_for() -> bool:
    # The flags hold the exit code, so 0 means yes.
    flags = state.should_stop, state.should_terminate
    return any(flag is not None and flag is not False for flag in flags)


class _PutBack:
    """Leaves out the wait of a task that this worker has run and then put back in its queue.

    The broker hands such a message out again with its first stamp, and flags it just as it does one
    that was only prefetched. For that one the stamp is right.
    """

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._is_listening = False
        self._task_ids: deque[str] = deque(maxlen=_PUT_BACK_TASKS_REMEMBERED)
        call_before(Request, "reject", self._on_reject, undo)

    def _on_reject(self, request: Request, requeue: bool = False) -> None:
        if requeue and not request.acknowledged:
            self._task_ids.append(request.id)
            if not self._is_listening:  # only now, since a receiver costs every task something
                self._is_listening = True
                connect(signals.task_received, self._on_received, self._undo)

    @guarded
    def _on_received(self, request: Request, **_: Any) -> None:
        if request.delivery_info.get("redelivered") and request.id in self._task_ids:
            request.request_dict[SENT_AT] = math.nan
