"""Celery: call ``instrument(app)`` in the module that creates the app."""

from collections.abc import Iterable

from celery import Celery

from histostore.integrations.common import if_supported
from histostore.recording.attempts import Namer, TenantFinder

__all__ = ["instrument"]


@if_supported("celery")
def instrument(
    app: Celery,
    *,
    supervisor: str | None = None,
    ignore: str | Iterable[str] | None = None,
    name: Namer | None = None,
    tenant: TenantFinder | None = None,
) -> None:
    """Record this app's tasks, its workers' restarts, and with insights on their memory and CPU.

    `supervisor` names the worker in the fleet charts; the default is ``celery:`` and its queues.
    `ignore` holds shell-style patterns of task names to leave out. `name` is given a task's usual
    name, args and kwargs, and returns another name or None; `tenant` likewise returns whom the
    task is for. A second call changes only the options that it gives. In a producer the call
    stamps each message with the time it is sent, and opens no connection.
    """
    if not isinstance(app, Celery):
        raise TypeError(f"instrument takes a Celery app, not {type(app).__name__}")
    from histostore.integrations.celery.hooks import connect

    connect(app).set_options(supervisor, ignore, name, tenant)
