"""Turns samples of single runs into each class's share of what the process has kept."""

import math
from array import array
from collections.abc import Callable

OnGrowth = Callable[[str, str, int], None]

_MAX_CLASSES = 2000
_MIN_SAMPLES = 3
_RECENT_SAMPLES = 15
# Readings differ by this much when nothing has been kept.
_RESOLUTION_BYTES = 96
# For its first few thousand runs a class also fills the interpreter's caches, by up to this much.
_WARM_UP_RUNS = 5000
_WARM_UP_BYTES = 768
# Smaller growth is taken for warm-up or noise until it has been seen again.
_LARGE_BYTES = 1_000_000


class ClassGrowth:
    """The estimate for one class and queue."""

    def __init__(self) -> None:
        self.needs_samples = True
        self.runs = 0  # those that the estimate does not cover yet
        self.sample_count = self.reported_bytes = 0
        self.steady_bytes = 0.0  # the median sample, for every run
        self.summed_bytes = 0.0  # each sample for the runs before it, which finds irregular leaks
        self.unconfirmed_bytes = 0.0  # from runs whose garbage only a full collection can free
        self.first_run_bytes = 0
        # Of fixed size, so that taking a sample does not itself grow the heap.
        self._recent = array("q", [0] * _RECENT_SAMPLES)
        self._median_bytes = self._largest_bytes = self._covered_runs = 0
        self.refuted_bytes = 0.0  # what was cut from it, because the heap had not grown as much
        self._variance = 0  # of summed_bytes, from the luck of which runs were sampled

    @property
    def overlooked_bytes(self) -> float:
        """How much more than `summed_bytes` an irregular leak may be: two standard errors."""
        is_seen = self.summed_bytes >= _LARGE_BYTES / 2
        return min(2 * math.sqrt(self._variance), self.summed_bytes) if is_seen else 0

    @property
    def noise_bytes(self) -> int:
        return _WARM_UP_BYTES if self._covered_runs < _WARM_UP_RUNS else _RESOLUTION_BYTES

    def add(self, sample_bytes: int) -> None:
        self._recent[:-1], self._recent[-1] = self._recent[1:], sample_bytes
        self.sample_count += 1
        is_new = self.sample_count < _MIN_SAMPLES
        # The earlier half is left out, since caches fill fastest at first.
        used = max(self.sample_count // 2, min(self.sample_count, _MIN_SAMPLES))
        ordered = sorted(self._recent[-used:])
        median_bytes = ordered[(len(ordered) - 1) // 2]
        if median_bytes < (_LARGE_BYTES if is_new else 0):
            median_bytes = 0
        if median_bytes > 10 * _WARM_UP_BYTES and self.sample_count > _RECENT_SAMPLES:
            # A leak in most runs has the same median as one in all.
            median_bytes = median_bytes * sum(each > 0 for each in ordered) // len(ordered)
        if self.sample_count <= 2 * _RECENT_SAMPLES:
            # The first medians rest on few samples, so each is revised by the next.
            revision_bytes = (median_bytes - self._median_bytes) * self._covered_runs
            self.steady_bytes = max(self.steady_bytes + revision_bytes, 0)
        self._median_bytes = median_bytes
        # A class that seems to leak goes first too, until enough samples bear that out.
        self.needs_samples = is_new or (median_bytes > 0 and self.sample_count < _RECENT_SAMPLES)
        # A sample stands for other runs only as far as an earlier one was as large.
        repeated_bytes = max(min(sample_bytes, self._largest_bytes), -self._largest_bytes)
        if sample_bytes - repeated_bytes >= _LARGE_BYTES:
            self.summed_bytes += sample_bytes - repeated_bytes
        if not is_new:  # the first samples are often warm-up
            self._largest_bytes = max(self._largest_bytes, sample_bytes)
        self._cover_runs(repeated_bytes)

    def add_unconfirmed(self, sample_bytes: int) -> None:
        self.needs_samples = False
        self.unconfirmed_bytes += max(sample_bytes, 0) * self.runs
        self.runs = 0

    def extend(self) -> None:
        """Let a steady estimate stand for the runs since its last sample."""
        if self._median_bytes:
            self._cover_runs(self._median_bytes)

    def _cover_runs(self, sample_bytes: int) -> None:
        self.steady_bytes += self._median_bytes * self.runs
        self.summed_bytes += sample_bytes * self.runs
        self._variance += (sample_bytes - self._median_bytes) ** 2 * self.runs * (self.runs - 1)
        self._covered_runs += self.runs
        self.runs = 0


# A class, and whether this is its first run in the process.
Run = tuple[ClassGrowth, bool]


class Growth:
    """Keeps the sum of all estimates within the growth of the whole heap, and reports changes.

    `on_growth` gets a class, a queue and the bytes to add to their growth. `on_largest` gets the
    class that has kept most in this process, and its total.
    """

    def __init__(self, on_growth: OnGrowth, on_largest: OnGrowth, *, skip_first_runs: bool) -> None:
        self.classes: dict[tuple[str, str], ClassGrowth] = {}
        self._beyond_limit = ClassGrowth()  # sampled like the others, and never reported
        self._on_growth = on_growth
        self._on_largest = on_largest
        self._skip_first_runs = skip_first_runs
        # Set as the process ends. What it frees then, such as its own state, undoes no leak.
        self.is_ending = False
        self._lowest_bytes, self._heap_bytes = math.inf, 0
        self._confirmed_bytes = 0  # what the last full collection showed to be in use
        self._most_garbage_bytes = 0
        self._shared_bytes = 0  # what the framework's caches add to a run of any class

    def add_class(self, job_class: str, queue: str) -> ClassGrowth:
        if len(self.classes) >= _MAX_CLASSES:
            return self._beyond_limit
        return self.classes.setdefault((job_class, queue), ClassGrowth())

    def add_sample(
        self, run: Run, before_bytes: int, after_bytes: int, may_be_garbage: bool
    ) -> None:
        job, is_first_run = run
        if self.is_ending:
            if job.sample_count and min(before_bytes, after_bytes) < self._heap_bytes:
                self.report(after_bytes)
                return
            before_bytes = max(before_bytes, self._heap_bytes)
            after_bytes = max(after_bytes, before_bytes)
        sample_bytes = after_bytes - before_bytes
        self._lowest_bytes = min(self._lowest_bytes, before_bytes, after_bytes)
        sampled = None
        is_first_job = job is next(iter(self.classes.values()))
        if (
            is_first_run
            and self._skip_first_runs
            and (is_first_job or sample_bytes >= _LARGE_BYTES)
        ):
            job.first_run_bytes = max(sample_bytes, 0)
            job.runs -= 1
            self._lowest_bytes += job.first_run_bytes
        elif may_be_garbage:
            job.add_unconfirmed(sample_bytes)
            self._most_garbage_bytes = max(self._most_garbage_bytes, sample_bytes)
        else:
            is_noise = abs(sample_bytes) <= job.noise_bytes
            if is_noise:
                self._shared_bytes += round((sample_bytes - self._shared_bytes) / _RECENT_SAMPLES)
            job.add(0 if is_noise else sample_bytes - self._shared_bytes)
            sampled = job
        self.report(after_bytes, sampled)

    def note_full_collection(self, heap_bytes: int) -> None:
        self._confirmed_bytes = heap_bytes

    def report(self, heap_bytes: int, sampled: ClassGrowth | None = None) -> None:
        """Share out the heap's growth: first to steady estimates, then to the less certain.

        Small estimates go first. A false one is mostly far larger than what the heap has kept.
        """
        self._heap_bytes = heap_bytes = max(heap_bytes, self._heap_bytes if self.is_ending else 0)
        left_bytes = max(heap_bytes - self._lowest_bytes, 0)
        jobs = list(self.classes.values())
        for job in jobs:
            job.extend()
        for job in sorted(jobs, key=lambda job: job.steady_bytes):
            job.steady_bytes = min(job.steady_bytes, left_bytes)
            left_bytes -= job.steady_bytes
        for job in sorted(jobs, key=lambda j: j.summed_bytes + j.refuted_bytes - j.steady_bytes):
            excess_bytes = max(job.summed_bytes - job.steady_bytes - left_bytes, 0)
            job.summed_bytes -= excess_bytes
            job.refuted_bytes += excess_bytes
            left_bytes -= max(job.summed_bytes - job.steady_bytes, 0)
        # Luck that was too good is cut off above, so luck that was bad is made up for here.
        overlooked_bytes = sum(job.overlooked_bytes for job in jobs)
        overlooked_share = _share(left_bytes, overlooked_bytes)
        left_bytes -= overlooked_share * overlooked_bytes
        # A full collection spares what the running job is using, which may be garbage by now.
        left_bytes -= max(heap_bytes - self._confirmed_bytes, 0) + 2 * self._most_garbage_bytes
        confirmed_share = _share(left_bytes, sum(job.unconfirmed_bytes for job in jobs))
        for (job_class, queue), job in self.classes.items():
            irregular_bytes = job.summed_bytes + job.overlooked_bytes * overlooked_share
            # Irregular growth is easily mimicked, as by large arguments, so it takes a lot.
            is_irregular = irregular_bytes - job.steady_bytes >= _LARGE_BYTES
            certain_bytes = irregular_bytes if is_irregular else job.steady_bytes
            total_bytes = round(certain_bytes + job.unconfirmed_bytes * confirmed_share)
            if total_bytes != job.reported_bytes or job is sampled:
                change_bytes, job.reported_bytes = total_bytes - job.reported_bytes, total_bytes
                self._on_growth(job_class, queue, change_bytes)
        # A first run is no sign of a leak, but it can fill a worker all the same.
        totals = [(j.reported_bytes + j.first_run_bytes, n) for n, j in self.classes.items()]
        largest_bytes, names = max(totals)
        self._on_largest(*names, largest_bytes)


def _share(left_bytes: float, claimed_bytes: float) -> float:
    return min(max(left_bytes, 0) / claimed_bytes, 1) if claimed_bytes else 0
