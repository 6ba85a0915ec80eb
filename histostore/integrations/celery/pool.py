"""Watches Celery's prefork pool from the main process, for what a dying child cannot tell."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from time import time
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionWithTraceback
from billiard.pool import EX_OK, EX_RECYCLE
from celery.app.task import Context
from celery.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery.worker import state
from celery.worker.request import Request

from histostore.integrations.celery.messages import due_at, name_of, queue_of
from histostore.integrations.celery.wrapping import call_before
from histostore.integrations.common import guarded, warn_once
from histostore.recording.attempts import Attempts, error_of_lost_job

if TYPE_CHECKING:
    from histostore.fleet import Reporter

# Why a child ended, and the name of the task that it was running.
Cause = tuple[str, str | None]


class KilledTasks:
    """Counts one failure for each task that lost its child.

    Celery's signals do not serve here: ``task_failure`` lacks the queue, comes twice for a time
    limit, and not at all for a task that is put back. ``Request`` sees every case.
    """

    def __init__(self, app: Any, attempts: Attempts) -> None:
        self._app = app
        self._attempts = attempts
        self._counted: weakref.WeakSet[Request] = weakref.WeakSet()
        # By pid, until the child is reaped. None while nobody reports restarts.
        self.causes: dict[int, Cause] | None = None

    def start(self, undo: ExitStack) -> None:
        undo.callback(self._count_cut_off)
        call_before(Request, "on_failure", self._on_failure, undo)
        call_before(Request, "on_timeout", self._on_timeout, undo)

    def name_of(self, request: Request) -> str:
        return name_of(request.task_name, Context(request.request_dict), self._attempts)

    def _count_cut_off(self) -> None:
        # The pool has ended, so whatever it has not reported was cut off.
        for request in list(state.active_requests):
            self._count(request)

    def _on_failure(
        self, request: Request, exc_info: Any, *_: Any, return_ok: bool = False, **__: Any
    ) -> None:
        error = exc_info.exception
        if isinstance(error, ExceptionWithTraceback):
            error = error.exc
        if return_ok:
            return  # the task raised it, and the child has counted that
        if isinstance(error, TimeLimitExceeded):
            self._count(request, "timeout")
        elif isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt):
            self._count(request, "crashed")
        elif isinstance(error, Terminated) or not isinstance(error, Exception):
            self._count(request)

    def _on_timeout(self, request: Request, soft: bool, *_: Any, **__: Any) -> None:
        if not soft:
            self._count(request, "timeout")

    def _count(self, request: Request, reason: str | None = None) -> None:
        if request in self._counted:
            return
        self._counted.add(request)
        name = self.name_of(request)
        if self.causes is not None and reason is not None and request.worker_pid:
            self.causes[request.worker_pid] = reason, name
        context, started_at = Context(request.request_dict), request.time_start
        self._attempts.record_ended(
            name,
            queue_of(context, self._app),
            request.id,
            error=error_of_lost_job(reason),
            seconds=time() - started_at if started_at else 0.0,
            due_at=due_at(context, self._app) if started_at else None,
        )


class Children:
    """Tells the reporter why each child ended. Celery has no signal for that."""

    def __init__(self, pool: Any, killed: KilledTasks) -> None:
        self._pool = pool._pool
        self._processes: list[Any] = self._pool._pool
        self._reap: Callable[..., Any] = self._pool._join_exited_workers
        self._is_closing = False
        self._causes: dict[int, Cause] = {}
        self._killed = killed
        killed.causes = self._causes

    @classmethod
    def of(cls, pool: Any, killed: KilledTasks) -> Children | None:
        try:
            return cls(pool, killed)
        except AttributeError as error:
            warn_once(f"cannot watch Celery's pool ({error}); crashes and timeouts are not listed")
            return None

    def pids(self) -> list[int]:
        return [process.pid for process in list(self._processes) if process.pid]

    def report_to(self, reporter: Reporter) -> None:
        # The pool's public on_process_down is replaced whenever the broker reconnects.
        def reap(*args: Any, **kwargs: Any) -> Any:
            before = list(self._processes)
            exit_codes = self._reap(*args, **kwargs)
            for process in before:
                if process not in self._processes:
                    self._report(reporter, process)
            return exit_codes

        self._pool._join_exited_workers = reap

    def close(self, reporter: Reporter) -> None:
        """From now on no child is replaced, not even one whose last task reaches a limit."""
        self._is_closing = True
        for pid in self.pids():
            reporter.worker_ended("shutdown", pid=pid)

    @guarded
    def _report(self, reporter: Reporter, process: Any) -> None:
        reason, job_class = self._causes.pop(process.pid, _cause_of_end(process, self._killed))
        if self._is_closing or _shutdown_was_asked_for():
            reason = "shutdown"
        # At a time limit the signal is Celery's own, and explains nothing.
        was_signalled = reason == "crashed" and process.exitcode < 0
        signal = -process.exitcode if was_signalled else None
        reporter.worker_ended(reason, pid=process.pid, job_class=job_class, signal=signal)


def _cause_of_end(process: Any, killed: KilledTasks) -> Cause:
    """Judge a child of which Celery has reported no lost task."""
    if getattr(process, "_controlled_termination", False):
        return "shutdown", None  # a scale-down, or a revoke with terminate
    # Without an event loop, the pool reports a lost task only ten seconds after the child's end.
    for request in list(state.active_requests):
        if request.worker_pid == process.pid and process.exitcode != EX_RECYCLE:
            return "crashed", killed.name_of(request)
    # A recycled child has left its reason with the reporter, and that one stands.
    return "shutdown" if process.exitcode in (EX_OK, EX_RECYCLE) else "crashed", None


def _shutdown_was_asked_for() -> bool:
    # The flags hold the exit code, so 0 means yes.
    flags = state.should_stop, state.should_terminate
    return any(flag is not None and flag is not False for flag in flags)
