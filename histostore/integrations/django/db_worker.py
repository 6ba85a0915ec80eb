"""The worker of django-tasks-db. It has no hooks, so some of its methods are wrapped."""

import sys
from typing import Any

from django_tasks_db.management.commands.db_worker import Worker
from django_tasks_db.models import DBTaskResult, get_date_max

from histostore.errors import NotRegistered
from histostore.integrations.common import between_jobs, call_around, call_before, guarded
from histostore.integrations.django.database import DatabaseQueues
from histostore.integrations.django.tasks import TaskHooks, due_at
from histostore.integrations.life_cycle import LifeCycle
from histostore.process.live import WorkerInfo
from histostore.reasons import CRASHED, SHUTDOWN

# What a row gives whose path leads to nothing, or to something that is no task.
_NO_SUCH_TASK = ("ImportError", "ModuleNotFoundError", "SuspiciousOperation")


def follow_workers(hooks: TaskHooks) -> None:
    life = LifeCycle("django", hooks.attempts)

    def run_as_worker(run: Any, worker: Any) -> Any:
        _start(worker, life)
        try:
            return run(worker)
        finally:
            life.stop(_exit_reason(worker) or SHUTDOWN)

    def notice_failure(row: Any, exc: BaseException) -> None:
        for run in hooks.running.values():
            run.error = exc  # or the database's would take its place, if that is down too

    def run_and_count(run_task: Any, worker: Any, row: Any) -> Any:
        between_jobs()
        hooks.has_started = False
        try:
            return run_task(worker, row)
        finally:
            if hooks.running or not hooks.has_started:
                _count_unannounced(row, hooks)

    call_before(DBTaskResult, "set_failed", notice_failure)
    call_around(Worker, "run", run_as_worker)
    call_around(Worker, "run_task", run_and_count)
    Worker.shutdown = life.before(Worker.shutdown)


@guarded
def _start(worker: Any, life: LifeCycle) -> None:
    named = [name for name in worker.queue_names if name != "*"]
    queues = DatabaseQueues(worker.backend_name, named)

    def served() -> set[str]:
        every = queues.known if worker.process_all_queues else named
        return {*every} - {*worker.excluded_queue_names}

    info = WorkerInfo(worker.worker_id, served, slots=lambda: 1, broker=queues)
    life.start(info, queues=worker.queue_names)


@guarded
def _exit_reason(worker: Any) -> str | None:
    if isinstance(sys.exc_info()[1], Exception):
        return CRASHED  # it quits on any error of its database
    return "max_jobs" if worker.max_tasks and worker._run_tasks >= worker.max_tasks else None


@guarded
def _count_unannounced(row: Any, hooks: TaskHooks) -> None:
    """The worker sends no signal for a task that it cannot load, or whose end it cannot store."""
    while hooks.running:
        hooks.running.popitem()[1].finish("failure", error=sys.exc_info()[1])
    if not hooks.has_started:
        is_unknown = row.exception_class_path.endswith(_NO_SUCH_TASK)
        due = due_at(row.enqueued_at, None if row.run_after == get_date_max() else row.run_after)
        error = NotRegistered() if is_unknown else sys.exc_info()[1]
        hooks.attempts.record_ended(row.task_path, row.queue_name, row.id, due, error=error)
