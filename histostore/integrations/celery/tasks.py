"""Counts and measures each Celery task, in the process that runs it."""

import math
import sys
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from celery import signals, states
from celery.app.task import Context, Task
from celery.backends.base import Backend
from celery.canvas import Signature
from celery.exceptions import Ignore, Reject, Retry

from histostore.integrations.celery.messages import (
    connect,
    destination_of,
    facts_of,
    queue_of,
    usual_name,
)
from histostore.integrations.celery.never_run import NeverRun
from histostore.integrations.common import call_around, call_before, guarded, holding
from histostore.journal.errors import note_function
from histostore.process.runtime import runtime
from histostore.recording.attempts import Attempts, outcome_of
from histostore.recording.run import Run

# Task.replace() ends a task with Ignore too, after its work has been done.
_GOOD_STATES = (states.SUCCESS, states.IGNORED)
# What a task means when it stores one of these states itself and then raises Ignore.
_STATED_OUTCOMES = {states.FAILURE: "failure", states.REVOKED: "skipped"}

# The request whose error handlers are being called.
_failed_request: ContextVar[Any] = ContextVar("histostore_failed_request", default=None)


@dataclass
class _Attempt:
    run: Run
    # What was being handled around the task, and so is not the task's own error.
    earlier_error: BaseException | None
    was_sent_again: bool = False
    retry_cause: BaseException | None = None
    stated_outcome: str | None = None
    stated_error: BaseException | None = None


