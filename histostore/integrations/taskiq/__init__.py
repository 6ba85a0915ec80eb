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
    """Record this broker's tasks, and with insights on its workers' memory, CPU and restarts.

    Producers need the call too, for queue wait. A second call only updates the options it names.

    Args:
        supervisor: The name on the fleet charts. By default, ``taskiq:`` and the queues.
        ignore: Shell-style patterns of task names that are not recorded.
        name: Given a task's usual name, args and kwargs, returns another name for it, or None.
        tenant: Given the same, returns the customer or account that the work is for, or None.
    """
    if not isinstance(broker, AsyncBroker):
        raise TypeError(f"instrument takes a taskiq broker, not {type(broker).__name__}")
    from histostore.integrations.taskiq.middleware import connect

    middleware = connect(broker)
    middleware.attempts.set_options(supervisor, ignore, name, tenant)
    if middleware not in broker.middlewares:
        broker.add_middlewares(middleware)
