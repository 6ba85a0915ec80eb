"""Measures what single runs leave on the heap, within a share of the worker's time.

A sample takes three readings between jobs: before the run, after it, and after the next run.
The third shows what was only held for a while, such as a result or the last exception. Only young
objects are ever collected, so no pause grows with the number of old ones.
"""

import gc
import math
from collections.abc import Callable
from time import perf_counter, thread_time

from histostore.cost.growth import Growth, Run
from histostore.cost.heap import Heap, SlowHeapError, fill_free_lists

# The most time that can be saved up. Half of it is kept for classes with few samples.
_MAX_CREDIT_SECONDS = 0.06
# While a sample is open, a run may make this many objects before any is collected automatically.
# That keeps its cycles young enough for us to collect, and bounds the pause.
_MAX_YOUNG_OBJECTS = 30_000
# Our collections move what is in use to the old generation. Where that later becomes cyclic
# garbage, it stays until a full collection. Sampling waits for one after about this much.
_MAX_PROMOTED_GARBAGE_BYTES = 8_000_000
# What the sender holds in mid-flush. A reading that meets it is off by up to this much.
_SENDER_BYTES = 500_000
# A sender that never rests must not stop the sampling.
_MAX_DROPS_IN_A_ROW = 5
_REMINDER_SECONDS = 1800

_OVERLAP = "jobs run at the same time in one process, and share its heap"
_NO_COLLECTOR = "the garbage collector is turned off"
_MANY_YOUNG_OBJECTS = "with the collector's thresholds this high, a reading would pause the worker"
_LASTING_CYCLES = "jobs leave large reference cycles, which more readings would keep in memory"
_RUNS_TOO_LARGE = "a job makes too many objects to tell a leak from garbage without a long pause"


