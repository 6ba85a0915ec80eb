"""Translates the hooks of a Celery worker's main process."""

import atexit
import math
from collections import deque
from collections.abc import Callable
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
from histostore.integrations.common import SENT_AT, call_around, call_before, guarded, if_supported
from histostore.integrations.life_cycle import LifeCycle
from histostore.journal.reader import Job
from histostore.process.live import WorkerInfo
from histostore.reasons import CRASHED, SHUTDOWN

_PUT_BACK_TASKS_REMEMBERED = 1000


def follow_worker(worker: Any, hooks: TaskHooks) -> LifeCycle:
    life, undo, children = LifeCycle("celery", hooks.attempts), hooks.undo, None

    @guarded
    def finish(**_: Any) -> None:
        hooks.disconnect_start()
        life.stop()

    # A boot step stops before the pool has drained. The signal comes later, but not on a cold
    # shutdown; atexit covers that one, but not the restart on SIGHUP.
    signals.worker_shutdown.connect(finish, sender=worker, weak=False)
    undo.callback(signals.worker_shutdown.disconnect, finish, sender=worker)
    undo.callback(atexit.unregister, atexit.register(finish))
    # Boot steps learn of a shutdown up to seconds later.
    connect(signals.worker_shutting_down, lambda **_: life.stopping(), undo)
    _leave_out_waits_of_put_back_tasks(undo)
    if isinstance(worker.pool, PreforkPool):
        children = _follow_children(worker, hooks, life)
    info = WorkerInfo(
        worker.hostname,
        queues=lambda: served_queues(worker),
        slots=lambda: _count_slots(worker),
        held=guarded(lambda: held_tasks(worker)),
        broker=CeleryBroker(worker.app),
        children=children,
    )
    life.start(info, tells_of_children=True)
    return life


def _count_slots(worker: Any) -> int:
    pool, autoscaler = worker.pool, getattr(worker, "autoscaler", None)
    if isinstance(pool, SoloPool):
        return 1  # it ignores --concurrency, while the others may be resized
    if autoscaler is not None and isinstance(pool, PreforkPool):
        return int(autoscaler.max_concurrency)
    # Before Celery 5.7 a green pool's num_processes counts only the busy greenlets.
    return int(pool._pool.size if pool.is_green else pool.num_processes or pool.limit)


@if_supported("celery")
def _follow_children(worker: Any, hooks: TaskHooks, life: LifeCycle) -> Callable[[], list[int]]:
    """Say why each child ends, for which Celery has no signal. Return what lists the living."""
    pool, attempts = worker.pool._pool, hooks.attempts
    processes, timed_out = pool._pool, dict[int, Request]()  # by pid, until the child is reaped

    def notice_timeout(request: Request, soft: bool, *_: Any, **__: Any) -> None:
        if not soft:
            timed_out[request.worker_pid] = request

    def reap_and_tell(reap: Any, /, *args: Any, **kwargs: Any) -> Any:
        before, requests = list(processes), list(state.active_requests)
        exit_codes = reap(*args, **kwargs)
        for process in before:
            if process not in processes:
                tell(process, requests)
        return exit_codes

    @guarded
    def tell(process: Any, requests: list[Request]) -> None:
        pid, code = process.pid, process.exitcode or 0
        # The flags hold the exit code, so 0 means yes.
        flags = state.should_stop, state.should_terminate
        if any(flag is not None and flag is not False for flag in flags):
            life.stopping()
        if request := timed_out.pop(pid, None):
            # The signal is Celery's own, and explains nothing.
            return life.child_ended(pid, "timeout", job=job_of(request))
        # A recycled child has sent its last result, which may not have been read yet.
        request = next((r for r in requests if r.worker_pid == pid and code != EX_RECYCLE), None)
        # A scale-down is controlled, and so is a revoke with terminate.
        is_controlled = getattr(process, "_controlled_termination", False)
        is_planned = is_controlled or (request is None and code in (EX_OK, EX_RECYCLE))
        reason, job = SHUTDOWN if is_planned else CRASHED, request and job_of(request)
        return life.child_ended(pid, reason, job=job, signal=max(-code, 0))

    def job_of(request: Request) -> Job:
        context = Context(request.request_dict, id=request.id)
        return attempts.job(*facts_of(request.task_name, context, worker.app, attempts))

    # The pool's public on_process_down is replaced whenever the broker reconnects.
    call_around(pool, "_join_exited_workers", reap_and_tell)
    call_before(Request, "on_timeout", notice_timeout, hooks.undo)
    return lambda: [process.pid for process in list(processes) if process.pid]


def _leave_out_waits_of_put_back_tasks(undo: ExitStack) -> None:
    """The broker hands out again, with its first stamp, a task that has run and was put back.

    It flags that just as it does one that was only prefetched, whose stamp is right.
    """
    task_ids: deque[str] = deque(maxlen=_PUT_BACK_TASKS_REMEMBERED)

    def on_reject(request: Request, requeue: bool = False) -> None:
        if requeue and not request.acknowledged:
            if not task_ids:  # only now, since a receiver costs every task something
                connect(signals.task_received, on_received, undo)
            task_ids.append(request.id)

    @guarded
    def on_received(request: Request, **_: Any) -> None:
        if request.delivery_info.get("redelivered") and request.id in task_ids:
            request.request_dict[SENT_AT] = math.nan

    call_before(Request, "reject", on_reject, undo)
