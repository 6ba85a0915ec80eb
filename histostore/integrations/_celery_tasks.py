"""Counts and measures each Celery task, in the process that runs it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import time
from typing import Any

from celery import signals, states

from histostore.integrations._celery_messages import queue_of, wait_seconds
from histostore.integrations._common import guarded
from histostore.recording.track import Run, track

# A wait that cannot be worked out must not cost the run its count.
known_wait_seconds = guarded(wait_seconds)

# Task.replace() ends a task with Ignore too, after its work has been done.
_OUTCOMES = {states.SUCCESS: "success", states.IGNORED: "success", states.RETRY: "retry"}


class TaskHooks:
    """Receives ``task_prerun`` and ``task_postrun`` for one app."""

    def __init__(self, app: Any, is_ignored: Callable[[str], bool]) -> None:
        self.app = app
        self.is_ignored = is_ignored
        self.parent_counts_kills = False
        self._running: dict[object, tuple[Run, BaseException | None]] = {}

    def connect(self) -> None:
        signals.task_prerun.connect(self._start, weak=False)
        signals.task_postrun.connect(self._finish, weak=False)

    def disconnect(self) -> None:
        signals.task_prerun.disconnect(self._start)
        signals.task_postrun.disconnect(self._finish)

    @guarded
    def _start(self, task: Any, **_: Any) -> None:
        request = task.request
        # An eager task is a function call: it has no queue, and its time is its caller's.
        if request.is_eager or self.is_ignored(task.name):
            return
        wait = known_wait_seconds(request, self.app, time())
        run = track(task.name, queue=queue_of(request, self.app), wait_seconds=wait)
        self._running[request] = run, sys.exc_info()[1]
        run.__enter__()

    @guarded
    def _finish(self, task: Any, state: str | None, retval: Any, **_: Any) -> None:
        started = self._running.pop(task.request, None)
        if started is None:
            return
        run, earlier_error = started
        # The signal is sent from a finally block, so an error may be on its way out of the task
        # whatever the state says: a kill, or a result backend that is down.
        error = sys.exc_info()[1]
        if error is earlier_error:
            is_requeued = state == states.REJECTED and retval.requeue
            run.outcome = "retry" if is_requeued else _OUTCOMES.get(state, "failure")
        elif self.parent_counts_kills and not isinstance(error, Exception):
            run.discard()
        else:
            run.outcome = "failure"
        run.__exit__(None, None, None)
