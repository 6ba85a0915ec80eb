"""What one job costs: its CPU time, the worker's peak memory, and the heap that it leaves."""

from __future__ import annotations

import logging
import os
import sys
import threading
from asyncio import AbstractEventLoop, _get_running_loop
from contextvars import Context, ContextVar
from time import perf_counter, thread_time
from typing import TYPE_CHECKING

from histostore.recording import lifecycle
from histostore.recording.heap import Heap
from histostore.recording.heap_sampler import STRETCH_LIMIT, Account, HeapSampler, Sample
from histostore.recording.peak import Watermark
from histostore.recording.slot import open_slot

if TYPE_CHECKING:
    from histostore.recording.buffer import Series
    from histostore.recording.slot import Slot

logger = logging.getLogger("histostore")

_modules = sys.modules
# The outermost jobs in progress, oldest first. Only the oldest can have had the process to itself.
_running: list[Measurement] = []
# The latest outermost job of this thread, task or greenlet. It may have ended: see _running.
_outermost: ContextVar[Measurement | None] = ContextVar("histostore_job", default=None)
# The worker's first job, if its cost and that of the jobs inside it is left out.
_skipped: Measurement | None = None

_measure_first_job = False
_keep_peak_above_bytes: int | None = None


class Measurement:
    """One job's readings. After `stop`, a figure that could not be measured is None."""

    __slots__ = (
        *("account", "cpu_seconds", "cpu_started", "lane", "loop_marker"),
        *("peak_bytes", "sample", "slot", "watermark"),
    )
    cpu_started: float | None  # None if the thread's clock says nothing about this job
    cpu_seconds: float | None
    loop_marker: _LoopMarker | None
    # These two are about the whole process, so a job that overlaps this one clears them.
    watermark: Watermark | None
    account: Account | None
    peak_bytes: int | None
    sample: Sample | None
    slot: Slot | None
    lane: int

    def stop(self) -> None:
        """Take the closing readings, on the thread that took the opening ones."""
        try:
            started = self.cpu_started
            self.cpu_seconds = None if started is None else thread_time() - started
            if (
                (self.loop_marker is not None and not self.loop_marker.waiting_for)
                or ("greenlet" in _modules and _greenlets_share_thread())
                or ("trio" in _modules and _trio_shares_thread())
            ):
                self.cpu_seconds = None
            watermark = self.watermark
            self.peak_bytes = None if watermark is None else watermark.read_bytes()
            if self.sample is not None and self.account is not None:
                self.sample.stop()
        finally:
            if self in _running:
                _running.remove(self)
                if self.slot is not None:
                    self.slot.end(self.lane)

    def book(self, series: Series, at: float, run_seconds: float) -> None:
        """Add a successful job's figures to its series."""
        cpu_seconds = self.cpu_seconds
        if cpu_seconds is not None and cpu_seconds >= 0.0:  # not if it ended on another thread
            if cpu_seconds > run_seconds:  # the CPU readings enclose the clock's
                cpu_seconds = run_seconds * 1.0  # a float of its own, as the heap sampler assumes
            series.cpu.extend((at, cpu_seconds))
            series.cpu_runs.extend((at, run_seconds))
        if self.peak_bytes is not None and self.watermark is not None:
            series.peaks.extend((at, self.peak_bytes))
        account = self.account
        if account is None:
            return
        if self.sample is not None and (owed_bytes := self.sample.book(at)) is not None:
            series.growth.extend((at, owed_bytes))
        else:
            account.unmeasured_runs += 1
            if account.per_run_bytes:
                series.growth.extend((at, account.per_run_bytes))
                if account.unmeasured_runs == account.covered_runs * STRETCH_LIMIT:
                    account.due_at = 0.0


