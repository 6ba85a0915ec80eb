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
    """Record this app's tasks and workers. Producers need the call too, for queue wait.

    `supervisor` names the worker on the fleet charts, and `ignore` has shell-style patterns of jobs
    to leave out. `name` and `tenant` are given a job's usual name, args and kwargs, and return
    another name, or whom the job is for, or None. A second call changes only what it gives.
    """
    if not isinstance(app, Celery):
        raise TypeError(f"instrument takes a Celery app, not {type(app).__name__}")
    from histostore.integrations.celery.hooks import connect

    connect(app).set_options(supervisor, ignore, name, tenant)
