"""Measures what single runs leave on the heap, within a share of the worker's time.

A sample takes three readings between jobs: before the run, after it, and after the next run.
The third shows what was only held for a while, such as a result or the last exception. Only young
objects are ever collected, so no pause grows with the number of old ones.
"""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable
from time import perf_counter, thread_time

from histostore.cost.growth import ClassGrowth, Growth
from histostore.cost.heap import Heap, fill_free_lists

logger = logging.getLogger("histostore")

# The most time that can be saved up. Half of it is kept for classes with few samples.
_MAX_CREDIT_SECONDS = 0.1
# While a sample is open, a run may make this many objects before any is collected automatically.
# That keeps its cycles young enough for us to collect, and bounds the pause.
_MAX_YOUNG_OBJECTS = 30_000
_MAX_READ_SECONDS = 0.02
# Our collections move what is in use to the old generation. Where that later becomes cyclic
# garbage, it stays until a full collection. Sampling waits for one after about this much.
_MAX_PROMOTED_GARBAGE_BYTES = 8_000_000


class HeapSampler:
    """Only a job that has the process to itself calls this, so it needs no lock."""

    def __init__(self, share: float, growth: Growth, buffered_bytes: Callable[[], int]) -> None:
        self.growth = growth
        self.overlapped = False  # set when two jobs run at once
        self._heap = Heap()
        self._share = share
        self._buffered_bytes = buffered_bytes
        self._reads_at_start = True
        self._due_at = 0.0  # when half the credit is there
        self._slow_reads = self._promoted_garbage_bytes = 0
        self._collections = self._full_collections = 0
        self._usual_thresholds = gc.get_threshold()
        # The open sample: how many readings it has, and the runs that followed them.
        self._readings = self._before_bytes = self._after_bytes = 0
        self._runs: list[ClassGrowth] = []
        self._may_be_garbage = False

    def start_run(self, job_class: str, queue: str) -> None:
        job = self.growth.classes.get((job_class, queue))
        if self._reads_at_start:
            if job is None or job.is_new:
                self._step(self._due_at - _MAX_CREDIT_SECONDS / 2 / self._share)
            elif self._readings or perf_counter() >= self._due_at:
                self._step(self._due_at)
        if job is None:
            job = self.growth.add_class(job_class, queue)
        job.runs += 1
        if self._readings:
            self._runs.append(job)
            if len(self._runs) > self._readings:
                self.abandon()

    def between_jobs(self) -> None:
        self._reads_at_start = False
        if len(self._runs) == self._readings:
            self._step(self._due_at)

    def finish(self) -> None:
        while self._runs:
            self._step(float("inf"))
        self.abandon()

    def abandon(self) -> None:
        """End the open sample, if any, and give the collector back its thresholds."""
        if self._readings:
            self._readings = 0
            self._runs.clear()
            if gc.get_threshold()[:2] == (_MAX_YOUNG_OBJECTS, 0):  # or the application set its own
                gc.set_threshold(*self._usual_thresholds)

    def _step(self, opens_at: float) -> None:
        """Take the open sample's next reading. Open another, if it is time."""
        started, cpu_started = perf_counter(), thread_time()
        if self.overlapped or not gc.isenabled() or not gc.get_threshold()[0]:
            self.overlapped = False
            self.abandon()
            return
        if not self._readings and started < opens_at:
            return
        gc.disable()  # or our own allocations could start a full collection
        try:
            was_collected, was_fully_collected = self._automatic_collections()
            if was_fully_collected:
                self._promoted_garbage_bytes = 0
            if self._readings == 1:
                self._after_bytes = self._read(generation=0)
                self._readings, self._may_be_garbage = 2, was_collected
                if was_fully_collected:
                    self.growth.note_full_collection(self._after_bytes)
            elif self._readings == 2:
                self._close(was_collected, opens_next=started >= opens_at)
            elif self._can_open():
                self._open(self._read(generation=1))
            self._automatic_collections()
        finally:
            gc.enable()
        # CPU time, so that being preempted once does not stop the sampling for minutes.
        cost_seconds = thread_time() - cpu_started
        earliest = started - _MAX_CREDIT_SECONDS / 2 / self._share
        self._due_at = max(self._due_at, earliest) + cost_seconds / self._share

    def _can_open(self) -> bool:
        allocations, young_collections, _ = gc.get_count()
        return (
            allocations + young_collections * gc.get_threshold()[0] < 2 * _MAX_YOUNG_OBJECTS
            and self._promoted_garbage_bytes < _MAX_PROMOTED_GARBAGE_BYTES
            and self._slow_reads < 2
        )

    def _open(self, heap_bytes: int) -> None:
        self._before_bytes, self._readings = heap_bytes, 1
        self._usual_thresholds = gc.get_threshold()
        gc.set_threshold(_MAX_YOUNG_OBJECTS, 0)

    def _close(self, was_collected: bool, *, opens_next: bool) -> None:
        job, next_job = self._runs[0], self._runs[-1]
        with_garbage_bytes = self._read(generation=0)
        # This frees what survived the sampled run, and has become garbage during the next.
        last_bytes = self._bytes_in_use() if gc.collect(1) else with_garbage_bytes
        garbage_bytes = max(with_garbage_bytes - last_bytes, 0)
        self._promoted_garbage_bytes += garbage_bytes
        after_bytes = min(self._after_bytes - garbage_bytes, last_bytes)
        next_job.seen_bytes += with_garbage_bytes - self._after_bytes
        if self._may_be_garbage or not was_collected:
            self.growth.add_sample(job, self._before_bytes, after_bytes, self._may_be_garbage)
        self.abandon()
        # Otherwise one run is let pass, or classes that alternate would never both be sampled.
        if opens_next and next_job.sample_count >= job.sample_count - 1 and self._can_open():
            self._open(self._bytes_in_use())

    def _read(self, *, generation: int) -> int:
        gc.collect(generation)
        fill_free_lists()
        return self._bytes_in_use()

    def _bytes_in_use(self) -> int:
        started = thread_time()
        heap_bytes = self._heap.bytes_in_use()
        self._slow_reads = (
            self._slow_reads + 1 if thread_time() - started > _MAX_READ_SECONDS else 0
        )
        if self._slow_reads == 2:
            logger.warning("Heap growth is no longer measured: this heap takes too long to read")
        return heap_bytes - self._buffered_bytes()

    def _automatic_collections(self) -> tuple[bool, bool]:
        """Whether any collection, and whether a full one, has run since the last call."""
        counts = [generation["collections"] for generation in gc.get_stats()]
        ran = sum(counts) != self._collections, counts[-1] != self._full_collections
        self._collections, self._full_collections = sum(counts), counts[-1]
        return ran
