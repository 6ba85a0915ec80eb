"""One run of a job, from ``begin()`` to ``finish()``. ``track`` and all integrations use it."""

from __future__ import annotations

import logging
from asyncio import _get_running_loop, current_task
from collections.abc import Awaitable, Coroutine
from contextvars import ContextVar
from sys import modules
from threading import get_ident
from time import perf_counter, time
from types import FrameType
from typing import Any, cast

from histostore.cost import Measurement
from histostore.journal.checks import (
    check_error,
    check_job_id,
    check_outcome,
    check_tenant,
    check_wait,
)
from histostore.journal.errors import Failure, describe_logged
from histostore.journal.layout import IGNORED, SPARE_ENTRY
from histostore.journal.records import pack_head
from histostore.names import check_names
from histostore.process.runtime import PROCESS, Runtime
from histostore.process.runtime import runtime as make_runtime
from histostore.recording.logged import watch_logging
from histostore.storage.schema.schedules import ScheduledRun

# The attribute in which a decorated function has its name. functools.wraps passes it on.
TRACKED_AS = "_histostore_job_class"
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
        *("_logged", "_number", "_tenant", "is_expected", "_schedule"),
    )

    job_class: str
    queue: Any  # None in a block that has yet to start, and takes the queue of the run around it
    job_id: str | None
    started: float  # by the monotonic clock
    thread_id: int
    task: Any  # the asyncio task or the greenlet that it runs in, if any
    tracked_as: tuple[object, ...]  # a block inside it with such a name or function is this run
    is_expected: bool  # its framework says that the error is no fault
    _schedule: str | None  # the name of the schedule that sent it
    _key: object  # among the journal's running
    _wait: float | None
    _tenant: str | None
    _outcome: str | None
    _error: BaseException | None
    _logged: Failure | None  # the first error that was logged during it
    _seconds: float | None
    _cost: Measurement | None
    _number: int  # of its names in its runtime's journal, or 0 if it needs details to be recorded
    _entry: int | None  # in the journal; a step has none
    _outer: Run | None
    _runtime: Runtime | None  # None once the run has ended

    @property
    def outcome(self) -> str:
        """``success``, ``failure``, ``retry`` or ``skipped``. Once set, it holds to the end."""
        return self._outcome or "success"

    @outcome.setter
    def outcome(self, outcome: str) -> None:
        outcome = check_outcome(outcome)
        if self._outcome != _DISCARDED:
            self._outcome, self._number = outcome, 0

    @property
    def error(self) -> BaseException | None:
        """The exception behind a failure or a retry. It is let go of when the run ends."""
        return self._error

    @error.setter
    def error(self, error: BaseException | None) -> None:
        self._error, self._number = check_error(error), 0

    @property
    def tenant(self) -> str | None:
        """Whom the work is for. It may be set at any time before the run ends."""
        return self._tenant

    @tenant.setter
    def tenant(self, tenant: object) -> None:
        self._tenant, self._number = check_tenant(tenant), 0
        # A block may have yet to start.
        if (runtime := getattr(self, "_runtime", None)) and self._entry is not None:
            journal = runtime.journal
            flag = journal.describe_entry(self._entry, self._wait, self.job_id, self._tenant)
            journal.file.numbers[self._entry] |= flag

    def finish(self, outcome: str | None = None, *, error: BaseException | None = None) -> None:
        """End the run and record it. A second call does nothing.

        The outcome defaults to ``success``, or to ``failure`` if there is an error. An outcome or
        an error that was set on the run earlier wins over these arguments.
        """
        if error is not None:
            check_error(error)
        if outcome is not None:
            outcome = check_outcome(outcome)
            self._outcome, self._number = self._outcome or outcome, 0
        self._end(None, error, None)

    def discard(self) -> None:
        """End the run, and record nothing."""
        self._outcome, self._number = _DISCARDED, 0
        self._end(None, None, None)

    # The next eight are for integrations and the profiler.

    @property
    def is_timed(self) -> bool:
        return self._seconds is None and self._outcome != _DISCARDED

    @property
    def is_ignored(self) -> bool:
        return self._outcome == _DISCARDED

    def ignore(self) -> None:
        """Record nothing, even if the process dies. The run still occupies it until it ends."""
        self._outcome, self._number = _DISCARDED, 0
        if self._runtime is not None and self._entry is not None:
            self._runtime.journal.file.numbers[self._entry] |= IGNORED

    def stop_clock(self) -> None:
        """End the timing now, for a framework that learns the outcome later."""
        if self._seconds is None:
            self._seconds, self._number = (now := perf_counter()) - self.started, 0
            if self._cost is not None:
                self._cost.stop(now)

    def leave_out_cpu(self) -> None:
        """For a framework that does this run's work on another thread."""
        if self._cost is not None:
            self._cost.leave_out_cpu()

    def leave_out_cost(self) -> None:
        """For a framework that does this run's work in another process."""
        cost, self._cost = self._cost, None
        if cost is not None:
            cost.stop(perf_counter())

    def set_cost(self, cpu_seconds: float, peak_bytes: int | None) -> None:
        """End the timing now, with what the run's work took in another process."""
        self.stop_clock()
        self._cost = cost = Measurement()
        cost.cpu_seconds, cost.peak_bytes, cost._outermost = cpu_seconds, peak_bytes, None

    def drive(self, coroutine: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
        """Await the job's coroutine, leaving out the CPU time of the tasks that run in between."""
        return coroutine if self._cost is None else self._cost.drive(coroutine)

    def _start(self, is_block: bool = True, schedule: str | None = None) -> Run:
        try:
            runtime = PROCESS["runtime"]
        except KeyError:
            runtime = make_runtime()
        if not runtime.is_awake:
            runtime.wake()
            if runtime.settings.enabled:
                watch_logged_errors()
        self._outcome = self._error = self._seconds = self._cost = self._entry = self._logged = None
        self.tracked_as = ()
        self.is_expected = False
        self._schedule = schedule
        journal, queue, outer = runtime.journal, self.queue, None
        if journal.running and (outer := current()) is not None:
            if is_block and outer._is_tracked_as(self.job_class, runtime):
                outer.tenant, self._runtime = self._tenant or outer._tenant, None
                return outer
            outer = None if type(outer) is UnrecordedRun else outer
        self._outer = outer
        if queue is None:
            self.queue = queue = "default" if outer is None else outer.queue
        try:
            self._number = number = journal.numbers[queue][self.job_class]
            if schedule is not None:
                number = self._look_up(runtime)
        except KeyError:
            number = self._look_up(runtime)
        self._key = self.thread_id = get_ident()
        task, loop = None, _get_running_loop()
        if loop is not None:
            task = current_task(loop)
        elif "greenlet" in modules and hasattr(modules["greenlet"], "getcurrent"):
            task = modules["greenlet"].getcurrent()
        self.task = task
        try:
            self._runtime = runtime
            # A block that has its thread to itself needs no context variable, which is dear.
            if task is not None or outer is not None or not is_block:
                self._key = self
                _current.set(self)
                if outer is not None:
                    self._number = 0
            if runtime.meter is not None:
                around, self._number = outer._cost if outer else None, 0
                self._cost = runtime.meter.start(self.job_class, queue, around, loop)
            self.started = started = perf_counter()
            # A block inside another run is a step of it, and no job of its own to list.
            if outer is None or not is_block:
                journal.running[self._key] = self
                try:
                    self._entry = entry = journal.free_entries.pop()
                except IndexError:
                    self._entry = entry = next(journal.new_entries, SPARE_ENTRY)
                if self.job_id is not None or self._wait is not None or self._tenant is not None:
                    number += journal.describe_entry(entry, self._wait, self.job_id, self._tenant)
                    self._number = 0
                file = journal.file
                file.numbers[entry] = number
                file.starts[entry] = started
        except BaseException:
            # A time limit's signal raises on any line. Left in, the run would never end.
            self.started = 0.0
            Run.discard(self)
            raise
        return self

    def _look_up(self, runtime: Runtime) -> int:
        """Return the number of names that are new, or of a run that a schedule has sent."""
        if not self.job_class:
            raise TypeError('a with-block needs a name, as in track("reports.Export")') from None
        self._number = 0
        if schedule := runtime.schedule_of(self.job_class, self._schedule):
            facts = time(), self._wait, self.job_id, None, None
            start = ScheduledRun(*facts, is_listed=runtime.live.is_on, job_class=self.job_class)
            runtime.add_item(start.to_event(schedule))
        return runtime.number_of(self.job_class, self.queue, schedule)

    def _is_tracked_as(self, job_class: str, runtime: Runtime) -> bool:
        # A fork inherits its parent's run, which it will never end.
        return self._runtime is runtime and any(
            job_class in (each, getattr(each, TRACKED_AS, None), getattr(each, "__name__", None))
            for each in self.tracked_as
        )

    def _end(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """It takes the arguments of ``__exit__``, which spares a with-block a second call."""
        runtime = self._runtime
        if runtime is None:
            return
        self._runtime = None
        journal, number = runtime.journal, self._number
        try:
            journal.running.pop(self._key, None)
            # The job may have forked, or called configure().
            if error is None and number and runtime.is_current:
                started = self.started
                record = pack_head(number, started, perf_counter() - started, time())
                try:
                    write = journal.write
                    write(record)
                except ValueError:
                    journal.add_to_full_ring(record)
            else:
                self._record(error)
        finally:
            # Last, so that a kill finds the run either running or recorded.
            self._key = self.task = None
            entry = self._entry
            if entry is not None:
                journal.file.starts[entry] = 0.0
                if entry != SPARE_ENTRY:
                    journal.free_entries.append(entry)

    def _record(self, error: BaseException | None) -> None:
        seconds, cost = self._seconds, self._cost
        cpu = peak = failure = None
        if seconds is None:
            seconds = (now := perf_counter()) - self.started
            if cost is not None:
                cost.stop(now)
        outer, outcome, is_step = self._outer, self._outcome, False
        if outer is not None:
            self._outer, is_step = None, self._entry is None and not outer.is_ignored
            if _current.get() is self:
                _current.set(outer)
        if self._error is not None:
            error, self._error = self._error, None
        if outcome is None:
            outcome = self._outcome = "success" if error is None else "failure"
        elif outcome == _DISCARDED:
            return
        runtime = PROCESS.get("runtime") or make_runtime()
        if cost is not None:
            cpu, peak = cost.cpu_seconds, cost.peak_bytes
            if cpu is not None and cpu > seconds and cpu < seconds + _CPU_READING_SECONDS:
                cpu = seconds
            runtime.measured.add(self.job_class)
        if outcome != "success":
            failure = runtime.describe(self.job_class, outcome, error, self.is_expected)
        wait, job_id, tenant = self._wait, self.job_id, self._tenant
        details = outcome, wait, cpu, peak, None, job_id, failure, is_step, tenant, self._logged
        times = self.started, seconds, time()
        runtime.add_run(self.job_class, self.queue, times, details, self._schedule)


class UnrecordedRun(Run):
    """Is what ``current()`` returns until it ends, and touches no runtime."""

    __slots__ = ()

    def __init__(self, job_class: str, queue: str | None) -> None:
        self.job_class, self.queue, self.tracked_as = job_class, queue, ()
        self.job_id = self._outcome = self._error = self._cost = self._entry = self._seconds = None
        self._tenant = None
        self.started, self._runtime = perf_counter(), cast(Runtime, self)
        _current.set(self)

    def _end(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._runtime = self._error = None


def begin(
    job_class: str,
    *,
    queue: str = "default",
    wait_seconds: float | None = None,
    job_id: object = None,
    tenant: object = None,
) -> Run:
    """Start timing a job; with insights on, measure its cost too. End it with ``finish()``.

    ``wait_seconds`` is how long the job stood in its queue, and ``tenant`` whom it is for.
    """
    wait = None if wait_seconds is None else check_wait(wait_seconds)
    tenant = None if tenant is None else check_tenant(tenant)
    return begin_scheduled(job_class, queue, wait, job_id, tenant, None)


def begin_scheduled(
    job_class: str,
    queue: str,
    wait_seconds: float | None,
    job_id: object,
    tenant: str | None,
    schedule: str | None,
) -> Run:
    """The wait and the tenant have been checked."""
    run = Run()
    run.job_class, run.queue = check_names(job_class, queue)
    run.job_id = None if job_id is None else check_job_id(job_id)
    run._wait, run._tenant = wait_seconds, tenant
    return run._start(False, schedule)


def watch_logged_errors() -> None:
    watch_logging(_note_logged)


def _note_logged(record: logging.LogRecord, frame: FrameType) -> None:
    """A step's job has logged it too. After the clock has stopped, it is the framework's."""
    run = None if record.name == "histostore" else current()
    while run is not None and isinstance(runtime := run._runtime, Runtime):
        if run.is_timed and run._logged is None:
            run._number, settings = 0, runtime.settings
            run._logged = describe_logged(
                record,
                frame,
                run.job_class,
                with_message=settings.error_messages,
                expected_errors=settings.expected_errors,
            )
        run = run._outer


def current() -> Run | None:
    """Return the innermost run of the calling thread, task or greenlet, or None outside any."""
    run = _current.get()
    if run is not None and run._runtime is not None and type(run) is not UnrecordedRun:
        return run
    runtime = PROCESS.get("runtime")
    block = runtime.journal.running.get(get_ident()) if runtime else None
    return block or (run if run is not None and run._runtime is not None else None)
