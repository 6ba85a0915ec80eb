"""Connects to Celery's signals and boot steps, in producers and in workers."""

import weakref
from typing import Any

from celery import Celery, bootsteps, current_app, signals
from celery.utils.log import current_process_index

from histostore.integrations.celery.beat import follow_beat, follow_configuration
from histostore.integrations.celery.child import follow_child
from histostore.integrations.celery.messages import stamp
from histostore.integrations.celery.tasks import TaskHooks
from histostore.integrations.common import guarded
from histostore.integrations.life_cycle import LifeCycle
from histostore.process.runtime import runtime
from histostore.recording.attempts import Attempts

_attempts_by_app: weakref.WeakKeyDictionary[Celery, Attempts] = weakref.WeakKeyDictionary()
_hooks = TaskHooks()


def connect(app: Celery) -> Attempts:
    # Both the steps and a signal's receivers are sets.
    app.steps["worker"].add(_Histostore)
    signals.before_task_publish.connect(stamp)
    signals.worker_process_init.connect(_start_child)
    signals.beat_init.connect(_start_beat)
    signals.task_postrun.connect(_hooks.finish, weak=False)
    if _hooks.app is None:
        signals.task_prerun.connect(_start_inline)
    return _attempts_by_app.setdefault(app, Attempts())


class _Histostore(bootsteps.StartStopStep):  # type: ignore[misc]
    """The worker's boot step. Runs begin only once it exists, so that producers record nothing."""

    requires = ("celery.worker.components:Pool",)
    life: LifeCycle | None = None

    @guarded
    def create(self, worker: Any) -> None:
        if runtime().settings.enabled:
            # Now, since the pool forks before this step starts.
            _record_tasks(worker.app, _attempts_by_app[worker.app])

    @guarded
    def start(self, worker: Any) -> None:
        if _hooks.app is not None:
            # Imported here to keep psutil and the worker's modules out of producers.
            from histostore.integrations.celery.main import follow_worker

            self.life = follow_worker(worker, _hooks)
            follow_configuration(worker.app, _hooks.attempts)

    def close(self, worker: Any) -> None:
        if self.life is not None:
            self.life.stopping()


@guarded
def _start_beat(sender: Any, **_: Any) -> None:
    if (attempts := _attempts_by_app.get(sender.app)) and runtime().settings.enabled:
        follow_beat(sender.scheduler, attempts)


@guarded
def _start_inline(task: Any, **_: Any) -> None:
    """For a task that no worker's hook is going to record."""
    _hooks.start_inline(task, _attempts_by_app.get(task.app) or Attempts())


def _record_tasks(app: Celery, attempts: Attempts) -> None:
    signals.task_prerun.disconnect(_start_inline)  # each receiver costs every task something
    _hooks.connect_start(app, attempts)


@guarded
def _start_child(**_: Any) -> None:
    if current_process_index() is None:
        return  # the solo pool sends this signal in the main process
    # A spawned child runs no boot step, and runs a copy of the app that it has imported.
    for app, attempts in _attempts_by_app.items():
        if _hooks.app is None and app.main == current_app.main and runtime().settings.enabled:
            _record_tasks(current_app, attempts)
    if _hooks.app is not None:
        follow_child()
