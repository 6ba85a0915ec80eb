"""Counts and measures each Celery task, in the process that runs it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import time
from typing import Any

from celery import signals, states

from histostore.integrations._celery_heap import counterweight, leave_out_result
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
        self.in_pool_child = False
        self._receivers_seen = 0
        self._running: dict[object, tuple[Run, BaseException | None, bytes]] = {}

    def connect(self) -> None:
        signals.task_prerun.connect(self._start, weak=False)
        signals.task_postrun.connect(self._finish, weak=False)
        self._move_next_to_task()

    def disconnect(self) -> None:
        signals.task_prerun.disconnect(self._start)
        signals.task_postrun.disconnect(self._finish)

    @guarded
    def _move_next_to_task(self) -> None:
        """Go last before a task and first after it, for receivers are called in list order.

        What a tracer allocates in one signal and frees in the other would read as heap growth.
        Tracers connect as late as ``worker_process_init``, so this is checked for each task.
        """
        before, after = signals.task_prerun, signals.task_postrun
        self._receivers_seen = len(before.receivers)
        # Not sort(): other threads would see an empty list meanwhile, and skip the signal.
        with before.lock, after.lock:
            before.receivers[:] = sorted(before.receivers, key=lambda it: it[1] == self._start)
            after.receivers[:] = sorted(after.receivers, key=lambda it: it[1] != self._finish)

    @guarded
    def _start(self, task: Any, **_: Any) -> None:
        if len(signals.task_prerun.receivers) != self._receivers_seen:
            self._move_next_to_task()
        request = task.request
        # An eager task is a function call: it has no queue, and its time is its caller's.
        if request.is_eager or self.is_ignored(task.name):
            return
        wait = known_wait_seconds(request, self.app, time())
        run = track(task.name, queue=queue_of(request, self.app), wait_seconds=wait)
        self._running[request] = run, sys.exc_info()[1], counterweight()
        run.__enter__()

    @guarded
    def _finish(self, task: Any, state: str | None, retval: Any, **_: Any) -> None:
        request = task.request
        if request not in self._running:
            return
        run, earlier_error = self._running.pop(request)[:2]
        # The signal is sent from a finally block, so an error may be on its way out of the task
        # whatever the state says: a kill, or a result backend that is down.
        error = sys.exc_info()[1]
        if error is earlier_error:
            is_requeued = state == states.REJECTED and retval.requeue
            run.outcome = "retry" if is_requeued else _OUTCOMES.get(state, "failure")
        elif self.in_pool_child and not isinstance(error, Exception):
            run.discard()  # the main process counts it, as for any lost child
        else:
            run.outcome = "failure"
        leave_out_result(run, retval)
        run.__exit__(None, None, None)
