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
    """Record this instance's tasks and consumers. Producers need the call too, for queue wait.

    `supervisor` names the worker on the fleet charts, and `ignore` has shell-style patterns of jobs
    to leave out. `name` and `tenant` are given a job's usual name, args and kwargs, and return
    another name, or whom the job is for, or None. A second call changes only what it gives.
    """
    if not isinstance(huey, Huey):
        raise TypeError(f"instrument takes a Huey instance, not {type(huey).__name__}")
    from histostore.integrations.huey.instance import connect

    connect(huey).attempts.set_options(supervisor, ignore, name, tenant)
