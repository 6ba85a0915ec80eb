"""Reads a prefork child's heap between two tasks.

Every signal of Celery's comes inside the task's time limit, which starts when the child accepts
the task. So this wraps two methods of the child's loop, which has no hook of its own.
"""

from __future__ import annotations

import operator
from typing import Any

from histostore.integrations.common import guarded
from histostore.process.runtime import runtime


class _Result(list[Any]):
    """Holds a task's result, and reaches the main process as that result."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (tuple(self), 0)


class BetweenTasks:
    """The loop keeps a task's message and result until the next task has ended. They are let go
    of here, or they would read as growth: a failure's traceback alone takes up to 500 kB."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._wait_for_job, self._prepare_result = loop.wait_for_job, loop.prepare_result
        self._arguments: list[Any] = []
        self._result = _Result()

    def install(self) -> None:
        self._loop.wait_for_job, self._loop.prepare_result = self._wait, self._hold_result

    def _wait(self) -> Any:
        self._arguments.clear()
        self._result.clear()
        guarded(runtime().between_jobs)()
        match request := self._wait_for_job():
            case (kind, (job, index, function, tuple(arguments), keywords)):
                self._arguments += arguments
                return kind, (job, index, function, self._arguments, keywords)
        return request

    def _hold_result(self, result: Any) -> _Result:
        self._result.append(self._prepare_result(result))
        return self._result
