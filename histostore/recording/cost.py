"""What one job costs: its CPU time, the worker's peak memory, and the heap that it leaves."""

from __future__ import annotations

import logging
import os
import sys
import threading
from asyncio import Handle, _get_running_loop
from contextvars import ContextVar
from time import perf_counter, thread_time
from typing import TYPE_CHECKING

from histostore.recording import lifecycle
from histostore.recording.heap import Heap
from histostore.recording.heap_sampler import Account, HeapSampler, Sample
from histostore.recording.peak import Watermark
from histostore.recording.slot import open_slot

if TYPE_CHECKING:
    from histostore.recording.buffer import Series
    from histostore.recording.slot import Slot

logger = logging.getLogger("histostore")

_modules = sys.modules
# The outermost jobs in progress, on all threads.
_running: set[Measurement] = set()
# The latest outermost job of this thread, task or greenlet. It may have ended: see _running.
_outermost: ContextVar[Measurement | None] = ContextVar("histostore_job", default=None)
# The job that has had the process to itself since it began, if there is one.
_alone: Measurement | None = None

_measure_first_job = False
_keep_peak_above_bytes: int | None = None


class Measurement:
    """One job's readings. After `Meter.stop`, a figure that could not be measured is None."""

    __slots__ = (
        "account",
        "cpu_seconds",
        "cpu_started",
        "lane",
        "loop_marker",
        "meter",
        "peak_bytes",
        "sample",
        "wanted",
        "watermark",
    )
    meter: Meter
    wanted: bool  # False for a worker's first job and for the jobs inside it
    cpu_started: float | None  # None when the thread's clock says nothing about this job
    loop_marker: _LoopMarker | None
    watermark: Watermark | None  # set if it was reset for this job
    account: Account | None  # set if the run counts towards its class's heap growth
    sample: Sample | None
    lane: int | None
    cpu_seconds: float | None
    peak_bytes: int | None


class _LoopMarker:
    """Learns whether a job let the event loop run other tasks on its thread."""

    __slots__ = ("handle", "loop_ran")
    handle: Handle

    def __init__(self) -> None:
        self.loop_ran = False

    def __call__(self) -> None:
        self.loop_ran = True


class Meter:
    """Measures the jobs of one process."""

    def __init__(
        self, *, skip_first_job: bool, sampler: HeapSampler | None, slot: Slot | None
    ) -> None:
        self._skip_next_job = skip_first_job
        self._sampler = sampler
        self._slot = slot
        self._watermark: Watermark | None = None
        try:
            self._watermark = Watermark()
        except OSError as error:
            logger.info("The peak memory of jobs is not measured: %s", error)

    def start(self, job_class: str, queue: str) -> Measurement:
        global _alone
        job = Measurement()
        job.meter = self
        job.wanted = True
        job.watermark = job.account = job.sample = job.lane = job.loop_marker = None
        loop = _get_running_loop()
        if loop is not None:
            marker = job.loop_marker = _LoopMarker()
            marker.handle = loop.call_soon(marker)
        if _running and (outer := _outermost.get()) is not None and outer in _running:
            # The peak, the heap and the slot belong to the outer job.
            job.wanted = outer.wanted
            job.cpu_started = thread_time()
            return job
        if self._skip_next_job:
            self._skip_next_job = False
            job.wanted = _measure_first_job
        _outermost.set(job)
        try:
            # In this order, no switch of threads can leave a job that overlaps marked as alone.
            _alone = job
            _running.add(job)
            if self._slot is not None:
                job.lane = self._slot.begin(job_class, queue)
            if len(_running) > 1:
                _alone = None
            elif job.wanted:
                sampler = self._sampler
                if sampler is not None:
                    if sampler.unsettled is not None:
                        sampler.settle(sampler.unsettled)
                    names = job_class, queue
                    account = sampler.accounts.get(names) or sampler.open_account(names)
                    job.account = account
                    if account is not None and perf_counter() >= account.due_at:
                        job.sample = sampler.start(account)
                if self._watermark is not None and self._watermark.reset(_keep_peak_above_bytes):
                    job.watermark = self._watermark
            job.cpu_started = thread_time()
        except BaseException:
            # A time limit's signal raises on any line. Left in, the job would enclose all others.
            self._leave(job)
            raise
        return job

    def stop(self, job: Measurement) -> None:
        """Take the closing readings, on the thread that took the opening ones."""
        try:
            cpu_started = job.cpu_started
            job.cpu_seconds = None if cpu_started is None else thread_time() - cpu_started
            if job.loop_marker is not None:
                job.loop_marker.handle.cancel()
                if job.loop_marker.loop_ran:
                    job.cpu_seconds = None
            if "greenlet" in _modules and _greenlets_share_thread():
                job.cpu_seconds = None
            job.peak_bytes = None if job.watermark is None else job.watermark.read_bytes()
            if job.sample is not None and self._sampler is not None and _alone is job:
                self._sampler.stop(job.sample)
            if _alone is not job:
                job.peak_bytes = job.account = None
        finally:
            self._leave(job)

    def book(self, job: Measurement, series: Series, at: float, run_seconds: float) -> None:
        """Add a successful job's figures to its series."""
        if not job.wanted:
            return
        cpu_seconds = job.cpu_seconds
        if cpu_seconds is not None and cpu_seconds >= 0.0:
            if cpu_seconds > run_seconds:  # the CPU readings enclose the clock's
                cpu_seconds = run_seconds * 1.0  # a float of its own, as the heap sampler assumes
            series.cpu.extend((at, cpu_seconds))
            series.cpu_runs.extend((at, run_seconds))
        if job.peak_bytes is not None:
            series.peaks.extend((at, job.peak_bytes))
        account = job.account
        if account is None:
            return
        sample = job.sample
        if sample is not None and sample.growth_bytes is not None and self._sampler is not None:
            series.growth.extend((at, self._sampler.book(sample, sample.growth_bytes, at)))
        else:
            account.unmeasured_runs += 1
            if account.per_run_bytes:
                series.growth.extend((at, account.per_run_bytes))

    def _leave(self, job: Measurement) -> None:
        _running.discard(job)
        if job.lane is not None and self._slot is not None:
            self._slot.end(job.lane)

    def close(self) -> None:
        if self._watermark is not None:
            self._watermark.close()


def _greenlets_share_thread() -> bool:
    if _modules["greenlet"].getcurrent().parent is not None:
        return True
    # The main greenlet yields to others only through a hub, which its first wait creates.
    hubs = _modules.get("gevent._hub_local")
    return hubs is not None and hubs.get_hub_if_exists() is not None


class _Undecided:
    """Stands in for the meter until the first job shows whether insights are on."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def start(self, job_class: str, queue: str) -> Measurement | None:
        global meter
        with self._lock:
            if meter is self:
                meter = _meter_for_settings()
        return meter.start(job_class, queue) if meter is not None else None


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
    global meter, _alone
    old, meter, _alone = meter, _Undecided(), None
    if isinstance(old, Meter):
        old.close()


def _forget_parent() -> None:
    for job in _running:
        # The thread's CPU clock starts again in the child, and the lane is the parent's.
        job.wanted, job.lane = False, None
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
        self._meter.stop(self._job)
        self._meter.close()
        if self._job.wanted:
            self.cpu_seconds = self._job.cpu_seconds
            self.peak_memory_bytes = self._job.peak_bytes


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
