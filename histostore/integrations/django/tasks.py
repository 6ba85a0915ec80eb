"""Counts and measures Django's tasks, through the signals that every backend sends."""

import functools
import importlib
import inspect
import math
import sys
from datetime import datetime
from importlib.util import find_spec
from typing import Any

from histostore.integrations.common import guarded
from histostore.recording.attempts import Attempts, outcome_of
from histostore.recording.run import Run, current

# Django's own from 6.0, and the backport. A project may have both.
_PACKAGES = ("django.tasks", "django_tasks")


class TaskHooks:
    def __init__(self, attempts: Attempts) -> None:
        self.attempts = attempts
        self.running: dict[str, Run] = {}
        self.has_started = False
        for package in filter(find_spec, _PACKAGES):
            signals = importlib.import_module(f"{package}.signals")
            signals.task_started.connect(self._start, weak=False)
            signals.task_finished.connect(self._finish, weak=False)

    @guarded
    def _start(self, sender: Any, task_result: Any, **_: Any) -> None:
        task, self.has_started = task_result.task, True
        if _is_immediate(sender if isinstance(sender, type) else type(sender)):
            if inline := self.attempts.begin_inline(task.module_path, task.queue_name, None):
                self.running[task_result.id] = inline
            return
        # A backend on RQ, Celery or Huey sends these signals inside that framework's run.
        if outer := current():
            if outer.extras.tracked_as:
                outer.extras.tracked_as += (task.func,)
            return
        # The times tell of the first attempt only.
        due = due_at(task_result.enqueued_at, task.run_after)
        due = due if len(task_result.worker_ids) <= 1 else math.nan
        facts = task.module_path, task.queue_name, task_result.id, due, None
        run = self.attempts.begin(*facts, (task_result.args, task_result.kwargs), task.func)
        self.running[task_result.id] = run
        if inspect.iscoroutinefunction(task.func):
            run.leave_out_cpu()  # it is spent on the event loop's thread

    @guarded
    def _finish(self, task_result: Any, **_: Any) -> None:
        if run := self.running.pop(task_result.id, None):
            status = task_result.status
            outcome = outcome_of(failed=status == "FAILED", runs_again=status == "READY")
            # Backends send the signal while they handle the task's exception.
            run.finish(outcome, error=None if outcome == "success" else sys.exc_info()[1])


def due_at(enqueued_at: datetime | None, run_after: datetime | None) -> float:
    """Without ``USE_TZ`` these are naive and in ``TIME_ZONE``, which is the process's zone too."""
    if enqueued_at is None:
        return math.nan
    return max(enqueued_at.timestamp(), run_after.timestamp() if run_after else 0)


@functools.cache
def _is_immediate(backend: type) -> bool:
    """That backend calls the function in place: there is no queue and no worker."""
    return any(base.__name__ == "ImmediateBackend" for base in backend.__mro__)