class _LoopMarker:
    """A callback that shows whether the event loop has had a turn, and so its other tasks."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self.waiting_for = {loop}
        # Kept, so that freeing it during a job does not count as that job's heap growth.
        self._handle = loop.call_soon(self.waiting_for.clear, context=Context())


class Meter:
    """Starts the measuring of one process's jobs."""

    def __init__(
        self, *, skip_first_job: bool, sampler: HeapSampler | None, slot: Slot | None
    ) -> None:
        self._skip_next_job = skip_first_job
        self._sampler = sampler
        self._slot = slot
        self._marker: _LoopMarker | None = None
        self._watermark: Watermark | None = None
        try:
            self._watermark = Watermark()
        except OSError as error:
            logger.info("The peak memory of jobs is not measured: %s", error)

    def start(self, job_class: str, queue: str) -> Measurement:
        """Take the opening readings."""
        global _skipped
        job = Measurement()
        job.account = job.sample = job.slot = None
        loop = _get_running_loop()
        job.loop_marker = None if loop is None else self._mark(loop)
        if _running and (outer := _outermost.get()) in _running:
            # The peak, the heap and the slot belong to the outer job.
            job.watermark = None
            job.cpu_started = None if outer is _skipped else thread_time()
            return job
        _outermost.set(job)
        job.watermark = watermark = self._watermark
        sampler = self._sampler
        if sampler is not None:
            job.account = sampler.accounts[job_class, queue]
        try:
            _running.append(job)
            if self._slot is not None:
                job.lane = self._slot.begin(job_class, queue)
                job.slot = self._slot
            if len(_running) > 1:
                for overlapped in (job, _running[0]):
                    overlapped.watermark = overlapped.account = watermark = None
            if self._skip_next_job:
                self._skip_next_job = False
                if not _measure_first_job:
                    job.watermark = job.account = job.cpu_started = None
                    _skipped = job
                    return job
            account = job.account
            if account is not None and sampler is not None:
                if sampler.unsettled is not None:
                    sampler.settle(sampler.unsettled)
                if perf_counter() >= account.due_at:
                    job.sample = sampler.start(account)
            if watermark is not None and not watermark.reset(_keep_peak_above_bytes):
                job.watermark = None
            job.cpu_started = thread_time()
            return job
        except BaseException:
            # A time limit's signal raises on any line. Left in, the job would enclose all others.
            job.cpu_started = job.sample = None
            job.stop()
            raise

    def close(self) -> None:
        if self._watermark is not None:
            self._watermark.close()

    def _mark(self, loop: AbstractEventLoop) -> _LoopMarker:
        # Shared, or jobs that never yield would pile their markers up in the loop's queue.
        marker = self._marker
        if marker is None or loop not in marker.waiting_for:
            marker = self._marker = _LoopMarker(loop)
        return marker


def _greenlets_share_thread() -> bool:
    # Looked up with care, since another thread may be half-way through importing the module.
    get_current = getattr(_modules["greenlet"], "getcurrent", None)
    if get_current is not None and get_current().parent is not None:
        return True
    # The main greenlet yields to others only through a hub, which its first wait creates.
    get_hub = getattr(_modules.get("gevent._hub_local"), "get_hub_if_exists", None)
    return get_hub is not None and get_hub() is not None


def _trio_shares_thread() -> bool:
    try:
        _modules["trio"].lowlevel.current_task()
    except (AttributeError, RuntimeError):
        return False
    return True


class _Undecided:
    """Stands in for the meter until the first job shows whether insights are on."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def start(self, job_class: str, queue: str) -> Measurement | None:
        global meter
        with self._lock:
            if meter is self:
                chosen = _meter_for_settings()
                if meter is self:  # unless configure() ran in another thread meanwhile
                    meter = chosen
        current = meter
        return None if current is None else current.start(job_class, queue)


def _meter_for_settings() -> Meter | None:
    recorder = lifecycle.current_recorder()
    if recorder is None or not recorder.settings.insights:
        return None
    recorder.start()  # now, so that starting it is not part of a job's cost
    settings = recorder.settings
    sampler = None
    if settings.heap_sampling:
        try:
            sampler = HeapSampler(settings.heap_sampling, settings.flush_interval)
        except OSError as error:
            logger.info("The heap growth of jobs is not measured: %s", error)
    return Meter(skip_first_job=settings.skip_first_job, sampler=sampler, slot=open_slot())


# None when insights are off.
meter: Meter | _Undecided | None = _Undecided()


def _forget_meter() -> None:
    global meter
    old, meter = meter, _Undecided()
    if isinstance(old, Meter):
        old.close()


def _forget_parent() -> None:
    for job in _running:
        # The child's clock and mark start afresh, so it cannot finish its parent's readings.
        job.cpu_started = job.watermark = job.account = None
    _running.clear()


lifecycle.on_reset(_forget_meter)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


def tune(
    *, measure_first_job: bool | None = None, keep_peak_above_bytes: int | None = None
) -> None:
    """Fit the measuring to a job framework, in this process and those that it forks.

    `measure_first_job` is for workers that run one job each. `keep_peak_above_bytes` is for a
    framework that recycles a worker by the same high-water mark: a mark above this limit is left
    for the framework to see, and the job has no peak.
    """
    global _measure_first_job, _keep_peak_above_bytes
    if measure_first_job is not None:
        _measure_first_job = measure_first_job
    if keep_peak_above_bytes is not None:
        _keep_peak_above_bytes = keep_peak_above_bytes


class JobMeter:
    """A with-block that measures one job and records nothing, for a process forked for that job.

    It starts no thread and writes no slot. A `track` inside it counts as nested.
    """

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None

    def __enter__(self) -> JobMeter:
        self._meter = Meter(skip_first_job=False, sampler=None, slot=None)
        self._job = self._meter.start("", "")
        return self

    def __exit__(self, *exception: object) -> None:
        self._job.stop()
        self._meter.close()
        self.cpu_seconds, self.peak_memory_bytes = self._job.cpu_seconds, self._job.peak_bytes


def measurable() -> dict[str, str | None]:
    """For each figure, None if this process can measure it, or else the reason why not."""
    reasons: dict[str, str | None] = {"CPU": None}
    for figure, reader in (("peak memory", Watermark), ("heap growth", Heap)):
        try:
            reader().close()
            reasons[figure] = None
        except OSError as error:
            reasons[figure] = str(error)
    return reasons
