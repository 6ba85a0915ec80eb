"""Starts and stops the readings around each job of one process."""

from __future__ import annotations

import logging
import resource
import types
from asyncio import AbstractEventLoop
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from sys import modules
from time import perf_counter, thread_time
from typing import Any

from histostore.cost.heap import Heap
from histostore.cost.peak import PeakMemory
from histostore.cost.sampler import HeapSampler

logger = logging.getLogger("histostore")


class Measurement:
    """One job's readings. After `stop`, a figure that could not be measured is None."""

    __slots__ = (
        *("_children", "_cpu_started", "_idle_loop", "_meter", "_peak", "_step_seconds"),
        *("_outermost", "cpu_seconds", "peak_bytes"),
    )
    cpu_seconds: float | None
    peak_bytes: int | None
    _meter: Meter
    _outermost: Measurement | None  # of the jobs around it
    _cpu_started: float | None  # None if the thread's clock says nothing about this job
    _children: float | None  # the CPU time of ended child processes, while this job runs alone
    _step_seconds: float | None  # the CPU time of a coroutine's own steps
    _idle_loop: set[AbstractEventLoop] | None  # emptied once its event loop runs other tasks
    _peak: PeakMemory | None  # it covers the whole process, so an overlapping job clears this

    def stop(self, now: float) -> None:
        """Take the closing readings, on the thread that took the opening ones."""
        meter, started, seconds = self._meter, self._cpu_started, None
        try:
            if started is not None and not meter._closed:
                seconds = self._step_seconds
                if seconds is None and (
                    (seconds := thread_time() - started) < 0.0  # it ended on another thread
                    or (self._idle_loop is not None and not self._idle_loop)
                    or ("greenlet" in modules and _greenlets_share_thread())
                    or ("trio" in modules and _trio_shares_thread())
                ):
                    seconds = None
            if seconds is not None and self._children is not None:
                if now > meter._children_stale_at:
                    meter._read_children()
                seconds += meter._children - self._children
            self.cpu_seconds, peak = seconds, self._peak
            self.peak_bytes = None if peak is None else peak.read_bytes()
        finally:
            if self in meter._running:
                meter._running.remove(self)

    def leave_out_cpu(self) -> None:
        """For a job whose work is done on another thread."""
        self._cpu_started = self.cpu_seconds = None

    @types.coroutine
    def drive(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await a coroutine, adding up its steps' CPU time without the tasks in between."""
        resume: Callable[[Any], Any] = coroutine.send
        message: Any = None
        while True:
            started = thread_time()
            try:
                awaited = resume(message)
            except StopIteration as finished:
                return finished.value
            finally:
                self._step_seconds = (self._step_seconds or 0.0) + thread_time() - started
                message = None  # an exception would keep this frame alive in a cycle
            try:
                resume, message = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, message = coroutine.throw, error


class Meter:
    """Measures the jobs of one process.

    `keep_peak_above_bytes` is for a framework that recycles a worker by its peak memory: a peak
    above this limit is left for the framework to see, and later jobs have none.
    """

    def __init__(
        self, sampler: HeapSampler | None, skip_first_job: bool, keep_peak_above_bytes: int | None
    ) -> None:
        self.keep_peak_above_bytes = keep_peak_above_bytes
        self._skip_next_job = skip_first_job
        self._skipped: Measurement | None = None  # the jobs inside it are skipped too
        self._closed = False
        self._children = self._children_stale_at = 0.0
        # The outermost jobs in progress, oldest first. Only the oldest can have run alone.
        self._running: list[Measurement] = []
        self._idle_loop: set[AbstractEventLoop] = set()
        self._peak: PeakMemory | None = None
        self._sampler = sampler
        try:
            self._peak = PeakMemory()
        except OSError as error:
            logger.info("The peak memory of jobs is not measured: %s", error)

    def start(
        self, job_class: str, queue: str, outer: Measurement | None, loop: AbstractEventLoop | None
    ) -> Measurement:
        """Take the opening readings, just before the job's clock starts."""
        job = Measurement()
        job._meter = self
        job._step_seconds = job._children = job._peak = job._cpu_started = job._outermost = None
        job._idle_loop = None if loop is None else self._idle_loop
        if loop is not None and loop not in (job._idle_loop or ()):
            # Shared, or jobs that never yield would pile their callbacks up in the loop's queue.
            self._idle_loop = job._idle_loop = {loop}
            loop.call_soon(job._idle_loop.clear, context=Context())
        running = self._running
        if outer is not None and (outer := outer._outermost or outer) in running:
            job._outermost = outer  # to which the peak and the heap belong
            if outer is not self._skipped:
                job._cpu_started = thread_time()
            return job
        job._peak = peak = self._peak
        if perf_counter() > self._children_stale_at:
            self._read_children()
        job._children = self._children
        sampler = self._sampler
        try:
            running.append(job)
            if (first := running[0]) is not job:
                job._peak = first._peak = peak = job._children = first._children = None
                if sampler is not None:
                    sampler.note_overlap()
            elif sampler is not None:
                sampler.start_run(job_class, queue)
            if peak is not None and not peak.reset(self.keep_peak_above_bytes):
                job._peak = None
            if self._skip_next_job:
                self._skip_next_job, self._skipped = False, job
                job._peak = None
                return job
            job._cpu_started = thread_time()
            return job
        except BaseException:
            # A time limit's signal raises on any line. Left in, the job would enclose all others.
            job.stop(perf_counter())
            raise

    @property
    def peak_at_start_bytes(self) -> int | None:
        """The peak as the latest job began. It is read only under `keep_peak_above_bytes`."""
        return None if self._peak is None else self._peak.at_reset_bytes

    def between_jobs(self) -> None:
        """Read the heap now if a reading is due, and from now on never in `start`.

        For a framework whose time limit is already running when a job starts.
        """
        if self._sampler is not None and not self._running:
            self._sampler.between_jobs()

    def finish(self) -> None:
        """Report the heap growth of the last runs, in a worker that will start no more."""
        if self._sampler is not None and not self._running:
            self._sampler.finish()

    def close(self) -> None:
        """Stop measuring. A forked child closes the meter that it inherits."""
        self._closed = True
        for job in self._running:
            job._peak = None
        peak, sampler, self._peak, self._sampler = self._peak, self._sampler, None, None
        if peak is not None:
            peak.close()
        if sampler is not None:
            sampler.abandon()

    def _read_children(self) -> None:
        """No process starts and ends within a millisecond, so short jobs share a reading."""
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._children = usage.ru_utime + usage.ru_stime
        self._children_stale_at = perf_counter() + 0.001


def _greenlets_share_thread() -> bool:
    # Looked up with care, since another thread may be half-way through importing the module.
    get_current = getattr(modules["greenlet"], "getcurrent", None)
    if get_current is not None and get_current().parent is not None:
        return True
    # The main greenlet yields to others only through a hub, which its first wait creates.
    get_hub = getattr(modules.get("gevent._hub_local"), "get_hub_if_exists", None)
    return get_hub is not None and get_hub() is not None


def _trio_shares_thread() -> bool:
    try:
        modules["trio"].lowlevel.current_task()
    except (AttributeError, RuntimeError):
        return False
    return True


def measurable() -> dict[str, str | None]:
    """For each figure, None if this process can measure it, or else the reason why not."""
    reasons: dict[str, str | None] = {"CPU": None}
    for figure, reader in (("peak memory", PeakMemory), ("heap growth", Heap)):
        try:
            reader().close()
            reasons[figure] = None
        except OSError as error:
            reasons[figure] = str(error)
    return reasons
