"""Statistical tests of whether a figure moved between two spans of steps.

Every test returns an `Evidence`. `docs/deploys.rst` gives the reasoning and the measured rates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from histostore.analysis.tails import hypergeometric, normal_tail, student_tail
from histostore.buckets import UPPER_EDGES_SECONDS

Floats = NDArray[np.float64]

# Steps count as restless once they vary more than independent runs would 99 times in 100.
_RESTLESS_Z = 2.33
_LOWER_EDGES = np.array([0.0, *UPPER_EDGES_SECONDS])
_UPPER_EDGES = np.array([*UPPER_EDGES_SECONDS, math.inf])


@dataclass(frozen=True)
class Evidence:
    """One-sided p-values, and the smallest one for a rise that these data could have given."""

    rose: float = 1.0
    fell: float = 1.0
    best_possible: float = 0.0

    @classmethod
    def of_score(cls, score: float, degrees: int | None = None) -> "Evidence":
        """Read a normal score, or Student's when it has degrees of freedom."""
        tail = normal_tail(abs(score)) if degrees is None else student_tail(abs(score), degrees)
        return cls(tail, 1 - tail) if score > 0 else cls(1 - tail, tail)


NO_EVIDENCE = Evidence(best_possible=1.0)


@dataclass(frozen=True)
class Sample:
    """One figure on one side of a deploy: for each step, its runs and the sum of their values."""

    runs: Floats
    sums: Floats

    @cached_property
    def count(self) -> float:
        return float(self.runs.sum())

    @cached_property
    def mean(self) -> float:
        return float(self.sums.sum()) / self.count

    @cached_property
    def degrees(self) -> int:
        return int(np.count_nonzero(self.runs)) - 1

    @cached_property
    def step_variance(self) -> float:
        """The variance of one run that would explain how much the steps' means differ."""
        ran = self.runs > 0
        excess = self.sums[ran] - self.mean * self.runs[ran]
        return float((excess**2 / self.runs[ran]).sum()) / max(self.degrees, 1)


def strongest(*shares: tuple[Evidence, float]) -> Evidence:
    """Combine tests of one figure, each with its share of the chance of a false alarm."""
    return Evidence(
        min(evidence.rose / share for evidence, share in shares),
        min(evidence.fell / share for evidence, share in shares),
    )


def threshold(tests: Sequence[tuple[Evidence, float]], budget: float) -> float:
    """The p-value, for a test of weight 1, that keeps all the false alarms within the budget.

    This is Bonferroni's division with Tarone's refinement: a test that cannot reach the
    threshold, such as one of a class with three failures in all, uses none of the budget.
    """
    spent = 0.0
    for reach, weight in sorted((test.best_possible / weight, weight) for test, weight in tests):
        if reach > budget / (spent + weight):
            return min(budget / max(spent, 1.0), math.nextafter(reach, 0))
        spent += weight
    return budget / max(spent, 1.0)


def rank_test(before: Floats, after: Floats) -> Evidence:
    """Mann and Whitney's test on histograms (steps by buckets): did runs move to slower buckets?"""
    pooled = before.sum(axis=0) + after.sum(axis=0)
    return _score_test(before, after, (np.cumsum(pooled) - pooled / 2) / pooled.sum())


def slide_test(before: Floats, after: Floats) -> Evidence:
    """Did the histogram slide sideways, whatever its shape?

    Ranks are weak when there are two humps, as chance moves runs from one hump to the other.
    Here a bucket scores by the slope of the pooled histogram, which is what a small slide would
    add to it, so each hump's slow flank counts up and its fast flank down.
    """
    pooled = before.sum(axis=0) + after.sum(axis=0) + 1
    at_edges = np.sqrt(pooled[:-1] * pooled[1:])
    # The first bucket has no lower end, so most of its runs are nowhere near its edge.
    at_edges[0] = min(at_edges[0], pooled[1])
    log_density = np.log(np.concatenate(([1.0], at_edges, [1.0])))
    scores = log_density[:-1] - log_density[1:]
    scores[0] = -at_edges[0] / pooled[0]
    return _score_test(before, after, scores)


def failure_test(before: Sample, after: Sample) -> Evidence:
    """Fisher's exact test with the mid-p rule, on samples whose sums count failed runs."""
    failed_after = round(after.sums.sum())
    failed, runs = failed_after + round(before.sums.sum()), round(before.count + after.count)
    if failed in (0, runs):
        return NO_EVIDENCE
    restless = _restless_test(before, after, failed / runs * (1 - failed / runs))
    if restless:
        return restless
    counts, chances = hypergeometric(runs, failed, round(after.count))
    tie = chances[counts == failed_after].sum() / 2
    return Evidence(
        float(chances[counts > failed_after].sum() + tie),
        float(chances[counts < failed_after].sum() + tie),
        float(chances[-1] / 2),
    )


