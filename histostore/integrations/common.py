"""What integrations share: guards against their own faults, and hooks of their own."""

import functools
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib import metadata
from typing import Any, ParamSpec, TypeVar

from histostore.process.runtime import runtime

logger = logging.getLogger("histostore")

BROKER_TIMEOUT_SECONDS = 5
# How many messages at the head of a queue are read, for their age and their classes.
HEAD_LENGTH = 20
# What Celery's headers and taskiq's labels call the time of sending, and the schedule that sent.
SENT_AT, SCHEDULE = "histostore_sent_at", "histostore_schedule"

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OLDEST_VERSIONS = {
    "arq": "0.26",
    "celery": "5.5",
    "django-tasks-db": "0.13",
    "dramatiq": "1.18",
    "huey": "2.5",
    "rq": "2.3.3",
    "taskiq": "0.12",
}

_already_logged: set[str] = set()
# The name of the schedule whose job a scheduler is sending.
sending_schedule: ContextVar[str | None] = ContextVar("histostore_schedule", default=None)


def if_supported(
    package: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result | None]]:
    """Make a function that sets up an integration warn and return None, where it cannot.

    That is a version that is too old, or one that lacks an internal name. The application starts.
    """

    def decorate(set_up: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
        @functools.wraps(set_up)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
            version, oldest = _version_of(package), _OLDEST_VERSIONS[package]
            try:
                if version and _numbers_in(version) < _numbers_in(oldest):
                    raise ImportError(f"it needs {oldest} or later")
                return set_up(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                warn_once(
                    f"histostore does not support {package} {version} ({error}); jobs go on, "
                    "but figures are missing"
                )
                return None

        return call

    return decorate


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # as in a frozen application
        return ""


def _numbers_in(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def has_insights() -> bool:
    settings = runtime().settings
    return settings.enabled and settings.insights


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


@guarded
def between_jobs() -> None:
    runtime().between_jobs()


def call_around(
    owner: Any, name: str, hook: Callable[..., Any], undo: ExitStack | None = None
) -> None:
    """Call the hook in place of a method, with that method as its first argument."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(method, *args, **kwargs)

    setattr(owner, name, call)
    if undo is not None:
        undo.callback(setattr, owner, name, method)


def call_before(
    owner: Any, name: str, hook: Callable[..., None], undo: ExitStack | None = None
) -> None:
    """Give the hook the arguments of each call of a method, until `undo` is closed."""
    hook = guarded(hook)

    def call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return method(*args, **kwargs)

    call_around(owner, name, call, undo)


@contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
