"""Reads the heap between jobs, in bursts of consecutive runs, within a share of the time.

A run's sample is the rise from the reading before it to the lower of the two readings after it.
By then its result and its connections are gone, even those that a framework holds until the next
job has ended. Only young objects are ever collected, so no pause grows with the number of old ones.
"""

from __future__ import annotations

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, thread_time

from histostore.cost.growth import ClassGrowth, Growth
from histostore.cost.heap import Heap, fill_free_lists

logger = logging.getLogger("histostore")

# The most time that can be saved up. A burst spends half; the rest is for classes that are new.
_MAX_CREDIT_SECONDS = 0.1
# These two keep a pause under 50 ms: one bounds the collection, the other the reading.
_MAX_YOUNG_OBJECTS = 40_000
_MAX_READ_SECONDS = 0.02


@dataclass(slots=True)
class _Reading:
    heap_bytes: int
    # How often the interpreter has by itself moved objects to the old generation, and collected it.
    promotions: int
    full_collections: int
    samples_next_run: bool = False
    next_run: ClassGrowth | None = None


class HeapSampler:
    """Only a job that has the process to itself calls this, so it needs no lock."""

    def __init__(self, share: float, growth: Growth, buffered_bytes: Callable[[], int]) -> None:
        self.growth = growth
        self.overlapped = False  # set when two jobs run at once
        self._heap = Heap()
        self._share = share
        self._buffered_bytes = buffered_bytes
        self._reads_at_start = True
        self._full_credit_at = perf_counter()  # spending time moves it later
        self._slow_reads = self._own_collections = 0
        self._burst: list[_Reading] = []  # its last two readings
        self._thresholds: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # before, and ours

    def start_run(self, job_class: str, queue: str) -> None:
        job = self.growth.classes[job_class, queue]
        if self._reads_at_start and (
            self._burst or job.is_new or perf_counter() >= self._full_credit_at
        ):
            self._read_if_due(for_new_class=job.is_new)
        job.runs += 1
        if self._burst:
            if self._burst[-1].next_run is None:
                self._burst[-1].next_run = job
            else:
                self.end_burst()  # two runs with no reading between them

    def between_jobs(self) -> None:
        self._reads_at_start = False
        if not self._burst or self._burst[-1].next_run is not None:
            self._read_if_due(for_new_class=False)

    def finish(self) -> None:
        # The second reading stands in for the one after the next run.
        for _ in range(2):
            self._read(may_sample_next=True)
        self.end_burst()

    def end_burst(self) -> None:
        self._burst = []
        thresholds, self._thresholds = self._thresholds, None
        if thresholds is not None and gc.get_threshold() == thresholds[1]:
            gc.set_threshold(*thresholds[0])

    def _read_if_due(self, *, for_new_class: bool) -> None:
        spent_seconds = (self._full_credit_at - perf_counter()) * self._share
        if for_new_class:
            is_due = spent_seconds < _MAX_CREDIT_SECONDS
        else:
            is_under_way = self._burst and self._burst[-1].samples_next_run
            is_due = spent_seconds <= (_MAX_CREDIT_SECONDS / 2 if is_under_way else 0)
        if is_due or self._burst:
            self._read(may_sample_next=is_due)

    def _read(self, *, may_sample_next: bool) -> None:
        if self.overlapped or not self._can_collect():
            self.overlapped = False
            self.end_burst()
            return
        started, cpu_started = perf_counter(), thread_time()
        reading = self._collect_and_read()
        burst = self._burst
        if len(burst) == 2:
            before, after = burst
            del burst[0]
            floor_bytes = min(after.heap_bytes, reading.heap_bytes)
            if before.next_run is not None:
                self.growth.add_sample(
                    before.next_run,
                    before.heap_bytes,
                    floor_bytes,
                    may_be_garbage=before.promotions != after.promotions,
                    after_full_collection=before.full_collections != after.full_collections,
                )
            self.growth.report(floor_bytes)
        if may_sample_next or (burst and burst[0].samples_next_run):
            reading.samples_next_run = may_sample_next
            burst.append(reading)
            self._delay_promotion()
        else:
            self.end_burst()
        # CPU time, so that being preempted once does not stop the sampling for minutes.
        cost_seconds = thread_time() - cpu_started
        self._full_credit_at = max(self._full_credit_at, started) + cost_seconds / self._share

    def _can_collect(self) -> bool:
        threshold, (allocations, young_collections, _) = gc.get_threshold()[0], gc.get_count()
        young_objects = allocations + young_collections * threshold
        return (
            gc.isenabled()
            and threshold > 0
            and young_objects <= _MAX_YOUNG_OBJECTS * 1.25
            and self._slow_reads < 2
        )

    def _collect_and_read(self) -> _Reading:
        gc.disable()  # or our own allocations could start a full collection
        try:
            gc.collect(1)
            self._own_collections += 1
            fill_free_lists()
            started = thread_time()
            heap_bytes = self._heap.bytes_in_use()
            is_slow = thread_time() - started > _MAX_READ_SECONDS
            heap_bytes -= self._buffered_bytes()
        finally:
            gc.enable()
        self._slow_reads = self._slow_reads + 1 if is_slow else 0
        if self._slow_reads == 2:
            logger.warning("Heap growth is no longer measured: this heap takes too long to read")
            self._full_credit_at = math.inf
        _, middle, full = (generation["collections"] for generation in gc.get_stats())
        return _Reading(heap_bytes, middle + full - self._own_collections, full)

    def _delay_promotion(self) -> None:
        """Keep a sampled run's objects young, so that the next reading can collect its cycles."""
        if self._thresholds is None:
            young, middle, old = before = gc.get_threshold()
            ours = (young, max(middle, _MAX_YOUNG_OBJECTS // young), old)
            self._thresholds = before, ours
            gc.set_threshold(*ours)
