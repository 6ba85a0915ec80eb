"""arq: ``instrument(WorkerSettings)`` below the settings, or as their decorator."""

from collections.abc import Iterable
from traceback import walk_stack
from typing import Any, TypeVar

from arq.worker import Worker

from histostore.integrations.common import guarded, if_supported
from histostore.recording.attempts import Attempts, Namer, TenantFinder

__all__ = ["instrument"]

Settings = TypeVar("Settings")


def instrument(
    settings: Settings,
    *,
    supervisor: str | None = None,
    ignore: str | Iterable[str] | None = None,
    name: Namer | None = None,
    tenant: TenantFinder | None = None,
) -> Settings:
    """Record a worker's jobs, and return `settings`: its class or dictionary, or the ``Worker``.

    Its ``on_startup`` is wrapped, so set that first. Producers need nothing.

    `supervisor` names the worker on the fleet charts, and `ignore` has shell-style patterns of jobs
    to leave out. `name` and `tenant` are given a job's usual name, args and kwargs, and return
    another name, or whom the job is for, or None. A second call changes only what it gives.
    """
    if not isinstance(settings, type | dict | Worker):
        kind = type(settings).__name__
        raise TypeError(f"instrument takes arq's WorkerSettings class or a Worker, not {kind}")
    # arq does not look at what a class inherits.
    earlier = (settings if isinstance(settings, dict) else vars(settings)).get("on_startup")
    hook = earlier if isinstance(earlier, _OnStartup) else _OnStartup(earlier)
    hook.attempts.set_options(supervisor, ignore, name, tenant)
    if isinstance(settings, dict):
        settings["on_startup"] = hook
    else:
        settings.on_startup = hook  # type: ignore[union-attr]
    return settings


class _OnStartup:
    def __init__(self, earlier: Any) -> None:
        self.attempts = Attempts()
        self._earlier = earlier

    async def __call__(self, ctx: dict[Any, Any]) -> None:
        if self._earlier is not None:
            await self._earlier(ctx)  # first, since it may call configure()
        self._start()

    @guarded
    @if_supported("arq")
    def _start(self) -> None:
        """arq tells its hooks neither a job's name nor its outcome, nor which worker calls them."""
        from histostore.integrations.arq.worker import follow_worker

        for frame, _ in walk_stack(None):
            if isinstance(worker := frame.f_locals.get("self"), Worker):
                return follow_worker(worker, self.attempts)
