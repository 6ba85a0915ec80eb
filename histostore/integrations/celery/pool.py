"""Says why each child of Celery's prefork pool ended. Celery has no signal for that."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from billiard.pool import EX_OK, EX_RECYCLE
from celery.app.task import Context
from celery.worker import state
from celery.worker.request import Request

from histostore.integrations.celery.messages import name_of, queue_of
from histostore.integrations.celery.wrapping import call_before
from histostore.integrations.common import guarded
from histostore.integrations.life_cycle import LifeCycle
from histostore.journal.reader import Job
from histostore.reasons import CRASHED, SHUTDOWN
from histostore.recording.attempts import Attempts


class Children:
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
        context = Context(request.request_dict)
        name = name_of(request.task_name, context, self._attempts)
        return self._attempts.job(name, queue_of(context, self._app), request.id)


def _shutdown_was_asked_for() -> bool:
    # The flags hold the exit code, so 0 means yes.
    flags = state.should_stop, state.should_terminate
    return any(flag is not None and flag is not False for flag in flags)