class HeapSampler:
    """Only a job that has the process to itself calls this, so it needs no lock.

    `buffered_bytes` gives what the caller holds for recorded runs, which is no job's growth.
    `is_sending` says whether the caller's own thread is at work, which blurs a reading.
    `on_obstacle` gets, now and then, the reason why runs are not sampled.
    """

    def __init__(
        self,
        share: float,
        growth: Growth,
        buffered_bytes: Callable[[], int],
        is_sending: Callable[[], bool],
        on_obstacle: Callable[[str], None],
    ) -> None:
        self.growth = growth
        self._has_overlapped = False
        self._heap = Heap()
        self._share = share
        self._buffered_bytes, self._is_sending = buffered_bytes, is_sending
        self._on_obstacle = on_obstacle
        self._obstacles_told_at: dict[str, float] = {}
        self._reads_at_start = True
        self._due_at = 0.0  # when half the credit is there
        self._reserve_seconds = 0.0  # what the latest run's class may use of the other half
        self._promoted_garbage_bytes = self._blurred_in_a_row = 0
        self._collections = self._full_collections = 0
        self._usual_thresholds = gc.get_threshold()
        # The open sample: how many readings it has, and the runs that followed them.
        self._readings = self._before_bytes = self._after_bytes = 0
        self._runs: list[Run] = []
        self._may_be_garbage = self._met_sender = False

    def start_run(self, job_class: str, queue: str) -> None:
        job = self.growth.classes.get((job_class, queue))
        self._reserve_seconds = _MAX_CREDIT_SECONDS / 2 if job is None or job.needs_samples else 0
        if self._reads_at_start:
            self._step(self._due_at - self._reserve_seconds / self._share)
        is_first_run = job is None
        job = job or self.growth.add_class(job_class, queue)
        job.runs += 1
        if self._readings:
            self._runs.append((job, is_first_run))
            if len(self._runs) > self._readings:
                self.abandon()

    def between_jobs(self) -> None:
        self._reads_at_start = False
        if len(self._runs) == self._readings:
            self._step(self._due_at - self._reserve_seconds / self._share)

    def finish(self) -> None:
        self.growth.is_ending = True
        has_runs_left = any(job.runs for job in self.growth.classes.values())
        if has_runs_left and not self._readings:
            self._step(0.0)  # for the runs since the last sample, which need the heap's growth
            if self._readings:
                self.growth.report(self._before_bytes)
        while self._runs:
            self._step(math.inf)
        self.growth.is_ending = False
        self.abandon()

    def abandon(self) -> None:
        """End the open sample, if any, and give the collector back its thresholds."""
        if self._readings:
            self._readings = 0
            self._runs.clear()
            self._restore_thresholds()

    def note_overlap(self) -> None:
        """Say, from any thread, that two jobs are running. That spoils the open sample."""
        self._has_overlapped = True
        if self._readings:
            self._restore_thresholds()

    def _restore_thresholds(self) -> None:
        if gc.get_threshold()[:2] == (_MAX_YOUNG_OBJECTS, 0):  # or else the application set its own
            gc.set_threshold(*self._usual_thresholds)

    def _step(self, opens_at: float) -> None:
        """Take the open sample's next reading. Open another, if it is time."""
        if (started := perf_counter()) < opens_at and not self._readings:
            return
        cpu_started = thread_time()
        if self._has_overlapped:
            self._has_overlapped = False
            self._tell(_OVERLAP)
            self.abandon()
        if not gc.isenabled() or not gc.get_threshold()[0]:
            self._tell(_NO_COLLECTOR)
            self.abandon()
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
            elif started >= opens_at and self._can_open():
                self._open(self._read(generation=1))
            self._automatic_collections()
        except SlowHeapError as error:
            self._tell(str(error))
            self.abandon()
        finally:
            gc.enable()
        # CPU time, so that being preempted once does not stop the sampling for minutes.
        cost_seconds = thread_time() - cpu_started
        earliest = started - _MAX_CREDIT_SECONDS / 2 / self._share
        self._due_at = max(self._due_at, earliest) + cost_seconds / self._share

    def _can_open(self) -> bool:
        allocations, young_collections, _ = gc.get_count()
        self._heap.check_speed()
        if allocations + young_collections * gc.get_threshold()[0] >= 2 * _MAX_YOUNG_OBJECTS:
            self._tell(_MANY_YOUNG_OBJECTS)
        elif self._promoted_garbage_bytes >= _MAX_PROMOTED_GARBAGE_BYTES:
            self._tell(_LASTING_CYCLES)
        else:
            return True
        return False

    def _tell(self, obstacle: str) -> None:
        now = perf_counter()
        if now - self._obstacles_told_at.get(obstacle, -math.inf) > _REMINDER_SECONDS:
            self._obstacles_told_at[obstacle] = now
            self._on_obstacle(obstacle)

    def _open(self, heap_bytes: int) -> None:
        self._before_bytes, self._readings, self._met_sender = heap_bytes, 1, self._is_sending()
        self._usual_thresholds = gc.get_threshold()
        gc.set_threshold(_MAX_YOUNG_OBJECTS, 0)

    def _close(self, was_collected: bool, *, opens_next: bool) -> None:
        run, next_run = self._runs[0], self._runs[-1]
        with_garbage_bytes = self._read(generation=0)
        # This frees what survived the sampled run, and has become garbage during the next.
        last_bytes = self._bytes_in_use() if gc.collect(1) else with_garbage_bytes
        garbage_bytes = max(with_garbage_bytes - last_bytes, 0)
        self._promoted_garbage_bytes += garbage_bytes
        after_bytes = min(self._after_bytes - garbage_bytes, last_bytes)
        if self._may_be_garbage:
            self._tell(_RUNS_TOO_LARGE)
        is_blurred = self._met_sender and abs(after_bytes - self._before_bytes) < _SENDER_BYTES
        self._blurred_in_a_row = self._blurred_in_a_row + 1 if is_blurred else 0
        if 0 < self._blurred_in_a_row <= _MAX_DROPS_IN_A_ROW:
            self.growth.report(after_bytes)
        elif self._may_be_garbage or not was_collected:
            self.growth.add_sample(run, self._before_bytes, after_bytes, self._may_be_garbage)
        if self.growth.is_ending and next_run is not run:
            self.growth.add_sample(next_run, after_bytes, last_bytes, was_collected)
        self.abandon()
        # Otherwise one run is let pass, or classes that alternate would never both be sampled.
        if opens_next and next_run[0].sample_count >= run[0].sample_count - 1 and self._can_open():
            self._open(self._bytes_in_use())

    def _read(self, *, generation: int) -> int:
        gc.collect(generation)
        fill_free_lists()
        return self._bytes_in_use()

    def _bytes_in_use(self) -> int:
        heap_bytes = self._heap.bytes_in_use() - self._buffered_bytes()
        self._met_sender |= self._is_sending()
        return heap_bytes

    def _automatic_collections(self) -> tuple[bool, bool]:
        """Whether any collection, and whether a full one, has run since the last call."""
        counts = [generation["collections"] for generation in gc.get_stats()]
        ran = sum(counts) != self._collections, counts[-1] != self._full_collections
        self._collections, self._full_collections = sum(counts), counts[-1]
        return ran
