"""The start and the end of a child of Celery's prefork pool."""

import operator
from typing import Any

from billiard.compat import mem_rss
from billiard.pool import EX_RECYCLE
from billiard.process import current_process
from celery import signals

from histostore.integrations.common import between_jobs, guarded, has_insights, warn_once
from histostore.integrations.life_cycle import start_child, stop_child
from histostore.process.runtime import runtime


def follow_child() -> None:
    """Fit the measuring to this child's limits, and have it say why it ends."""
    worker_name = max_tasks = max_memory_kib = None
    try:
        # The app's settings lack limits from the command line, and a spawned child inherits
        # nothing from the main process.
        loop = current_process()._target
        max_tasks, max_memory_kib = loop.maxtasks, loop.max_memory_per_child
        worker_name = loop.initargs[1]
        if max_tasks != 1 and has_insights() and runtime().settings.heap_sampling:
            _read_heap_between_tasks(loop)
    except AttributeError as error:
        warn_once(f"cannot read this Celery child's limits ({error}); recycles are not counted")

    @guarded
    def leave(exitcode: int, **_: Any) -> None:
        # Both limits give one exit code. When both are reached, memory is the one that fires.
        is_full = max_memory_kib and (not max_tasks or mem_rss() > max_memory_kib)
        reason = "memory" if is_full else "max_jobs" if max_tasks else None
        stop_child(reason if exitcode == EX_RECYCLE else None)

    signals.worker_process_shutdown.connect(leave, weak=False)
    start_child(
        worker_name,
        runs_one_job=max_tasks == 1,
        awaits_parent=True,
        memory_limit_bytes=max_memory_kib * 1024 if max_memory_kib else None,
    )


class _Result(list[Any]):
    """Holds a task's result, and reaches the main process as that result."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (tuple(self), 0)


def _read_heap_between_tasks(loop: Any) -> None:
    """Every signal of Celery's comes inside a task's time limit, so this wraps the child's loop.

    The loop also keeps a task's message and result until the next task has ended. They are let go
    of here, or they would read as growth: a failure's traceback alone takes up to 500 kB.
    """
    wait_for_job, prepare_result = loop.wait_for_job, loop.prepare_result
    held_arguments, held_result = list[Any](), _Result()

    def wait() -> Any:
        held_arguments.clear()
        held_result.clear()
        between_jobs()
        match request := wait_for_job():
            case (kind, (job, index, function, tuple(arguments), keywords)):
                held_arguments.extend(arguments)
                return kind, (job, index, function, held_arguments, keywords)
        return request

    def hold_result(result: Any) -> _Result:
        held_result.append(prepare_result(result))
        return held_result

    loop.wait_for_job, loop.prepare_result = wait, hold_result
