"""Turns samples of single runs into each class's share of what the process has kept."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable

OnGrowth = Callable[[str, str, int], None]

_MAX_CLASSES = 2000
_MIN_SAMPLES = 3
_RECENT_SAMPLES = 15
# Readings differ by this much when nothing has been kept.
_RESOLUTION_BYTES = 128
# Growth that is seen only once is warm-up or noise, unless it is as large as this.
_LARGE_BYTES = 1_000_000


class ClassGrowth:
    """The estimate for one class and queue."""

    __slots__ = (
        *("_largest_bytes", "_recent", "_sample_count", "irregular_bytes", "is_new"),
        *("reported_bytes", "runs", "steady_bytes", "unconfirmed_bytes"),
    )

    def __init__(self) -> None:
        self.is_new = True
        self.runs = 0  # those that the estimate does not cover yet
        self.steady_bytes = 0.0  # the median sample, for every run
        self.irregular_bytes = 0.0  # how far the samples lay above the median, or below
        self.unconfirmed_bytes = 0.0  # from runs whose garbage only a full collection can free
        self.reported_bytes = 0
        # Of fixed size, so that taking a sample does not itself grow the heap.
        self._recent = array("q", [0] * _RECENT_SAMPLES)
        self._sample_count = self._largest_bytes = 0

    def add(self, sample_bytes: int, *, may_be_garbage: bool) -> None:
        if may_be_garbage:
            self.is_new = False
            if sample_bytes > _RESOLUTION_BYTES:
                self.unconfirmed_bytes += sample_bytes * self._take_runs()
            return
        sample_bytes = sample_bytes if abs(sample_bytes) > _RESOLUTION_BYTES else 0
        self._recent[self._sample_count % _RECENT_SAMPLES] = sample_bytes
        self._sample_count += 1
        self.is_new = self._sample_count < _MIN_SAMPLES
        median_bytes = self._median_bytes()
        # A sample stands for other runs only as far as an earlier one was as large.
        repeated_bytes = max(min(sample_bytes, self._largest_bytes), -self._largest_bytes)
        if self._sample_count > 1:  # the first is often warm-up
            self._largest_bytes = max(self._largest_bytes, sample_bytes)
        if sample_bytes - repeated_bytes >= _LARGE_BYTES:
            self.irregular_bytes += sample_bytes - max(repeated_bytes, median_bytes)
            self.runs -= self.is_new
        if not self.is_new:
            runs = self._take_runs()
            self.steady_bytes += median_bytes * runs
            self.irregular_bytes += (repeated_bytes - median_bytes) * runs

    def extend(self) -> None:
        """Let the samples so far stand for the runs since."""
        if self.runs and (median_bytes := self._median_bytes()):
            self.steady_bytes += median_bytes * self._take_runs()

    def _median_bytes(self) -> int:
        if self._sample_count < _MIN_SAMPLES:
            return 0
        ordered = sorted(self._recent[: self._sample_count])
        return max(ordered[(len(ordered) - 1) // 2], 0)

    def _take_runs(self) -> int:
        runs, self.runs = max(self.runs, 0), 0
        return runs


class _Classes(dict[tuple[str, str], ClassGrowth]):
    def __init__(self) -> None:
        self._beyond_limit = ClassGrowth()  # sampled like the others, and never reported

    def __missing__(self, names: tuple[str, str]) -> ClassGrowth:
        if len(self) >= _MAX_CLASSES:
            return self._beyond_limit
        return self.setdefault(names, ClassGrowth())


class Growth:
    """Keeps the sum of all estimates within the growth of the whole heap, and reports changes."""

    def __init__(self, on_growth: OnGrowth, *, skip_first_job: bool) -> None:
        self.classes = _Classes()
        self._on_growth = on_growth
        self._skip_next_sample = skip_first_job
        self._skipped: tuple[ClassGrowth, int] | None = None
        self._sampled: ClassGrowth | None = None
        self._lowest_bytes = math.inf
        self._collected_bytes = 0  # what the last full collection showed to be in use
        self._most_garbage_bytes = 0

    def add_sample(
        self,
        job: ClassGrowth,
        before_bytes: int,
        after_bytes: int,
        *,
        may_be_garbage: bool,
        after_full_collection: bool,
    ) -> None:
        sample_bytes = after_bytes - before_bytes
        if self._skip_next_sample:
            self._skip_next_sample, self._skipped = False, (job, sample_bytes)
            job.runs -= 1
            return
        self._lowest_bytes = min(self._lowest_bytes, before_bytes)
        job.add(sample_bytes, may_be_garbage=may_be_garbage)
        if may_be_garbage:
            self._most_garbage_bytes = max(self._most_garbage_bytes, sample_bytes)
        else:
            self._sampled = job
        if after_full_collection:
            # The collection spared what the job was using at the time.
            self._collected_bytes = after_bytes - 2 * self._most_garbage_bytes

    def report(self, heap_bytes: int) -> None:
        """Share out the heap's growth: first to steady estimates, then to the less certain."""
        self._lowest_bytes = min(self._lowest_bytes, heap_bytes)
        jobs = list(self.classes.values())
        for job in jobs:
            job.extend()
        kept_bytes = heap_bytes - self._lowest_bytes
        left_bytes = _limit(jobs, "steady_bytes", kept_bytes)
        left_bytes = _limit(jobs, "irregular_bytes", left_bytes)
        confirmed_bytes = max(left_bytes - max(heap_bytes - self._collected_bytes, 0), 0)
        unconfirmed_bytes = sum(job.unconfirmed_bytes for job in jobs)
        confirmed_share = min(confirmed_bytes / unconfirmed_bytes, 1) if unconfirmed_bytes else 0
        for (job_class, queue), job in self.classes.items():
            total_bytes = round(
                job.steady_bytes
                + max(job.irregular_bytes, 0)
                + job.unconfirmed_bytes * confirmed_share
            )
            if total_bytes != job.reported_bytes or job is self._sampled:
                change_bytes, job.reported_bytes = total_bytes - job.reported_bytes, total_bytes
                self._on_growth(job_class, queue, change_bytes)
        self._sampled = None

    def largest(self) -> tuple[str, str, int] | None:
        """The class that grew most, counting the first job too."""
        totals = {job: job.reported_bytes for job in self.classes.values()}
        if self._skipped is not None:
            totals[self._skipped[0]] += self._skipped[1]
        named = [(*names, totals[job]) for names, job in self.classes.items() if totals[job] > 0]
        return max(named, key=lambda entry: entry[2], default=None)


def _limit(jobs: list[ClassGrowth], field: str, limit_bytes: float) -> float:
    """Scale down one part of the estimates to fit the limit. Returns the bytes left over."""
    growing = [job for job in jobs if getattr(job, field) > 0]
    total_bytes: float = sum(getattr(job, field) for job in growing)
    if total_bytes <= limit_bytes:
        return limit_bytes - total_bytes
    for job in growing:
        setattr(job, field, getattr(job, field) * limit_bytes / total_bytes)
    return 0.0