class TaskHooks:
    """Receives ``task_prerun`` and ``task_postrun``.

    Receivers are called in the order in which they connect. So the end connects early and the
    start late, which leaves most other receivers out of a task's time.
    """

    def __init__(self) -> None:
        self.app: Any = None
        self.attempts = Attempts()
        self.undo = ExitStack()  # what ends with the worker
        self._running: dict[object, _Attempt] = {}

    def connect_start(self, app: Any, attempts: Attempts) -> None:
        self.app, self.attempts = app, attempts
        connect(signals.task_prerun, self._start, self.undo)
        connect(signals.after_task_publish, self._notice_retry, self.undo)
        call_before(Task, "update_state", self._notice_state, self.undo)
        call_before(Backend, "mark_as_failure", self._notice_failure, self.undo)
        call_around(Backend, "_call_task_errbacks", self._call_errbacks, self.undo)
        call_around(Signature, "__call__", self._call_signature, self.undo)
        self._never_run = NeverRun(app, attempts, self.undo)

    def disconnect_start(self) -> None:
        self.undo.close()
        self.app = None

    def start_inline(self, task: Any, attempts: Attempts) -> None:
        request, queue = task.request, destination_of(task.s(), task.app)
        name = usual_name(task.name, request.shadow, attempts)
        if run := attempts.begin_inline(name, queue, (request.args, request.kwargs)):
            self._running[request] = _Attempt(run, sys.exc_info()[1])

    @guarded
    def _start(self, task: Any, args: Any = (), **_: Any) -> None:
        request = task.request
        # An eager task is a function call: it has no queue, and its time is its caller's.
        if not request.is_eager:
            sent = None if request.delivery_info else _first_of_batch(args)
            facts = facts_of(task.name, request, self.app, self.attempts, sent)
            run = self.attempts.begin(*facts)
            note_function(run.job_class, task.run)  # a track of another name on it is a step
            self._running[request] = _Attempt(run, sys.exc_info()[1])
        else:
            self.start_inline(task, self.attempts)

    @guarded
    def _notice_retry(self, headers: dict[str, Any] | None, body: Any, **_: Any) -> None:
        """``retry(throw=False)`` sends the task again, and then lets it end as a success."""
        task, sent = self.app.current_worker_task, headers if headers and "id" in headers else body
        attempt = None if task is None else self._running.get(task.request)
        if attempt and sent["id"] == task.request.id and sent["retries"] > task.request.retries:
            attempt.was_sent_again = True
            if (error := sys.exc_info()[1]) is not attempt.earlier_error:
                attempt.retry_cause = error

    def _notice_state(
        self, task: Any, task_id: Any = None, state: Any = None, meta: Any = None, **_: Any
    ) -> None:
        attempt = self._running.get(task.request)
        if attempt and task_id in (None, task.request.id):
            attempt.stated_outcome = _STATED_OUTCOMES.get(state)
            attempt.stated_error = meta if isinstance(meta, BaseException) else None

    def _notice_failure(self, backend: Any, task_id: str, exc: Any, *_: Any, **__: Any) -> None:
        if (task := self.app.current_worker_task) is not None:
            self._notice_state(task, task_id, states.FAILURE, exc)

    def _call_errbacks(self, method: Any, backend: Any, request: Any, exc: Any, *args: Any) -> Any:
        """Celery calls ``link_error`` handlers in place, before the task's last signal."""
        self._finish_failed(request, exc)
        with holding(_failed_request, request):
            return method(backend, request, exc, *args)

    @guarded
    def _finish_failed(self, request: Any, error: Any) -> None:
        if attempt := self._running.pop(request, None):
            own = sys.exc_info()[1]  # Celery hands on a copy of an error that it cannot pickle
            self._record(self.app.tasks[request.task], attempt, states.FAILURE, own or error)

    def _call_signature(self, method: Any, signature: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_errback = args and args[0] is not None and args[0] is _failed_request.get()
        run = self._begin_errback(signature, args[0]) if is_errback else None
        try:
            return method(signature, *args, **kwargs)
        except BaseException as error:
            if run is not None:
                run.error = error
            raise
        finally:
            if run is not None:
                run.finish()

    @guarded
    def _begin_errback(self, signature: Any, request: Any) -> Run | None:
        if request.is_eager:
            return None
        return self.attempts.begin(signature.task, queue_of(request, self.app), None, math.nan)

    @guarded
    def finish(self, task: Any, state: str | None, retval: Any, **_: Any) -> None:
        attempt = self._running.pop(task.request, None)
        if attempt is None:
            return
        # The signal is sent from a finally block, so an error may be on its way out of the task
        # whatever the state says: a kill, or a result backend that is down.
        error = sys.exc_info()[1]
        if error is attempt.earlier_error:
            if state == states.SUCCESS and not attempt.was_sent_again:
                return attempt.run.finish()
            self._record(task, attempt, state, retval)
        elif not (runtime().role.is_pool_child and isinstance(error, SystemExit)):
            # Otherwise the child is on its way out, and the run is lost with it.
            attempt.run.finish("failure", error=attempt.stated_error or error)

    def _record(self, task: Any, attempt: _Attempt, state: str | None, retval: Any) -> None:
        is_requeued = state == states.REJECTED and retval.requeue
        runs_again = is_requeued or state == states.RETRY or attempt.was_sent_again
        if state == states.RETRY and task.name == "celery.chord_unlock" and retval.exc is None:
            attempt.run.discard()  # it has only looked whether the chord's members have ended
        elif state == states.IGNORED and attempt.stated_outcome and not runs_again:
            attempt.run.finish(attempt.stated_outcome, error=_cause(retval, attempt.stated_error))
            if not task.request.is_eager and self.app is not None:
                self._never_run.skip_chain_after(task.request)
        else:
            outcome = outcome_of(failed=state not in _GOOD_STATES, runs_again=runs_again)
            error = None if outcome == "success" else _cause(retval, attempt.retry_cause)
            if error is not None:
                is_signal = runs_again and error is retval and isinstance(error, Retry | Reject)
                attempt.run.extras.is_expected = is_signal or isinstance(error, tuple(task.throws))
            attempt.run.finish(outcome, error=error)


def _first_of_batch(args: Any) -> Any:
    """celery-batches runs a task with a blank request, and passes it those of the messages."""
    with suppress(LookupError, TypeError, AttributeError):
        return Context(args[0][0].request_dict)
    return None


def _cause(result: object, noted: BaseException | None) -> BaseException | None:
    """Return the task's own exception, from inside the one that Celery wraps it in."""
    if isinstance(result, Retry | Reject):
        inner = result.exc if isinstance(result, Retry) else result.reason
        return inner if isinstance(inner, BaseException) else result.__context__ or result
    if isinstance(result, Ignore):
        return noted or result.__context__ or result
    return noted or (result if isinstance(result, BaseException) else None)
