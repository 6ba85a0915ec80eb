"""The worker of django-tasks-db. It has no hooks, so three of its methods are wrapped."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from django_tasks_db.management.commands.db_worker import Worker
from django_tasks_db.models import get_date_max

from histostore.errors import NotRegistered
from histostore.integrations.common import guarded, make_reporter
from histostore.integrations.django.database import DatabaseQueues
from histostore.integrations.django.tasks import TaskHooks, due_at
from histostore.process.live import WorkerInfo
from histostore.process.runtime import become_worker, runtime

if TYPE_CHECKING:
    from histostore.fleet import Reporter

# What a row gives whose path leads to nothing, or to something that is no task.
_NO_SUCH_TASK = ("ImportError", "ModuleNotFoundError", "SuspiciousOperation")


@guarded
def follow_workers(hooks: TaskHooks) -> None:
    run, run_task, shutdown = Worker.run, Worker.run_task, Worker.shutdown

    @functools.wraps(run)
    def run_as_worker(worker: Any) -> Any:
        reporter = _start(worker, hooks)
        try:
            return run(worker)
        finally:
            _finish(worker, reporter)

    @functools.wraps(run_task)
    def run_and_count(worker: Any, row: Any) -> Any:
        guarded(runtime().between_jobs)()
        hooks.last_started_id = None
        try:
            return run_task(worker, row)
        finally:
            _count_unannounced(row, hooks)

    @functools.wraps(shutdown)
    def note_shutdown(*args: Any) -> Any:
        guarded(runtime().write_exit_reason)("shutdown")  # even if it is killed while it drains
        return shutdown(*args)

    Worker.run, Worker.run_task, Worker.shutdown = run_as_worker, run_and_count, note_shutdown


@guarded
def _start(worker: Any, hooks: TaskHooks) -> Reporter | None:
    named = [name for name in worker.queue_names if name != "*"]
    queues = DatabaseQueues(worker.backend_name, named)

    def served() -> set[str]:
        every = queues.known if worker.process_all_queues else named
        return {*every} - {*worker.excluded_queue_names}

    become_worker(WorkerInfo(worker.worker_id, served, slots=lambda: 1, broker=queues))
    reporter = make_reporter("django", hooks.attempts, worker.queue_names, workers="self")
    if reporter is not None:
        reporter.start()
    return reporter


@guarded
def _finish(worker: Any, reporter: Reporter | None) -> None:
    if reporter is not None:
        if isinstance(sys.exc_info()[1], Exception):
            reporter.worker_ended("crashed")  # it quits on any error of its database
        is_used_up = worker.running and worker.max_tasks and worker._run_tasks >= worker.max_tasks
        runtime().write_exit_reason("max_jobs" if is_used_up else "shutdown")
        reporter.stop()
    runtime().finish()


@guarded
def _count_unannounced(row: Any, hooks: TaskHooks) -> None:
    """The worker sends no signal for a task that it cannot load, or whose end it cannot store."""
    while hooks.running:
        hooks.running.popitem()[1].finish("failure", error=sys.exc_info()[1])
    if hooks.last_started_id is None:
        is_unknown = row.exception_class_path.endswith(_NO_SUCH_TASK)
        hooks.attempts.record_ended(
            row.task_path,
            row.queue_name,
            row.id,
            error=NotRegistered() if is_unknown else sys.exc_info()[1],
            due_at=due_at(
                row.enqueued_at, None if row.run_after == get_date_max() else row.run_after
            ),
        )
