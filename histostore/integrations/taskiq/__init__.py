"""taskiq: ``instrument(broker)`` in the module that makes the broker."""

from collections.abc import Iterable

from taskiq import AsyncBroker

from histostore.integrations.common import if_supported
from histostore.recording.attempts import Namer, TenantFinder

__all__ = ["instrument"]


@if_supported("taskiq")
def instrument(
    broker: AsyncBroker,
    *,
    supervisor: str | None = None,
    ignore: str | Iterable[str] | None = None,
    name: Namer | None = None,
    tenant: TenantFinder | None = None,
) -> None:
    """Record this broker's tasks and workers. Producers need the call too, for queue wait.

    `supervisor` names the worker on the fleet charts, and `ignore` has shell-style patterns of jobs
    to leave out. `name` and `tenant` are given a job's usual name, args and kwargs, and return
    another name, or whom the job is for, or None. A second call changes only what it gives.
    """
    if not isinstance(broker, AsyncBroker):
        raise TypeError(f"instrument takes a taskiq broker, not {type(broker).__name__}")
    from histostore.integrations.taskiq.middleware import connect

    middleware = connect(broker)
    middleware.attempts.set_options(supervisor, ignore, name, tenant)
    if middleware not in broker.middlewares:
        broker.add_middlewares(middleware)
