"""What integrations share: name patterns, a default name and a guard against their own faults."""

from __future__ import annotations

import fnmatch
import functools
import logging
import re
import socket
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

from histostore.names import MAX_NAME_LENGTH

logger = logging.getLogger("histostore")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_already_logged: set[str] = set()


def ignore_matcher(patterns: str | Iterable[str] | None) -> Callable[[str], bool]:
    """Return a test of job names against shell-style patterns. A lone string is one pattern."""
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"ignore takes name patterns such as 'reports.*', not {pattern!r}")

    @functools.lru_cache(maxsize=4096)
    def is_ignored(job_class: str) -> bool:
        return any(job_class == each or fnmatch.fnmatchcase(job_class, each) for each in listed)

    return is_ignored


def shared_queues(queues: Iterable[str]) -> list[str]:
    """Sort the queues, without those named after this host: they change with every machine."""
    host = re.escape(socket.gethostname().partition(".")[0])
    names_this_host = re.compile(rf"(?<![a-z0-9]){host}(?![a-z0-9])", re.IGNORECASE)
    return sorted({queue for queue in queues if not names_this_host.search(queue)})


def default_supervisor(framework: str, queues: Iterable[str]) -> str:
    """Name a supervisor after what it serves, as in ``celery:default,mail``."""
    served = ",".join(shared_queues(queues))
    return f"{framework}:{served}"[:MAX_NAME_LENGTH] if served else framework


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
