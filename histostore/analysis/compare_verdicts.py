"""From the runs on two sides of a deploy to verdicts, which need both evidence and size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np

from histostore.analysis import evidence, formats
from histostore.analysis.compare_results import Change, JobComparison, Verdict
from histostore.analysis.evidence import Evidence, Floats, Sample
from histostore.analysis.results import Summary
from histostore.analysis.summaries import Groups
from histostore.buckets import BUCKET_COUNT, UPPER_EDGES_SECONDS

# The most that the chance may be of any `regressed` after a deploy that changed nothing.
FALSE_ALARM_BUDGET = 0.015
FEWEST_RUNS_TO_JUDGE = 20
FEWEST_RUNS_FOR_UNCHANGED = 30

SMALLEST_FACTOR = 1.2
SMALLEST_SECONDS = 0.0005
SMALLEST_FAILURE_ODDS_FACTOR = 1.5
SMALLEST_FAILURE_RATE_GAP = 0.005
# Runs that creep over a bucket's edge can move a percentile's estimate by up to 1.55 times.
_MORE_THAN_A_BUCKET = 1.6
# A change of a size that matters, with a p-value below this, rules out "unchanged". Nothing
# weaker is a verdict, however few classes share the budget.
_SUSPICIOUS = 0.001

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "p95_seconds": ("p95", formats.percentile),
    "p50_seconds": ("p50", formats.percentile),
    "mean_seconds": ("mean", formats.duration),
    "failure_rate": ("failure rate", formats.share),
    "mean_cpu_seconds": ("CPU", formats.duration),
}


@dataclass(frozen=True)
class Side:
    """One class on one side of a deploy: its summary, and a row for each step that has runs."""

    summary: Summary
    histograms: Floats
    columns: Mapping[str, Floats]

    @classmethod
    def split(cls, whole: Groups, by_step: Groups, steps: int, insights: bool) -> dict[int, Side]:
        """Return a side for each key of `whole`. A key of `by_step` is that key * steps + step."""
        bounds = [*np.searchsorted(by_step.keys, whole.keys * steps), len(by_step.keys)]
        histograms = by_step.histograms.astype(np.float64)
        columns = {name: values.astype(np.float64) for name, values in by_step.columns.items()}
        return {
            key: cls(
                Summary(**figures),
                histograms[first:last],
                {name: values[first:last] for name, values in columns.items()},
            )
            for key, figures, first, last in zip(
                whole.keys.tolist(), whole.figures(insights), bounds, bounds[1:], strict=False
            )
        }

    @classmethod
    def empty(cls, insights: bool) -> Side:
        return cls(Summary(_insights=insights), np.zeros((0, BUCKET_COUNT)), {})

    @property
    def histogram(self) -> tuple[int, ...]:
        return tuple(self.histograms.sum(axis=0).astype(np.int64).tolist())


@dataclass(frozen=True)
class _Finding:
    """A judged figure. `moves` names the metrics that moved enough to matter, the best first.

    With no moves the evidence need not be worked out, but the figure still takes its `weight`
    of the budget: chance could have moved it.
    """

    evidence: Evidence
    weight: float
    runs: float
    moves: list[str]


def judge(sides: Mapping[str, tuple[Side, Side]]) -> tuple[JobComparison, ...]:
    """Judge all classes together, since each one is another chance of a false alarm."""
    findings = {name: list(_findings(*pair)) for name, pair in sides.items()}
    tests = [(each.evidence, each.weight) for found in findings.values() for each in found]
    threshold = min(evidence.threshold(tests, FALSE_ALARM_BUDGET), _SUSPICIOUS)
    jobs = [_conclude(name, *sides[name], found, threshold) for name, found in findings.items()]
    return tuple(sorted(jobs, key=_worst_first))


def _findings(before: Side, after: Side) -> Iterator[_Finding]:
    old, new = before.summary, after.summary
    if min(old.executions, new.executions) >= FEWEST_RUNS_TO_JUDGE:
        yield _failures(before, after)
    if min(old.successes, new.successes) >= FEWEST_RUNS_TO_JUDGE:
        yield _run_time(before, after)
    if old.mean_cpu_seconds is not None and new.mean_cpu_seconds is not None:
        yield from _cpu(before, after)


def _failures(before: Side, after: Side) -> _Finding:
    def sample(side: Side) -> Sample:
        failed = side.columns["failures"] + side.columns["retries"]
        return Sample(side.histograms.sum(axis=1) + failed, failed)

    old, new = sample(before), sample(after)
    low, high = sorted((old.mean, new.mean))
    matters = high - low >= SMALLEST_FAILURE_RATE_GAP and high * (
        1 - low
    ) >= SMALLEST_FAILURE_ODDS_FACTOR * low * (1 - high)
    moves = ["failure_rate"] if matters else []
    return _Finding(evidence.failure_test(old, new), 1.0, new.count, moves)


def _run_time(before: Side, after: Side) -> _Finding:
    def measure(side: Side) -> tuple[Sample, float]:
        times = Sample(side.histograms.sum(axis=1), side.columns["total_us"] / 1e6)
        total, longest = side.summary.total_seconds, side.summary.max_seconds or 0.0
        return times, evidence.variance_ceiling(side.histograms.sum(axis=0), total, longest)

    (old, old_ceiling), (new, new_ceiling) = measure(before), measure(after)
    moves = _time_moves(before.summary, after.summary, old_ceiling, new_ceiling)
    if not moves:
        return _Finding(Evidence(), 1.0, new.count, moves)
    by_mean = evidence.mean_test(old, new, (old_ceiling, new_ceiling))
    # Where nearly all runs share a bucket the histograms say little, so the means get their say.
    pooled = before.histograms.sum(axis=0) + after.histograms.sum(axis=0)
    mean_share = 0.8 if pooled.max() > 0.9 * pooled.sum() else 0.1
    combined = evidence.strongest(
        (evidence.slide_test(before.histograms, after.histograms), (1 - mean_share) * 0.8),
        (evidence.rank_test(before.histograms, after.histograms), (1 - mean_share) * 0.2),
        (by_mean, mean_share),
    )
    return _Finding(combined, 1.0, new.count, moves)


def _time_moves(old: Summary, new: Summary, old_ceiling: float, new_ceiling: float) -> list[str]:
    """The mean is exact and percentiles are estimates, so a small move of one needs its support."""
    old_mean, new_mean = old.mean_seconds or 0.0, new.mean_seconds or 0.0
    margin = 3 * math.sqrt(old_ceiling / old.successes + new_ceiling / new.successes)
    moves = []
    for metric in ("p95_seconds", "p50_seconds"):
        # All that is known of a percentile in the first bucket is that it is below the edge.
        was, now = (max(getattr(side, metric), UPPER_EDGES_SECONDS[0]) for side in (old, new))
        lower_mean, higher_mean = (old_mean, new_mean) if now > was else (new_mean, old_mean)
        supported = higher_mean + margin >= SMALLEST_FACTOR * lower_mean
        if _differ(was, now, SMALLEST_FACTOR if supported else _MORE_THAN_A_BUCKET):
            moves.append(metric)
    return [*moves, "mean_seconds"] if _differ(old_mean, new_mean, SMALLEST_FACTOR) else moves


def _cpu(before: Side, after: Side) -> Iterator[_Finding]:
    def measure(side: Side) -> tuple[Sample, float]:
        cpu = Sample(side.columns["cpu_count"], side.columns["cpu_us"] / 1e6)
        # A run uses no more CPU than the longest took time, on as many cores as the class uses.
        most = (side.summary.max_seconds or 0.0) * max(1.0, side.summary.cpu_share or 0.0)
        return cpu, max(most - cpu.mean, 0.0) * cpu.mean

    (old, old_ceiling), (new, new_ceiling) = measure(before), measure(after)
    if min(old.count, new.count) >= FEWEST_RUNS_TO_JUDGE:
        moves = ["mean_cpu_seconds"] if _differ(old.mean, new.mean, SMALLEST_FACTOR) else []
        by_mean = evidence.mean_test(old, new, (old_ceiling, new_ceiling)) if moves else Evidence()
        yield _Finding(by_mean, 0.2, new.count, moves)


def _differ(one: float, other: float, factor: float) -> bool:
    low, high = sorted((one, other))
    return high >= low * factor and high - low >= SMALLEST_SECONDS


def _conclude(
    job_class: str, before: Side, after: Side, findings: list[_Finding], threshold: float
) -> JobComparison:
    old, new = before.summary, after.summary
    changes = []
    unsure = min(old.successes, new.successes) < FEWEST_RUNS_FOR_UNCHANGED
    for finding in findings:
        for metric in finding.moves:
            was, now = getattr(old, metric), getattr(new, metric)
            p_value = finding.evidence.rose if now > was else finding.evidence.fell
            if p_value <= threshold * finding.weight:
                changes.append(_change(metric, was, now, round(finding.runs)))
                break
            unsure = unsure or p_value <= _SUSPICIOUS
    changes.sort(key=lambda change: -_harm(change))
    quiet: Verdict = "not_enough_data" if unsure else "unchanged"
    return JobComparison(
        job_class=job_class,
        verdict=changes[0].verdict if changes else quiet,
        changes=tuple(changes),
        before=old,
        after=new,
        before_histogram=before.histogram,
        after_histogram=after.histogram,
    )


def _change(metric: str, was: float, now: float, runs: int) -> Change:
    name, show = _FIGURES[metric]
    return Change(
        metric=metric,
        before=was,
        after=now,
        text=f"{name} {show(was)} → {show(now)} over {formats.count(runs)} runs",
        verdict="regressed" if now > was else "improved",
    )


def _harm(change: Change) -> float:
    """How many times worse the figure is. The padding keeps a rise from nothing finite."""
    padding = 0.01 if change.metric == "failure_rate" else 0.001
    return (change.after + padding) / (change.before + padding)


def _worst_first(job: JobComparison) -> tuple[int, float, float, str]:
    harm = abs(math.log(_harm(job.changes[0]))) if job.changes else 0.0
    return get_args(Verdict).index(job.verdict), -harm, -job.after.total_seconds, job.job_class