def mean_test(before: Sample, after: Sample, ceilings: tuple[float, float]) -> Evidence:
    """Did the mean move? `ceilings` bound the variance of one run on each side.

    The steps' means show how noisy the mean is. The ceilings serve when there are too few steps.
    """
    counts = np.array([before.count, after.count])

    def score(variances: Sequence[float], weights: Sequence[float]) -> float:
        # A small sample of skewed times often misses the tail, and then looks both fast and
        # steady. Taking the larger of the pooled and the separate variances guards against that.
        pooled = np.dot(variances, weights) / sum(weights) * (1 / counts).sum()
        return _ratio(after.mean - before.mean, max(pooled, np.dot(variances, 1 / counts)))

    tests = []
    if not _is_restless(before, ceilings[0]):
        tests.append(Evidence.of_score(score(ceilings, (before.count, after.count))))
    if degrees := before.degrees + after.degrees:
        by_step = score(
            (before.step_variance, after.step_variance), (before.degrees, after.degrees)
        )
        tests.append(Evidence.of_score(by_step, degrees))
    return strongest(*((test, 1 / len(tests)) for test in tests))


def variance_ceiling(histogram: Floats, total_seconds: float, longest_seconds: float) -> float:
    """The most variance that runs with this histogram, total and maximum can have.

    It puts every run on an edge of its bucket, with the slowest buckets on their upper edges.
    """
    lower = _LOWER_EDGES[::-1]
    upper = np.clip(longest_seconds, _LOWER_EDGES, _UPPER_EDGES)[::-1]
    runs = histogram[::-1]
    room = runs * (upper - lower)
    spare = total_seconds - runs @ lower
    used = np.clip(spare - (np.cumsum(room) - room), 0, room)
    squares = runs @ lower**2 + used @ (lower + upper)
    return max(float(squares / runs.sum() - (total_seconds / runs.sum()) ** 2), 0.0)


def _score_test(before: Floats, after: Floats, scores: Floats) -> Evidence:
    """Test whether runs after the deploy fell in buckets with higher scores."""
    later = after.sum(axis=0)
    pooled = before.sum(axis=0) + later
    if np.count_nonzero(pooled) < 2:
        return Evidence()
    scores = scores - pooled @ scores / pooled.sum()
    variance = float(pooled @ scores**2 / pooled.sum())
    if variance < 1e-24:
        return Evidence()
    old, new = (Sample(side.sum(axis=1), side @ scores) for side in (before, after))
    restless = _restless_test(old, new, variance)
    if restless:
        return restless
    score = _ratio(new.mean - old.mean, variance * (1 / old.count + 1 / new.count))
    if 2.5 < abs(score) < 40:
        # Far out, the normal curve overrates a few stray runs on the side with less traffic.
        cautious = _likelihood_root(later, pooled, scores / math.sqrt(variance))
        score = math.copysign(min(abs(score), cautious), score)
    return Evidence.of_score(score)


def _likelihood_root(later: Floats, pooled: Floats, scores: Floats) -> float:
    """The root of the deviance that the scores explain, in a logistic fit of each run's side."""
    design = np.stack([np.ones_like(scores), scores])

    def likelihood(fit: Floats) -> float:
        return float(later @ (fit @ design) - pooled @ np.logaddexp(0, fit @ design))

    fit = np.array([math.log(later.sum() / (pooled - later).sum()), 0.0])
    baseline = best = likelihood(fit)
    for _ in range(30):
        share = (1 + np.tanh(fit @ design / 2)) / 2
        curvature = (design * pooled * share * (1 - share)) @ design.T + 1e-9 * np.eye(2)
        step = np.linalg.solve(curvature, design @ (later - pooled * share))
        while likelihood(fit + step) < best:
            step /= 2
        fit, previous = fit + step, best
        best = likelihood(fit)
        if best - previous < 1e-3:
            break
    return math.sqrt(2 * (best - baseline))


def _restless_test(before: Sample, after: Sample, run_variance: float) -> Evidence | None:
    """Weigh the change against the steps' own swings, if runs were not independent before it.

    Only the earlier side is asked: on the later one, a gradual roll-out looks like noise.
    """
    if not _is_restless(before, run_variance):
        return None
    variance = before.step_variance * (1 / before.count + 1 / after.count)
    return Evidence.of_score(_ratio(after.mean - before.mean, variance), before.degrees)


def _is_restless(sample: Sample, run_variance: float) -> bool:
    if sample.degrees < 1:
        return False
    # Wilson and Hilferty's form of the chi-squared quantile, divided by its degrees of freedom.
    ninth = 2 / (9 * sample.degrees)
    quantile = (1 - ninth + _RESTLESS_Z * math.sqrt(ninth)) ** 3
    return sample.step_variance > run_variance * quantile + 1e-18


def _ratio(difference: float, variance: float) -> float:
    # The floor keeps rounding errors from counting as evidence when all runs are alike.
    return difference / math.sqrt(max(variance, 1e-20))
