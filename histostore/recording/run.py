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
    check_outcome,
    check_tenant,
)
from histostore.journal.errors import EXPECTED_LOG, describe_logged
from histostore.journal.layout import IGNORED
from histostore.journal.records import pack_head
from histostore.names import check_names
from histostore.process.runtime import PROCESS, Runtime
from histostore.process.runtime import runtime as make_runtime
from histostore.recording.extras import NO_EXTRAS, Extras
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
        *("job_class", "queue", "started", "thread_id", "task"),
        *("_extras", "_key", "_number", "_entry", "_runtime", "_starts"),
    )

    job_class: str
    queue: Any  # None in a block that has yet to start, and takes the queue of the run around it
    started: float  # by the monotonic clock
    thread_id: int
    task: Any  # the asyncio task or the greenlet that it runs in, if any
    _extras: Extras
    _key: int  # among the journal's running
    _number: int  # of its names in its runtime's journal
    _entry: int | None  # in the journal, unless it is a step or all are taken
    _runtime: Runtime | None  # None once the run has ended
    _starts: int  # 0, 1, or 2 for a block that was entered more than once

    @property
    def job_id(self) -> str | None:
        return self._extras.job_id

    @property
    def outcome(self) -> str:
        """``success``, ``failure``, ``retry`` or ``skipped``. Once set, it holds to the end."""
        return self._extras.outcome or "success"

    @outcome.setter
    def outcome(self, outcome: str) -> None:
        outcome = check_outcome(outcome)
        if not self.is_ignored:
            self.extras.outcome = outcome

    @property
    def error(self) -> BaseException | None:
        """The exception behind a failure or a retry. It is let go of when the run ends."""
        return self._extras.error

    @error.setter
    def error(self, error: BaseException | None) -> None:
        self.extras.error = check_error(error)

    @property
    def tenant(self) -> str | None:
        """Whom the work is for. It may be set at any time before the run ends."""
        return self._extras.tenant

    @tenant.setter
    def tenant(self, tenant: object) -> None:
        own = self.extras
        own.tenant = check_tenant(tenant)
        # A block may have yet to start.
        if (runtime := getattr(self, "_runtime", None)) and self._entry is not None:
            runtime.journal.describe_entry(self._entry, own.wait, own.job_id, own.tenant)

    def finish(self, outcome: str | None = None, *, error: BaseException | None = None) -> None:
        """End the run and record it. A second call does nothing.

        The outcome defaults to ``success``, or to ``failure`` if there is an error. An outcome or
        an error that was set on the run earlier wins over these arguments.
        """
        if error is not None:
            check_error(error)
        if outcome is not None:
            outcome, own = check_outcome(outcome), self.extras
            own.outcome = own.outcome or outcome
        self._end(None, error, None)

    def discard(self) -> None:
        """End the run, and record nothing."""
        self.extras.outcome = _DISCARDED
        self._end(None, None, None)

    # The next nine are for integrations and the profiler.

    @property
    def extras(self) -> Extras:
        """The run's own, which may be changed."""
        if self._extras is NO_EXTRAS:
            self._extras = Extras()
        return self._extras

    @property
    def is_timed(self) -> bool:
        return self._extras.seconds is None and not self.is_ignored

    @property
    def is_ignored(self) -> bool:
        return self._extras.outcome == _DISCARDED

    def ignore(self) -> None:
        """Record nothing, even if the process dies. The run still occupies it until it ends."""
        self.extras.outcome = _DISCARDED
        if self._runtime is not None and self._entry is not None:
            self._runtime.journal.entry_numbers[self._entry] |= IGNORED

    def stop_clock(self) -> None:
        """End the timing now, for a framework that learns the outcome later."""
        if (own := self.extras).seconds is None:
            own.seconds = (now := perf_counter()) - self.started
            if own.cost is not None:
                own.cost.stop(now)

    def leave_out_cpu(self) -> None:
        """For a framework that does this run's work on another thread."""
        if self._extras.cost is not None:
            self._extras.cost.leave_out_cpu()

    def leave_out_cost(self) -> None:
        """For a framework that does this run's work in another process."""
        if (cost := self._extras.cost) is not None:
            self._extras.cost = None
            cost.stop(perf_counter())

    def set_cost(self, cpu_seconds: float, peak_bytes: int | None) -> None:
        """End the timing now, with what the run's work took in another process."""
        self.stop_clock()
        self.extras.cost = cost = Measurement()
        cost.cpu_seconds, cost.peak_bytes, cost._outermost = cpu_seconds, peak_bytes, None

    def drive(self, coroutine: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
        """Await the job's coroutine, leaving out the CPU time of the tasks that run in between."""
        cost = self._extras.cost
        return coroutine if cost is None else cost.drive(coroutine)

    def _start(self) -> Run:
        """Its names and extras are set. A block may turn out to be the run around it."""
        if self._starts:
            return self._start_another()
        self._starts = 1
        try:
            runtime = PROCESS["runtime"]
        except KeyError:
            runtime = make_runtime()
        if not runtime.is_awake:
            runtime.wake()
            if runtime.settings.enabled:
                watch_logged_errors()
        journal = runtime.journal
        self._entry = self.task = None
        if journal.running and (outer := current()) and type(outer) is not UnrecordedRun:
            if self._extras.tracked_as is None and outer._is_tracked_as(self.job_class, runtime):
                outer.tenant, self._runtime = self.tenant or outer.tenant, None
                return outer
            self.extras.outer, self.queue = outer, self.queue or outer.queue
        elif self.queue is None:
            self.queue = "default"
        try:
            self._number = journal.numbers[self.queue][self.job_class]
        except KeyError:
            self._number, self._extras = 0, self.extras  # with its own, it is prepared below
        self._key = self.thread_id = get_ident()
        try:
            self._runtime = runtime
            if (
                self._extras is not NO_EXTRAS
                or runtime.prepares_runs
                or _get_running_loop() is not None
                or "greenlet" in modules
            ) and self._prepare(runtime):
                self.started = perf_counter()
                return self
            self.started = started = perf_counter()
            journal.running[self._key] = self
            try:
                self._entry = entry = journal.free_entries.pop()
            except IndexError:
                return self
            journal.entry_numbers[entry] = self._number
            if self._extras is not NO_EXTRAS:
                own = self._extras
                if own.wait is not None or own.job_id or own.tenant:
                    journal.describe_entry(entry, own.wait, own.job_id, own.tenant)
            journal.entry_starts[entry] = started
            return self
        except BaseException:
            # A time limit's signal raises on any line. Left in, the run would never end.
            self.started = 0.0
            Run.discard(self)
            raise

    def _start_another(self) -> Run:
        raise NotImplementedError  # Only a block can be entered again.

    def _end_another(self, error: BaseException | None) -> bool:
        raise NotImplementedError

    def _prepare(self, runtime: Runtime) -> bool:
        """Return whether it is a step of another run, and so no job of its own to list."""
        own = self._extras
        if not self._number or own.schedule is not None:
            self._look_up(runtime)
        if (loop := _get_running_loop()) is not None:
            self.task = current_task(loop)
        elif "greenlet" in modules and hasattr(modules["greenlet"], "getcurrent"):
            self.task = modules["greenlet"].getcurrent()
        # A block that has its thread to itself is found by that, since a context variable is dear.
        if own.tracked_as is not None or own.outer or self.task is not None or "trio" in modules:
            self._key = id(self)
            _current.set(self)
        if runtime.meter is not None:
            if own is NO_EXTRAS:
                self._extras = own = Extras()
            around = None if own.outer is None else own.outer._extras.cost
            own.cost = runtime.meter.start(self.job_class, self.queue, around, loop)
        return own.outer is not None and own.tracked_as is None

    def _look_up(self, runtime: Runtime) -> None:
        """Find the number of names that are new, or of a run that a schedule has sent."""
        own = self._extras
        if not self.job_class and own.tracked_as is None:
            raise TypeError('a with-block needs a name, as in track("reports.Export")')
        self.job_class, self.queue = check_names(self.job_class, self.queue)
        if schedule := runtime.schedule_of(self.job_class, own.schedule):
            facts = time(), own.wait, own.job_id, None, None
            is_listed = runtime.live.is_on and (own.outer is None or own.tracked_as is not None)
            start = ScheduledRun(*facts, is_listed=is_listed, job_class=self.job_class)
            runtime.add_item(start.to_event(schedule))
        self._number = runtime.number_of(self.job_class, self.queue, schedule)

    def _is_tracked_as(self, job_class: str, runtime: Runtime) -> bool:
        # A fork inherits its parent's run, which it will never end.
        return self._runtime is runtime and any(
            job_class in (each, getattr(each, TRACKED_AS, None), getattr(each, "__name__", None))
            for each in self._extras.tracked_as or ()
        )

    def _end(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """It takes the arguments of ``__exit__``, which spares a with-block a second call."""
        if self._starts == 2 and self._end_another(error):
            return
        runtime = self._runtime
        if runtime is None:
            return
        self._runtime = None
        journal = runtime.journal
        try:
            try:  # noqa: SIM105 - suppress() and pop() cost more
                del journal.running[self._key]
            except KeyError:
                pass  # it is a step
            # The job may have forked, or called configure().
            if error is None and self._extras is NO_EXTRAS and runtime.is_current:
                write = journal.write
                started = self.started
                try:
                    write(pack_head(self._number, started, perf_counter() - started, time()))
                    return
                except ValueError:
                    pass  # the ring is full
            self._record(error)
        finally:
            # Last, so that a kill finds the run either running or recorded.
            self.task = None
            if (entry := self._entry) is not None:
                journal.entry_starts[entry] = 0.0
                journal.free_entries.append(entry)

    def _record(self, error: BaseException | None) -> None:
        own = self.extras if self._extras is NO_EXTRAS else self._extras  # spares a call
        seconds, cost = own.seconds, own.cost
        cpu = peak = None
        if seconds is None:
            seconds = (now := perf_counter()) - self.started
            if cost is not None:
                cost.stop(now)
        outer, outcome, is_step = own.outer, own.outcome, False
        if outer is not None:
            own.outer, is_step = None, own.tracked_as is None and not outer.is_ignored
            if _current.get() is self:
                _current.set(outer)
        if own.error is not None:
            error, own.error = own.error, None
        if outcome is None:
            outcome = own.outcome = "success" if error is None else "failure"
        elif outcome == _DISCARDED:
            return
        runtime = PROCESS.get("runtime") or make_runtime()
        if cost is not None:
            cpu, peak = cost.cpu_seconds, cost.peak_bytes
            if cpu is not None and cpu > seconds and cpu < seconds + _CPU_READING_SECONDS:
                cpu = seconds
            runtime.measured.add(self.job_class)
        failure: object = own.logged
        if outcome != "success":
            failure = runtime.describe(self.job_class, outcome, error, own.is_expected)
        details = own.wait, own.job_id, own.tenant, failure, cpu, peak, is_step, None, None
        runtime.add_run(
            self.job_class,
            self.queue,
            outcome,
            self.started,
            seconds,
            time(),
            details,
            own.schedule,
        )


class UnrecordedRun(Run):
    """Is what ``current()`` returns until it ends, and touches no runtime."""

    __slots__ = ()

    def __init__(self, job_class: str, queue: str | None) -> None:
        self.job_class, self.queue, self._extras, self._entry = job_class, queue, Extras(), None
        self.started, self._runtime = perf_counter(), cast(Runtime, self)
        _current.set(self)

    def _end(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._runtime = self.error = None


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
    run = Run()
    run._starts = 0
    run.job_class, run.queue = check_names(job_class, queue)
    run._extras = Extras.checked(wait_seconds, job_id, tenant)
    run._extras.tracked_as = ()
    return run._start()


def watch_logged_errors() -> None:
    watch_logging(_note_logged)


def _note_logged(record: logging.LogRecord, frame: FrameType) -> None:
    """A step's job has logged it too. After the clock has stopped, it is the framework's."""
    run = None if record.name == "histostore" else current()
    while run is not None and isinstance(runtime := run._runtime, Runtime):
        if run.is_timed and run.extras.logged in (None, EXPECTED_LOG):
            settings = runtime.settings
            run.extras.logged = describe_logged(
                record,
                frame,
                run.job_class,
                with_message=settings.error_messages,
                expected_errors=settings.expected_errors,
            )
        run = run._extras.outer


def current() -> Run | None:
    """Return the innermost run of the calling thread, task or greenlet, or None outside any."""
    run, runtime = _current.get(), PROCESS.get("runtime")
    if run is not None and run._runtime is runtime is not None:  # unlike one that a fork inherits
        return run
    block = runtime.journal.running.get(get_ident()) if runtime else None
    return block or (run if run is not None and run._runtime is not None else None)
