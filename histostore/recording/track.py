"""`track`: time a job and record it, as a with-block or as a decorator."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Coroutine, Generator
from time import perf_counter, thread_time, time
from typing import Any, TypeVar, cast, overload

from histostore.names import check_name
from histostore.recording import cost, lifecycle
from histostore.recording.api import OUTCOMES, check_wait
from histostore.recording.buffer import FOLD_LENGTH, SERIES

Job = TypeVar("Job", bound=Callable[..., Any])

# In a loop, `as run` lets go of the previous handle inside the next job. Held here, it is freed
# between two jobs instead, and lowers no job's heap growth.
_last_measured: list[Run | None] = [None]


class Run:
    """One run of a job: what `track` returns and its with-block yields."""

    __slots__ = ("_cost", "_job_class", "_outcome", "_queue", "_seconds", "_started", "_wait")
    _job_class: str
    _queue: str
    _wait: float | None
    _outcome: str | None
    _started: float
    _seconds: float | None
    _cost: cost.Measurement | None

    @property
    def outcome(self) -> str:
        """`success`, `failure` or `retry`. Once set, it holds even if an exception follows."""
        return self._outcome or "success"

    @outcome.setter
    def outcome(self, outcome: str) -> None:
        if outcome not in OUTCOMES:
            raise ValueError(f"outcome must be one of {', '.join(OUTCOMES)}, not {outcome!r}")
        if self._outcome != "discarded":
            self._outcome = outcome

    def discard(self) -> None:
        """Record nothing for this run, however it ends."""
        self._outcome = "discarded"

    def __enter__(self) -> Run:
        job_class = self._job_class
        if not job_class:
            raise TypeError('a with-block needs a name, as in track("reports.Export")')
        self._outcome = self._seconds = None
        meter = cost.meter
        self._cost = None if meter is None else meter.start(job_class, self._queue)
        self._started = perf_counter()
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        seconds = self._seconds
        measured = self._cost
        if seconds is None:
            seconds = perf_counter() - self._started
        if measured is not None:
            if self._seconds is None:
                measured.stop()
            self._cost, _last_measured[0] = None, self
        outcome = self._outcome
        if outcome is None:
            if error_type is not None:
                outcome = self._outcome = "failure"
        elif outcome == "discarded":
            return
        # Looked up now, since the job may have forked or called configure().
        try:
            series = SERIES[self._queue][self._job_class]
        except KeyError:
            opened = lifecycle.open_series(self._job_class, self._queue)
            if opened is None:
                return
            series = opened
        at = time()
        if self._wait is not None:
            series.waits.extend((at, self._wait))
        if outcome is None or outcome == "success":
            runs = series.times
            runs.extend((at, seconds))
            if measured is not None:
                measured.book(series, at, seconds)
        else:
            runs = series.failures if outcome == "failure" else series.retries
            runs.extend((at, 0))
        if len(runs) > FOLD_LENGTH:
            series.fold()

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        self.__exit__(error_type, error, traceback)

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
        job_class = self._job_class or f"{named.__module__}.{named.__qualname__}"
        check_name(job_class, "job_class")
        queue, wait_seconds = self._queue, self._wait

        def call(*args: Any, **kwargs: Any) -> Any:
            with track(job_class, queue=queue, wait_seconds=wait_seconds) as run:
                result = function(*args, **kwargs)
                run._returned(result)
                return result

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            stopwatch = _StepTimer()  # made first, so that it is not the job's heap growth
            with track(job_class, queue=queue, wait_seconds=wait_seconds) as run:
                if run._cost is None:
                    return await function(*args, **kwargs)
                result = await stopwatch.drive(function(*args, **kwargs))
                run._stop()
                run._returned(result)
                if run._cost.cpu_started is not None:
                    run._cost.cpu_seconds = stopwatch.cpu_seconds
                return result

        is_async = any(map(inspect.iscoroutinefunction, bodies))
        return cast(Job, functools.wraps(function)(call_async if is_async else call))

    def _stop(self) -> None:
        """Stop the clock and the meter now; leaving the block then only records the run.

        For a framework that learns the outcome some time after the job has ended.
        """
        if self._seconds is None:
            self._seconds = perf_counter() - self._started
            if self._cost is not None:
                self._cost.stop()

    def _returned(self, result: object) -> None:
        """Say that nothing of the job is still in hand but `result`, which is no heap growth."""
        if self._cost is not None and self._cost.sample is not None:
            self._cost.sample.note_result(result)

    def _leave_out_cpu(self) -> None:
        """For a framework that does this run's work on another thread."""
        if self._cost is not None:
            self._cost.cpu_started = self._cost.cpu_seconds = None


class _StepTimer:
    """Adds up a coroutine's CPU time step by step, leaving out the tasks that run in between."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0

    @types.coroutine
    def drive(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        resume: Callable[[Any], Any] = coroutine.send
        message: Any = None
        while True:
            started = thread_time()
            try:
                awaited = resume(message)
            except StopIteration as finished:
                return finished.value
            finally:
                self.cpu_seconds += thread_time() - started
                message = None  # an exception would keep this frame alive in a cycle
            try:
                resume, message = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, message = coroutine.throw, error


@overload
def track(
    job_class: str | None = None, *, queue: str = "default", wait_seconds: float | None = None
) -> Run: ...
@overload
def track(job_class: Job, *, queue: str = "default", wait_seconds: float | None = None) -> Job: ...
def track(job_class: Any = None, *, queue: str = "default", wait_seconds: Any = None) -> Any:
    """Time a job and record it; with insights on, measure its cost too.

    As a with-block it needs a name, and yields a handle with `outcome` and `discard()`. As a
    decorator of a plain or async function, bare or called, the name defaults to
    `module.qualname`. An exception counts as a failure and passes through unchanged.
    `wait_seconds` is how long the job stood in its queue.
    """
    try:
        SERIES[queue][job_class]  # names that have a series have been checked
    except (KeyError, TypeError):
        if callable(job_class) or isinstance(job_class, classmethod):
            return track(queue=queue, wait_seconds=wait_seconds)(job_class)
        queue = check_name(queue, "queue")
        job_class = "" if job_class is None else check_name(job_class, "job_class")
    run = Run()
    run._job_class = job_class
    run._queue = queue
    run._wait = None if wait_seconds is None else check_wait(wait_seconds)
    return run
