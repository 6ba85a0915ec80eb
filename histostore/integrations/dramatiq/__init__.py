"""Dramatiq: ``instrument(broker)`` in the module that makes the broker."""

from collections.abc import Iterable

from dramatiq import Broker

from histostore.integrations.common import if_supported
from histostore.recording.attempts import Namer, TenantFinder

__all__ = ["instrument"]


@if_supported("dramatiq")
def instrument(
    broker: Broker,
    *,
    supervisor: str | None = None,
    ignore: str | Iterable[str] | None = None,
    name: Namer | None = None,
    tenant: TenantFinder | None = None,
) -> None:
    """Record this broker's messages and workers. Producers need the call too, for queue wait.

    `supervisor` names the worker on the fleet charts, and `ignore` has shell-style patterns of jobs
    to leave out. `name` and `tenant` are given a job's usual name, args and kwargs, and return
    another name, or whom the job is for, or None. A second call changes only what it gives.
    """
    if not isinstance(broker, Broker):
        raise TypeError(f"instrument takes a Dramatiq broker, not {type(broker).__name__}")
    from histostore.integrations.dramatiq.middleware import Histostore

    middleware = next((m for m in broker.middleware if isinstance(m, Histostore)), Histostore())
    middleware.attempts.set_options(supervisor, ignore, name, tenant)
    if middleware not in broker.middleware:
        # First in the list is last after a message: the retry has been decided by then, and the
        # time limit can no longer interrupt our own code. Only Sentry's stays ahead, since it
        # strips an exception of its traceback.
        others = (type(each) for each in broker.middleware)
        first = next((each for each in others if each.__name__ != "SentryMiddleware"), None)
        broker.add_middleware(middleware, before=first)
