"""Celery: call ``instrument(app)`` in the module that creates the app."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

try:
    from celery import Celery, bootsteps, current_app, signals
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Celery is not installed; run: pip install 'histostore[celery]'", name="celery"
    ) from error

from celery.utils.log import current_process_index

from histostore.integrations._celery_child import PoolChild
from histostore.integrations._celery_messages import stamp
from histostore.integrations._celery_tasks import TaskHooks
from histostore.integrations._common import guarded, ignore_matcher
from histostore.names import check_name
from histostore.recording import lifecycle

if TYPE_CHECKING:
    from histostore.integrations._celery_main import MainProcess

__all__ = ["instrument"]


@dataclass(frozen=True)
class _Options:
    supervisor: str | None
    is_ignored: Callable[[str], bool]


_options: weakref.WeakKeyDictionary[Celery, _Options] = weakref.WeakKeyDictionary()
_hooks: TaskHooks | None = None


def instrument(
    app: Celery, *, supervisor: str | None = None, ignore: str | Iterable[str] | None = None
) -> None:
    """Record this app's tasks, and with insights on its workers' memory, CPU and restarts.

    `supervisor` names the worker in the fleet charts; the default is ``celery:`` and its queues.
    `ignore` holds shell-style patterns of task names to leave out. A second call changes only
    the options that it gives. In a producer the call stamps each message with the time it is
    sent, and opens no connection.
    """
    if not isinstance(app, Celery):
        raise TypeError(f"instrument takes a Celery app, not {type(app).__name__}")
    options = _options.get(app) or _Options(None, ignore_matcher(None))
    if supervisor is not None:
        options = replace(options, supervisor=check_name(supervisor, "supervisor"))
    if ignore is not None:
        options = replace(options, is_ignored=ignore_matcher(ignore))
    _options[app] = options
    # Both the steps and a signal's receivers are sets.
    app.steps["worker"].add(_Histostore)
    signals.before_task_publish.connect(stamp)
    signals.worker_process_init.connect(_start_child)


class _Histostore(bootsteps.StartStopStep):  # type: ignore[misc]
    """The worker's boot step. Task hooks are connected here, so that only workers have them."""

    requires = ("celery.worker.components:Pool",)
    main: MainProcess | None = None

    @guarded
    def create(self, worker: Any) -> None:
        global _hooks
        if lifecycle.current_recorder() is not None:
            # Now, since the pool forks before this step starts.
            _hooks = _connect_hooks(worker.app, _options[worker.app])

    @guarded
    def start(self, worker: Any) -> None:
        recorder = lifecycle.current_recorder()
        if recorder is not None and _hooks is not None:
            # Imported here to keep psutil and the worker's modules out of producers.
            from histostore.integrations._celery_main import MainProcess

            self.main = MainProcess(worker, _hooks)
            self.main.start(recorder, _options[worker.app].supervisor)

    def close(self, worker: Any) -> None:
        if self.main is not None:
            self.main.close()


def _connect_hooks(app: Celery, options: _Options) -> TaskHooks:
    hooks = TaskHooks(app, options.is_ignored)
    hooks.connect()
    return hooks


@guarded
def _start_child(**_: Any) -> None:
    if current_process_index() is None:
        return  # the solo pool sends this signal in the main process
    hooks = _hooks or _hooks_for_spawned_child()
    if hooks is not None:
        hooks.in_pool_child = True
        PoolChild().start()


def _hooks_for_spawned_child() -> TaskHooks | None:
    """A spawned child runs no boot step, and runs a copy of the app that it has imported."""
    for app, options in _options.items():
        if app.main == current_app.main and lifecycle.current_recorder() is not None:
            return _connect_hooks(current_app, options)
    return None
