"""One run of a job, from ``begin()`` to ``finish()``. ``track`` and all integrations use it."""

from __future__ import annotations

from asyncio import _get_running_loop, current_task
from collections.abc import Coroutine
from contextvars import ContextVar
from sys import modules
from threading import get_ident
from time import perf_counter, time
from typing import Any

from histostore.cost import Measurement
from histostore.journal.checks import check_error, check_job_id, check_outcome, check_wait
from histostore.names import check_name
from histostore.process.runtime import PROCESS, Runtime, open_series
from histostore.process.runtime import runtime as make_runtime

_DISCARDED = "discarded"
# The CPU readings enclose the clock's, so they can exceed the run time by a little. A larger excess
# is the tick of a coarse clock, which makes up for the runs that read as zero.
_CPU_READING_SECONDS = 0.0005

# The innermost run of this task or greenlet, or of a thread that has several. It may have ended.
_current: ContextVar[Run | None] = ContextVar("histostore_run", default=None)


class Run:
    """One run of a job: what ``begin`` returns, and what a ``track`` block yields."""

    __slots__ = (
        *("_cost", "_entry", "_error", "_outcome", "_outer", "_runtime", "_seconds", "_wait"),
        *("_key", "job_class", "job_id", "queue", "started", "task", "thread_id", "tracked_as"),
    )
    _is_block = False

    job_class: str
    queue: str
    job_id: str | None
    started: float  # by the monotonic clock
    thread_id: int
    task: Any  # the asyncio task or the greenlet that it runs in, if any
    tracked_as: tuple[object, ...]  # a block inside it by one of these names is this very run
    _key: object  # among the runtime's running
    _wait: float | None
    _outcome: str | None
    _error: BaseException | None
    _seconds: float | None
    _cost: Measurement | None
    _entry: int | None  # in the status file
    _outer: Run | None
    _runtime: Runtime | None  # None once the run has ended

    @property
    def outcome(self) -> str:
        """``success``, ``failure``, ``retry`` or ``skipped``. Once set, it holds to the end."""
        return self._outcome or "success"

    @outcome.setter
    def outcome(self, outcome: str) -> None:
        check_outcome(outcome)
        if self._outcome != _DISCARDED:
            self._outcome = outcome

    @property
    def error(self) -> BaseException | None:
        """The exception behind a failure or a retry. It is let go of when the run ends."""
        return self._error

    @error.setter
    def error(self, error: BaseException | None) -> None:
        self._error = check_error(error)

    def finish(self, outcome: str | None = None, *, error: BaseException | None = None) -> None:
        """End the run and record it. A second call does nothing.

        The outcome defaults to ``success``, or to ``failure`` if there is an error. An outcome or
        an error that was set on the run earlier wins over these arguments.
        """
        check_error(error)
        if outcome is not None:
            check_outcome(outcome)
            self._outcome = self._outcome or outcome
        self._end(None, error, None)

    def discard(self) -> None:
        """End the run, and record nothing."""
        self._outcome = _DISCARDED
        self._end(None, None, None)

    # The next six are for integrations.

    @property
    def is_ignored(self) -> bool:
        return self._outcome == _DISCARDED

    def ignore(self) -> None:
        """Record nothing, even if the process dies. The run still occupies it until it ends."""
        self._outcome = _DISCARDED
        status_file = self._runtime and self._runtime.status_file
        if status_file and self._entry is not None:
            status_file.ignore(self._entry)

    def stop_clock(self) -> None:
        """End the timing now, for a framework that learns the outcome later."""
        if self._seconds is None:
            self._seconds = perf_counter() - self.started
            if self._cost is not None:
                self._cost.stop()

    def leave_out_cpu(self) -> None:
        """For a framework that does this run's work on another thread."""
        if self._cost is not None:
            self._cost.leave_out_cpu()

    def leave_out_cost(self) -> None:
        """For a framework that does this run's work in another process."""
        cost, self._cost = self._cost, None
        if cost is not None:
            cost.stop()

    async def drive(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Await the job's coroutine, leaving out the CPU time of the tasks that run in between."""
        return await (coroutine if self._cost is None else self._cost.drive(coroutine))

    def _start(self) -> Run:
        if not self.job_class:
            raise TypeError('a with-block needs a name, as in track("reports.Export")')
        self._runtime = runtime = PROCESS.get("runtime") or make_runtime()
        if not runtime.is_prepared:
            runtime.prepare_for_runs()
        self._outcome = self._error = self._seconds = self._cost = self._entry = None
        self._outer = outer = current() if runtime.running else None
        if outer is not None and self._is_block and outer._is_tracked_as(self.job_class, runtime):
            self._runtime = self._outer = None
            return outer
        self.tracked_as = ()
        self.thread_id = get_ident()
        self.task = None
        if (loop := _get_running_loop()) is not None:
            self.task = current_task(loop)
        elif "greenlet" in modules and hasattr(modules["greenlet"], "getcurrent"):
            self.task = modules["greenlet"].getcurrent()
        if self._is_block and outer is None and self.task is None:
            # It has its thread to itself, and a context variable would add a tenth to its cost.
            self._key = self.thread_id
        else:
            self._key = self
            _current.set(self)
        self.started = perf_counter()
        try:
            # A block inside another run is a step of it, and no job of its own to list.
            if outer is None or not self._is_block:
                runtime.running[self._key] = self
                if runtime.status_file is not None:
                    self._entry = runtime.status_file.begin(self.job_class, self.queue, self.job_id)
            if runtime.meter is not None:
                self._cost = runtime.meter.start(self.job_class, self.queue)
                self.started = perf_counter()
        except BaseException:
            # A time limit's signal raises on any line. Left in, the run would never end.
            Run.discard(self)
            raise
        return self

    def _is_tracked_as(self, job_class: str, runtime: Runtime) -> bool:
        # A fork inherits its parent's run, which it will never end.
        return job_class in self.tracked_as and self._runtime is runtime

    def _end(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """It takes the arguments of ``__exit__``, which spares a with-block a second call."""
        runtime = self._runtime
        if runtime is None:
            return
        self._runtime = None
        runtime.running.pop(self._key, None)
        self._key = self.task = None
        if self._entry is not None and runtime.status_file is not None:
            runtime.status_file.end(self._entry)
        seconds = self._seconds
        cost = self._cost
        if seconds is None:
            seconds = perf_counter() - self.started
            if cost is not None:
                cost.stop()
        if self._outer is not None:
            if _current.get() is self:
                _current.set(self._outer)
            self._outer = None
        if self._error is not None:
            error, self._error = self._error, None
        outcome = self._outcome
        if outcome is None:
            outcome = self._outcome = "success" if error is None else "failure"
        elif outcome == _DISCARDED:
            return
        try:
            # Looked up again, since the job may have forked or called configure().
            series = PROCESS["runtime"].series[self.queue][self.job_class]
        except KeyError:
            opened = open_series(self.job_class, self.queue)
            if opened is None:
                return
            series = opened
        cpu_seconds = peak_bytes = None
        if cost is not None:
            cpu_seconds, peak_bytes = cost.cpu_seconds, cost.peak_bytes
            if cpu_seconds is not None and 0.0 < cpu_seconds - seconds < _CPU_READING_SECONDS:
                cpu_seconds = seconds
        series.add(
            time(), seconds, outcome, self._wait, cpu_seconds, peak_bytes, self.job_id, error
        )


def begin(
    job_class: str,
    *,
    queue: str = "default",
    wait_seconds: float | None = None,
    job_id: object = None,
) -> Run:
    """Start timing a job; with insights on, measure its cost too. End it with ``finish()``.

    ``wait_seconds`` is how long the job stood in its queue.
    """
    try:
        PROCESS["runtime"].series[queue][job_class]  # names that have a series have been checked
    except (KeyError, TypeError):
        job_class, queue = check_name(job_class, "job_class"), check_name(queue, "queue")
    run = Run()
    run.job_class = job_class
    run.queue = queue
    run.job_id = None if job_id is None else check_job_id(job_id)
    run._wait = None if wait_seconds is None else check_wait(wait_seconds)
    return run._start()


def current() -> Run | None:
    """Return the innermost run of the calling thread, task or greenlet, or None outside any."""
    run = _current.get()
    if run is not None and run._runtime is not None:
        return run
    runtime = PROCESS.get("runtime")
    return runtime.running.get(get_ident()) if runtime else None
