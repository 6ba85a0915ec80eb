"""Counts and measures each Huey task, in the thread or the process that runs it."""

import functools
import inspect
import sys
from typing import Any

from huey import exceptions, signals

from histostore.errors import WorkerLost
from histostore.integrations.common import guarded
from histostore.integrations.huey import messages
from histostore.recording.attempts import UNKNOWN, Attempts, Facts, finish_attempt, outcome_of
from histostore.recording.run import Run

# The id of a task that the scheduler sends ends with this. Nothing else in a message outlasts a
# delayed retry.
SCHEDULED_ID_ENDING = "5c4ed01e"

# These keep a task from doing its work. Huey 2 has no rate limits.
_HELD_BACK = exceptions.TaskLockedException, getattr(exceptions, "RateLimitExceeded", ())
_SIGNALS = exceptions.RetryTask, exceptions.CancelExecution
# The one task that runs all of Django's, whose path is its first argument.
_DJANGO_TASK = "huey.contrib.djhuey.tasks_backend.djtasks.run"


class _Attempt:
    task: Any
    run: Run
    error: BaseException | None = None
    was_sent_again: bool = False


class TaskHooks:
    def __init__(self, huey: Any) -> None:
        self.attempts = Attempts()
        self.has_exited = False  # a task has raised SystemExit
        self._huey = huey
        # By identity: two tasks with one id are equal, and may run at once.
        self._running: dict[int, _Attempt] = {}
        huey.signal(signals.SIGNAL_EXPIRED, signals.SIGNAL_REVOKED)(self._skip)
        cuts = signals.SIGNAL_CANCELED, signals.SIGNAL_INTERRUPTED, signals.SIGNAL_ERROR
        huey.signal(*cuts)(self._notice_cut)
        huey.post_execute("histostore")(self._notice_result)

    @guarded
    def start(self, task: Any) -> None:
        facts, attempt = self._facts_of(task), _Attempt()
        # In immediate mode a task is a function call: it has no queue, and is its caller's time.
        if self._huey.immediate:
            run = self.attempts.begin_inline(facts[0], facts[1], facts[5])
        else:
            run = self.attempts.begin(*facts, _function_of(task.__class__))
        if run is not None:
            attempt.task, attempt.run, self._running[id(task)] = task, run, attempt

    def notice_sending(self, task: Any) -> None:
        """Huey retries by sending the same object, as do handlers for interrupted tasks."""
        if attempt := self._running.get(id(task)):
            attempt.was_sent_again = True

    @guarded
    def finish(self, task: Any, escaped: BaseException | None = None) -> None:
        """``escaped`` is what Huey let through: a SystemExit, or the storage's own error."""
        if (attempt := self._running.pop(id(task), None)) is None:
            return
        error, runs_again = attempt.error, attempt.was_sent_again and not escaped
        if error is None and escaped is None and not runs_again:
            return attempt.run.finish()
        self.has_exited |= isinstance(escaped, SystemExit)
        if error is None or (escaped and isinstance(error, (_HELD_BACK, _SIGNALS))):
            error = escaped  # otherwise it would hide the task's own
        outcome = outcome_of(failed=error is not None, runs_again=runs_again)
        is_cancelled = isinstance(error, exceptions.CancelExecution)
        if isinstance(error, _HELD_BACK) or (is_cancelled and not runs_again):
            outcome, error = "skipped", None
        finish_attempt(attempt.run, outcome, error, _SIGNALS)
        if not runs_again:
            self._skip(None, task.on_complete)

    def finish_all(self) -> None:
        """For threads, which a consumer that ends leaves where they are."""
        for attempt in list(self._running.values()):
            attempt.error = attempt.error or WorkerLost()
            self.finish(attempt.task)

    @guarded
    def record_unreadable(self, data: bytes, error: Exception) -> None:
        """Count a message that a consumer has taken and could not make a task of."""
        huey = self._huey
        if isinstance(error, exceptions.HueyException):
            message = huey.serializer.deserialize(data)
            due_at = messages.due_at(huey, messages.last_read.get(), message.eta)
            self.attempts.record_unregistered(message.name, huey.name, message.id, due_at)
        else:
            name, due_at = messages.peek(huey, bytes(data))
            self.attempts.record_ended(name or UNKNOWN, huey.name, None, due_at, error=error)

    @guarded
    def _skip(self, signal: str | None, task: Any) -> None:
        """Count a task, and the rest of its pipeline."""
        while task is not None and not self._huey.immediate:
            self.attempts.record_ended(*self._facts_of(task), outcome="skipped")
            task = task.on_complete

    def _notice_cut(self, signal: str, task: Any, *_: Any) -> None:
        """These signals come while their exception is handled, and post_execute may not follow."""
        if attempt := self._running.get(id(task)):
            attempt.error = sys.exc_info()[1]

    def _notice_result(self, task: Any, value: object, error: BaseException | None) -> None:
        if error is not None and (attempt := self._running.get(id(task))):
            attempt.error = error

    def _facts_of(self, task: Any) -> Facts:
        name, arguments = name_of(task), (task.args, task.kwargs)
        schedule = name if str(task.id).endswith(SCHEDULED_ID_ENDING) else None
        if name == _DJANGO_TASK:
            name, arguments = task.args[0], task.args[1:3]
        due_at = getattr(task, "_histostore_sent_at", None)
        if task.eta is not None:
            due_at = messages.due_at(self._huey, due_at, task.eta)
        return name, self._huey.name, task.id, due_at, schedule, arguments


def name_of(task: Any) -> str:
    return f"{type(task).__module__}.{task.name}"


@functools.cache
def _function_of(task_class: Any) -> object:
    """A task's class has the application's function only in a closure."""
    execute = inspect.unwrap(task_class.execute)
    return inspect.getclosurevars(execute).nonlocals.get("func", execute)
