"""Counts and measures each Celery task, in the process that runs it."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from celery import signals, states
from celery.exceptions import Reject, Retry

from histostore.integrations.celery.messages import due_at, queue_of
from histostore.integrations.common import guarded
from histostore.worker.attempts import Attempts, outcome_of
from histostore.worker.run import Run
from histostore.worker.runtime import runtime

# Task.replace() ends a task with Ignore too, after its work has been done.
_GOOD_STATES = (states.SUCCESS, states.IGNORED)


@dataclass
class _Attempt:
    run: Run
    # What was being handled around the task, and so is not the task's own error.
    earlier_error: BaseException | None
    was_sent_again: bool = False
    retry_cause: BaseException | None = None


class TaskHooks:
    """Receives ``task_prerun`` and ``task_postrun``.

    Receivers are called in the order in which they connect. So the end connects early and the
    start late, which leaves most other receivers out of a task's time.
    """

    def __init__(self) -> None:
        self.app: Any = None
        self.attempts = Attempts()
        self._running: dict[object, _Attempt] = {}

    def connect_end(self) -> None:
        signals.task_postrun.connect(self._finish, weak=False)

    def connect_start(self, app: Any, attempts: Attempts) -> None:
        self.app, self.attempts = app, attempts
        signals.task_prerun.connect(self._start, weak=False)
        signals.after_task_publish.connect(self._notice_retry, weak=False)

    def disconnect_start(self) -> None:
        signals.task_prerun.disconnect(self._start)
        signals.after_task_publish.disconnect(self._notice_retry)
        self.app = None

    @guarded
    def _start(self, task: Any, **_: Any) -> None:
        request = task.request
        # An eager task is a function call: it has no queue, and its time is its caller's.
        if not request.is_eager:
            queue, due = queue_of(request, self.app), due_at(request, self.app)
            run = self.attempts.begin(task.name, queue, request.id, due)
            self._running[request] = _Attempt(run, sys.exc_info()[1])

    @guarded
    def _notice_retry(self, headers: dict[str, Any] | None, body: Any, **_: Any) -> None:
        """``retry(throw=False)`` sends the task again, and then lets it end as a success."""
        task, sent = self.app.current_worker_task, headers if headers and "id" in headers else body
        attempt = None if task is None else self._running.get(task.request)
        if attempt and sent["id"] == task.request.id and sent["retries"] > task.request.retries:
            attempt.was_sent_again = True
            if (error := sys.exc_info()[1]) is not attempt.earlier_error:
                attempt.retry_cause = error

    @guarded
    def _finish(self, task: Any, state: str | None, retval: Any, **_: Any) -> None:
        attempt = self._running.pop(task.request, None)
        if attempt is None:
            return
        # The signal is sent from a finally block, so an error may be on its way out of the task
        # whatever the state says: a kill, or a result backend that is down.
        error = sys.exc_info()[1]
        if error is attempt.earlier_error:
            is_requeued = state == states.REJECTED and retval.requeue
            runs_again = is_requeued or state == states.RETRY or attempt.was_sent_again
            outcome = outcome_of(failed=state not in _GOOD_STATES, runs_again=runs_again)
            has_error = outcome != "success"
            error = _cause(retval, attempt.retry_cause) if has_error else None
            attempt.run.finish(outcome, error=error)
        elif runtime().role.is_pool_child and not isinstance(error, Exception):
            attempt.run.discard()  # the main process counts it, as for any lost child
        else:
            attempt.run.finish("failure", error=error)


def _cause(result: object, retry_cause: BaseException | None) -> BaseException | None:
    """Return the task's own exception, from inside the one that Celery wraps it in."""
    if isinstance(result, Retry | Reject):
        inner = result.exc if isinstance(result, Retry) else result.reason
        return inner if isinstance(inner, BaseException) else result.__context__ or result
    return retry_cause or (result if isinstance(result, BaseException) else None)
