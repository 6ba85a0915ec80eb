"""`track`: a run as a with-block or as a decorator."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast, overload

from histostore.journal.errors import note_function
from histostore.names import CHECKED, check_name, check_names
from histostore.recording.extras import NO_EXTRAS, Extras
from histostore.recording.run import TRACKED_AS, Run

Job = TypeVar("Job", bound=Callable[..., Any])

# The blocks that this thread or task has entered again and not left, each with that entry's run.
_others: ContextVar[tuple[tuple[Run, Run], ...]] = ContextVar("histostore_others", default=())


class TrackedRun(Run):
    """A run that starts when its with-block does, and ends with it.

    It is the run of its first entry. Each later entry, in any thread or task, gets another.
    """

    # As they were passed to `track`, since the first run may change its own.
    __slots__ = ("_given_queue", "_given_tenant")

    _given_queue: str | None
    _given_tenant: object

    __enter__ = Run._start
    __exit__ = Run._end

    async def __aenter__(self) -> Run:
        return self._start()

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        self._end(error_type, error, traceback)

    def _start_another(self) -> Run:
        self._starts = 2
        another = track(
            self.job_class or None,
            queue=self._given_queue,
            wait_seconds=self._extras.wait,
            job_id=self.job_id,
            tenant=getattr(self, "_given_tenant", None),
        )
        run = another._start()
        _others.set((*_others.get(), (self, another)))
        return run

    def _end_another(self, error: BaseException | None) -> bool:
        others = _others.get()
        for place in reversed(range(len(others))):
            if others[place][0] is self:
                _others.set(others[:place] + others[place + 1 :])
                others[place][1]._end(None, error, None)
                return True
        return False

    def discard(self) -> None:
        """Record nothing for this run, however its block ends."""
        self.ignore()

    def __call__(self, function: Job) -> Job:
        """Track each call of a plain or async function."""
        if isinstance(function, staticmethod | classmethod):
            return cast(Job, type(function)(self(function.__func__)))
        if not callable(function):
            raise TypeError(f"track decorates a function, not {type(function).__name__}")
        target: Any = function
        while isinstance(target, functools.partial):
            target = target.func
        bodies = (target, type(target).__call__)
        if any(inspect.isgeneratorfunction(b) or inspect.isasyncgenfunction(b) for b in bodies):
            raise TypeError(
                "track cannot time a generator, whose work is done after the call returns; "
                "put a with-block around the code that consumes it"
            )
        named = target if hasattr(target, "__qualname__") else type(target)
        job_class = self.job_class or f"{named.__module__}.{named.__qualname__}"
        note_function(check_name(job_class, "job_class"), target)
        queue, wait, job_id, tenant = self.queue, self._extras.wait, self.job_id, self.tenant

        def call(*args: Any, **kwargs: Any) -> Any:
            with track(job_class, queue=queue, wait_seconds=wait, job_id=job_id, tenant=tenant):
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            block = track(job_class, queue=queue, wait_seconds=wait, job_id=job_id, tenant=tenant)
            with block:
                return await block.drive(function(*args, **kwargs))

        is_async = any(map(inspect.iscoroutinefunction, bodies))
        tracked = functools.wraps(function)(call_async if is_async else call)
        setattr(tracked, TRACKED_AS, job_class)
        return cast(Job, tracked)


@overload
def track(
    job_class: str | None = None,
    *,
    queue: str | None = None,
    wait_seconds: float | None = None,
    job_id: object = None,
    tenant: object = None,
) -> TrackedRun: ...
@overload
def track(
    job_class: Job,
    *,
    queue: str | None = None,
    wait_seconds: float | None = None,
    job_id: object = None,
    tenant: object = None,
) -> Job: ...
def track(
    job_class: Any = None,
    queue: Any = None,
    wait_seconds: Any = None,
    job_id: Any = None,
    tenant: Any = None,
) -> Any:
    """Time a job and record it; with insights on, measure its cost too.

    As a with-block it needs a name, and yields the run. As a decorator of a plain or async
    function, bare or called, the name defaults to `module.qualname`. An exception counts as a
    failure and passes through unchanged. `wait_seconds` is how long the job stood in its queue.
    `queue` defaults to that of the run around it, or else to `default`. `tenant` is whom the
    work is for.
    """
    run = TrackedRun()
    run._starts, run._given_queue = 0, queue
    try:
        run.job_class = CHECKED[job_class]
        run.queue = None if queue is None else CHECKED[queue]
    except (KeyError, TypeError):
        if callable(job_class) or isinstance(job_class, classmethod):
            return track(None, queue, wait_seconds, job_id, tenant)(job_class)  # type: ignore[call-overload]
        names = check_names(*("default" if each is None else each for each in (job_class, queue)))
        run.job_class = "" if job_class is None else names[0]
        run.queue = None if queue is None else names[1]
    if wait_seconds is None and job_id is None and tenant is None:
        run._extras = NO_EXTRAS
    else:
        run._extras, run._given_tenant = Extras.checked(wait_seconds, job_id, tenant), tenant
    return run
