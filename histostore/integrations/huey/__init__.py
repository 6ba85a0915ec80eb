"""Huey: ``instrument(huey)`` in the module that makes the instance."""

from collections.abc import Iterable

from huey import Huey

from histostore.integrations.common import if_supported
from histostore.recording.attempts import Namer, TenantFinder

__all__ = ["instrument"]


@if_supported("huey")
def instrument(
    huey: Huey,
    *,
    supervisor: str | None = None,
    ignore: str | Iterable[str] | None = None,
    name: Namer | None = None,
    tenant: TenantFinder | None = None,
) -> None:
    """Record this instance's tasks, and with insights on its consumers' memory, CPU and restarts.

    Producers need the call too, for queue wait. A second call only updates the options it names.

    Args:
        supervisor: The name on the fleet charts. By default, ``huey:`` and the instance's name.
        ignore: Shell-style patterns of task names that are not recorded.
        name: Given a task's usual name, args and kwargs, returns another name for it, or None.
        tenant: Given the same, returns the customer or account that the work is for, or None.
    """
    if not isinstance(huey, Huey):
        raise TypeError(f"instrument takes a Huey instance, not {type(huey).__name__}")
    from histostore.integrations.huey.instance import connect

    connect(huey).attempts.set_options(supervisor, ignore, name, tenant)
