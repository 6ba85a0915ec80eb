"""What integrations share: a reporter with a default name, and a guard against their own faults."""

from __future__ import annotations

import functools
import logging
import re
import socket
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from histostore.names import MAX_NAME_LENGTH
from histostore.process.runtime import runtime
from histostore.recording.attempts import Attempts

if TYPE_CHECKING:
    from histostore.fleet import Reporter

logger = logging.getLogger("histostore")

BROKER_TIMEOUT_SECONDS = 5
# How many messages at the head of a queue are read, for their age and their classes.
HEAD_LENGTH = 20

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_already_logged: set[str] = set()


def make_reporter(
    framework: str, attempts: Attempts, queues: Iterable[str], **options: Any
) -> Reporter | None:
    """Return a worker's reporter, not yet started, or None with insights off.

    By default it is named after what it serves, as in ``celery:default,mail``.
    """
    if not has_insights():
        return None
    # Imported here to keep psutil out of producers and work horses.
    from histostore.fleet import Reporter

    shared = _shared_queues(queues)
    default_name = f"{framework}:{','.join(shared)}"[:MAX_NAME_LENGTH] if shared else framework
    return Reporter(attempts.supervisor or default_name, queues=shared, **options)


def has_insights() -> bool:
    settings = runtime().settings
    return settings.enabled and settings.insights


def _shared_queues(queues: Iterable[str]) -> list[str]:
    """Sort the queues, without those named after this host: they change with every machine."""
    host = socket.gethostname().partition(".")[0]
    # One of many hosts has a number or an id. A plain word, such as "mail", names queues too.
    if not re.search(r"\d", host):
        return sorted(set(queues))
    names_this_host = re.compile(rf"(?<![a-z0-9]){re.escape(host)}(?![a-z0-9])", re.IGNORECASE)
    return sorted({queue for queue in queues if not names_this_host.search(queue)})


def warn_once(message: str, *, exc_info: bool = False) -> None:
    """Log a warning, unless this process has logged the same one before."""
    if message not in _already_logged:
        _already_logged.add(message)
        logger.warning(message, exc_info=exc_info)


def guarded(
    hook: Callable[Arguments, Result], *, passing: tuple[type[BaseException], ...] = ()
) -> Callable[Arguments, Result | None]:
    """Make a hook return None on a fault, and log the first one.

    ``passing`` lists what a framework raises at any line to interrupt a job, such as a time
    limit. That belongs to the job, and goes through.
    """
    message = f"histostore's {hook.__qualname__} failed; jobs go on, but figures may be missing"

    @functools.wraps(hook)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        try:
            return hook(*args, **kwargs)
        except passing:
            raise
        except Exception:
            warn_once(message, exc_info=True)
            return None

    return call
