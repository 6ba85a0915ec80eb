"""Celery: call ``instrument(app)`` in the module that creates the app."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

try:
    from celery import Celery, bootsteps, current_app, signals
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Celery is not installed; run: pip install 'histostore[celery]'", name="celery"
    ) from error

from celery.utils.log import current_process_index

from histostore.integrations.celery.child import PoolChild
from histostore.integrations.celery.messages import stamp
from histostore.integrations.celery.tasks import TaskHooks
from histostore.integrations.common import guarded
from histostore.process.runtime import runtime
from histostore.recording.attempts import Attempts, Namer

if TYPE_CHECKING:
    from histostore.integrations.celery.main import MainProcess

__all__ = ["instrument"]

_attempts_by_app: weakref.WeakKeyDictionary[Celery, Attempts] = weakref.WeakKeyDictionary()
_hooks = TaskHooks()


def instrument(
    app: Celery,
    *,
    supervisor: str | None = None,
    ignore: str | Iterable[str] | None = None,
    name: Namer | None = None,
) -> None:
    """Record this app's tasks, and with insights on its workers' memory, CPU and restarts.

    `supervisor` names the worker in the fleet charts; the default is ``celery:`` and its queues.
    `ignore` holds shell-style patterns of task names to leave out. `name` is given a task's usual
    name, args and kwargs, and returns another name or None. A second call changes only the
    options that it gives. In a producer the call stamps each message with the time it is sent,
    and opens no connection.
    """
    if not isinstance(app, Celery):
        raise TypeError(f"instrument takes a Celery app, not {type(app).__name__}")
    _attempts_by_app.setdefault(app, Attempts()).set_options(supervisor, ignore, name)
    # Both the steps and a signal's receivers are sets.
    app.steps["worker"].add(_Histostore)
    signals.before_task_publish.connect(stamp)
    signals.worker_process_init.connect(_start_child)
    _hooks.connect_end()


class _Histostore(bootsteps.StartStopStep):  # type: ignore[misc]
    """The worker's boot step. Runs begin only once it exists, so that producers record nothing."""

    requires = ("celery.worker.components:Pool",)
    main: MainProcess | None = None

    @guarded
    def create(self, worker: Any) -> None:
        if runtime().settings.enabled:
            # Now, since the pool forks before this step starts.
            _hooks.connect_start(worker.app, _attempts_by_app[worker.app])

    @guarded
    def start(self, worker: Any) -> None:
        if _hooks.app is not None:
            # Imported here to keep psutil and the worker's modules out of producers.
            from histostore.integrations.celery.main import MainProcess

            self.main = MainProcess(worker, _hooks)
            self.main.start()

    def close(self, worker: Any) -> None:
        if self.main is not None:
            self.main.close()


@guarded
def _start_child(**_: Any) -> None:
    if current_process_index() is None:
        return  # the solo pool sends this signal in the main process
    # A spawned child runs no boot step, and runs a copy of the app that it has imported.
    for app, attempts in _attempts_by_app.items():
        if _hooks.app is None and app.main == current_app.main and runtime().settings.enabled:
            _hooks.connect_start(current_app, attempts)
    if _hooks.app is not None:
        PoolChild().start()
