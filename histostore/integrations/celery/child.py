"""The start and the end of a child of Celery's prefork pool."""

import contextlib
import operator
import signal
from collections.abc import Iterator
from typing import Any

from billiard.common import TERM_SIGNAL
from billiard.compat import mem_rss
from billiard.pool import EX_RECYCLE
from billiard.process import current_process
from celery import signals

from histostore.integrations.common import between_jobs, guarded, has_insights, warn_once
from histostore.integrations.life_cycle import start_child, stop_child
from histostore.process.runtime import runtime


class PoolChild:
    """Fits the measuring to this child's limits, and says why it ends."""

    def __init__(self) -> None:
        self._max_tasks: int | None = None
        self._max_memory_kib: int | None = None
        signals.worker_process_shutdown.connect(self._leave, weak=False)
        worker_name = None
        try:
            # The app's settings lack limits from the command line, and a spawned child inherits
            # nothing from the main process.
            loop = current_process()._target
            self._max_tasks, self._max_memory_kib = loop.maxtasks, loop.max_memory_per_child
            worker_name = loop.initargs[1]
            if self._max_tasks != 1 and has_insights() and runtime().settings.heap_sampling:
                _BetweenTasks(loop)
        except AttributeError as error:
            warn_once(f"cannot read this Celery child's limits ({error}); recycles are not counted")
        start_child(
            worker_name,
            runs_one_job=self._max_tasks == 1,
            awaits_parent=True,
            memory_limit_bytes=self._max_memory_kib * 1024 if self._max_memory_kib else None,
        )

    @guarded
    def _leave(self, exitcode: int, **_: Any) -> None:
        # The child leaves through os._exit, so atexit never runs.
        with _termination_deferred():
            stop_child(self._recycle_reason() if exitcode == EX_RECYCLE else None)

    def _recycle_reason(self) -> str | None:
        """Both limits give one exit code. When both are reached, memory is the one that fires."""
        if self._max_memory_kib and (not self._max_tasks or mem_rss() > self._max_memory_kib):
            return "memory"
        return "max_jobs" if self._max_tasks else None


@contextlib.contextmanager
def _termination_deferred() -> Iterator[None]:
    """Hold back the signal that a cold shutdown sends to children that are leaving already."""
    received: list[int] = []
    handler = signal.signal(TERM_SIGNAL, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(TERM_SIGNAL, handler)
        if received:
            signal.raise_signal(TERM_SIGNAL)


class _Result(list[Any]):
    """Holds a task's result, and reaches the main process as that result."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (tuple(self), 0)


class _BetweenTasks:
    """Reads the heap between two tasks, from two methods of the child's loop.

    Every signal of Celery's comes inside the task's time limit. The loop also keeps a task's
    message and result until the next task has ended. They are let go of here, or they would read
    as growth: a failure's traceback alone takes up to 500 kB.
    """

    def __init__(self, loop: Any) -> None:
        self._wait_for_job, self._prepare_result = loop.wait_for_job, loop.prepare_result
        self._arguments: list[Any] = []
        self._result = _Result()
        loop.wait_for_job, loop.prepare_result = self._wait, self._hold_result

    def _wait(self) -> Any:
        self._arguments.clear()
        self._result.clear()
        between_jobs()
        match request := self._wait_for_job():
            case (kind, (job, index, function, tuple(arguments), keywords)):
                self._arguments += arguments
                return kind, (job, index, function, self._arguments, keywords)
        return request

    def _hold_result(self, result: Any) -> _Result:
        self._result.append(self._prepare_result(result))
        return self._result
