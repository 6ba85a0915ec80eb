"""Verdicts on the classes that ran often enough on both sides of a deploy."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

import numpy as np

from histostore.detect import evidence
from histostore.detect.compare_results import Change, JobComparison, Notice, NoticeKind, Verdict
from histostore.detect.compare_spans import SHORTEST_SPAN_SECONDS, Spans
from histostore.detect.evidence import SMALLEST_FACTOR, Evidence, Layout
from histostore.detect.steps import Figure, Flags, Floats, Side, Steps
from histostore.query import formats
from histostore.query.results import Summary

FEWEST_RUNS_TO_JUDGE = 20
FEWEST_RUNS_FOR_UNCHANGED = 30
SMALLEST_SECONDS = 0.0005
# A class that runs this many times faster, or less often, may have stopped doing its work.
_SUSPICIOUS_FACTOR = 3
_SMALLEST_WARM_UP_FACTOR = 1.5
_FEWEST_STOPPED_CLASSES = 3
# A mean shows a new slow tail, but a few long runs sway it.
_CAUTION_WITH_MEANS = 1.6
_TIME_METRICS: tuple[str, ...] = ("p95_seconds", "p50_seconds", "mean_seconds")

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "p95_seconds": ("p95", formats.percentile),
    "p50_seconds": ("p50", formats.percentile),
    "mean_seconds": ("mean", formats.duration),
    "failure_rate": ("failure rate", formats.share),
    "mean_cpu_seconds": ("CPU", formats.duration),
}


class Judgement:
    """Judges all classes together: they share swings, and each is a chance of a false alarm."""

    def __init__(self, steps: Steps, spans: Spans, insights: bool) -> None:
        self._steps = steps
        before = slice(steps.index(spans.start), steps.index(spans.before_end))
        after = slice(steps.index(spans.after_start), steps.index(spans.end))
        judged = slice(steps.index(spans.warm_at), after.stop)
        baseline = slice(max(steps.index(spans.baseline_start), 0), before.stop)
        self._layout = Layout(steps.step_seconds, before, judged, baseline)
        self._is_early = spans.seconds < SHORTEST_SPAN_SECONDS
        self._whole_after = after
        self._before, self._after = (
            defaultdict(lambda: Side.empty(insights), Side.each(steps.merged(span), insights))
            for span in (before, after)
        )
        ran = sorted({*self._before, *self._after})
        self._changes: dict[int, list[Change]] = defaultdict(list)
        self._unsure = np.zeros(len(steps.names), bool)
        self.notices: list[Notice] = []

        busy = self._has_enough(steps.runs)
        self._needed = evidence.score_needed(int(busy.sum()))
        typical, mean, cpu = steps.time_figures(before)
        self._judge_failures(busy)
        self._judge_times(typical, mean, cpu if insights else None)
        if len(spans.marks) > 1 and spans.tier.is_trend:
            self._look_between_marks(typical, busy)
        stopped = self._judge_traffic()
        self.judged = {steps.names[number] for number in np.flatnonzero(busy | stopped)}
        self.jobs = [self._conclude(number) for number in ran]

    def _has_enough(self, runs: Floats) -> Flags:
        # Runs that share one or two minutes may all have met one slow minute.
        judged = runs[:, self._layout.after]
        fewest_steps = min(judged.shape[1], 3 if self._steps.step_seconds == 60 else 1)
        enough = (judged > 0).sum(axis=1) >= fewest_steps
        for span in (self._layout.before, self._whole_after):
            enough &= runs[:, span].sum(axis=1) >= FEWEST_RUNS_TO_JUDGE
        return np.asarray(enough)

    def _certain(self, found: Evidence, eligible: Flags) -> Iterator[tuple[int, float]]:
        """Yield the number and change of each class that moved, and note those that may have."""
        self._unsure |= found.likely & ~found.certain & eligible
        for number in np.flatnonzero(found.certain & eligible).tolist():
            yield number, float(found.change[number])

    def _summaries(self, number: int) -> tuple[Summary, Summary]:
        return self._before[number].summary, self._after[number].summary

    def _notice(self, kind: NoticeKind, number: int, text: str) -> None:
        self.notices.append(Notice(kind=kind, job_class=self._steps.names[number], text=text))

    def _judge_failures(self, busy: Flags) -> None:
        steps = self._steps
        found = evidence.failure_evidence(steps.failed, steps.runs, self._layout, self._needed)
        for number, moved in self._certain(found, busy):
            change = describe("failure_rate", *self._summaries(number))
            if (change.after - change.before) * moved > 0:
                self._changes[number].append(change)

    def _judge_times(self, typical: Figure, mean: Figure, cpu: Figure | None) -> None:
        steps, layout = self._steps, self._layout
        timed = self._has_enough(steps.successes)
        self._unsure |= ~timed
        moves: dict[int, float] = {}
        for figure, caution in ((mean, _CAUTION_WITH_MEANS), (typical, 1)):
            by_time = evidence.time_evidence(figure, steps.successes, layout, self._needed, caution)
            moves.update(self._certain(by_time, timed))
        found = [(number, moved, _TIME_METRICS) for number, moved in moves.items()]
        if cpu:
            measured = steps.column("cpu_count")
            by_cpu = evidence.time_evidence(
                cpu, measured, layout, self._needed, _CAUTION_WITH_MEANS
            )
            certain = self._certain(by_cpu, self._has_enough(measured))
            found += [(number, moved, ("mean_cpu_seconds",)) for number, moved in certain]
        for number, moved, metrics in found:
            self._add_time_change(number, moved, metrics)

        if not self._is_early:
            first = self._whole_after.start
            at_first = np.maximum(
                evidence.passing_rise(typical, layout, slice(first, first + 1)),
                evidence.passing_rise(typical, layout, slice(first, layout.after.start)),
            )
            for number in np.flatnonzero(timed & (at_first >= _SMALLEST_WARM_UP_FACTOR)).tolist():
                if moves.get(number, 0) <= 0:
                    text = f"{at_first[number]:.1f}× slower at first, which did not last"
                    self._notice("warm_up", number, text)

    def _add_time_change(self, number: int, moved: float, metrics: Iterable[str]) -> None:
        old, new = self._summaries(number)
        if not (metric := _telling_metric(old, new, moved, metrics)):
            return
        change = describe(metric, old, new)
        if self._is_early and moved > 0:
            self._unsure[number] = True
            self._notice("warm_up", number, f"{change.text}; this may be warm-up")
            return
        self._changes[number].append(change)
        if metric in _TIME_METRICS and moved <= -math.log(_SUSPICIOUS_FACTOR):
            text = f"runs {math.exp(-moved):,.0f}× faster; check that it still does its work"
            self._notice("faster", number, text)

    def _look_between_marks(self, typical: Figure, busy: Flags) -> None:
        """A deploy and its rollback can share a step, which both spans leave out."""
        spans = (self._layout.before, slice(self._layout.before.stop, self._whole_after.start))
        old_runs, runs = (self._steps.runs[:, span].sum(axis=1) for span in spans)
        old_failed, failed = (self._steps.failed[:, span].sum(axis=1) for span in spans)
        was, rate = old_failed / np.maximum(old_runs, 1), failed / np.maximum(runs, 1)
        failing = (rate - was >= 0.1) & (
            evidence.rate_score(was, old_runs, rate, runs) >= self._needed
        )
        factors = evidence.passing_rise(typical, self._layout, spans[1])
        for number in np.flatnonzero(busy & (failing | (factors >= 2))).tolist():
            text = (
                f"failure rate {formats.share(rate[number])}"
                if failing[number]
                else f"{factors[number]:.1f}× slower"
            )
            if not self._changes[number]:
                self._notice("between_marks", number, f"{text} while these deploys went out")

    def _judge_traffic(self) -> Flags:
        """Note steady classes that run far less often, and return those that stopped."""
        runs, (step_seconds, before, after, _) = self._steps.runs, self._layout
        if self._is_early:
            return np.zeros(len(runs), bool)
        history = runs[:, int((runs > 0).any(axis=0).argmax()) : before.stop]
        # Old workers may go on for some minutes of a roll-out.
        late = runs[:, min((after.start + after.stop) // 2, after.start + 3) : after.stop]
        # The fewest runs in any stretch of the history that is as long as the late one.
        totals = np.pad(history.cumsum(axis=1), ((0, 0), (1, 0)))
        length = late.shape[1]
        fewest = (totals[:, length:] - totals[:, :-length]).min(axis=1, initial=np.inf)
        was = runs[:, before].mean(axis=1)
        steady = (fewest > 0) & (was * length >= FEWEST_RUNS_TO_JUDGE / 2)
        steady &= runs[:, before].sum(axis=1) >= FEWEST_RUNS_TO_JUDGE
        now = late.mean(axis=1)
        stopped = steady & (now == 0)
        new = ~history.any(axis=1) & (runs[:, after].sum(axis=1) >= FEWEST_RUNS_TO_JUDGE / 2)
        # A class that is removed or renamed stops too, so one or two are only pointed out.
        missing = stopped.sum() - new.sum()
        # With no run at all, it may be the recording that stopped.
        is_outage = missing >= _FEWEST_STOPPED_CLASSES and late.any()
        fewer = steady & (now * _SUSPICIOUS_FACTOR <= was) & (now * length < fewest / 2)
        for number in np.flatnonzero(fewer).tolist():
            rates = [
                f"{rate[number] * 60 / step_seconds:,.1f}".removesuffix(".0") for rate in (was, now)
            ]
            text = f"{rates[0]} → {rates[1]} runs a minute"
            if stopped[number] and is_outage:
                old, new_summary = self._summaries(number)
                self._changes[number].append(
                    Change(
                        metric="executions",
                        before=old.executions,
                        after=new_summary.executions,
                        text=f"stopped: {text}",
                        verdict="regressed",
                    )
                )
            else:
                self._notice("stopped" if stopped[number] else "fewer_runs", number, text)
        return np.asarray(stopped)

    def _conclude(self, number: int) -> JobComparison:
        fewest = min(summary.successes for summary in self._summaries(number))
        is_sure = fewest >= FEWEST_RUNS_FOR_UNCHANGED and not self._unsure[number]
        sides = self._before[number], self._after[number]
        return comparison(self._steps.names[number], *sides, self._changes[number], is_sure)


def comparison(
    job_class: str, before: Side, after: Side, changes: Iterable[Change], is_sure: bool = False
) -> JobComparison:
    worst = sorted(changes, key=lambda change: -_harm(change))
    return JobComparison(
        job_class=job_class,
        verdict=worst[0].verdict if worst else "unchanged" if is_sure else "not_enough_data",
        changes=tuple(worst),
        before=before.summary,
        after=after.summary,
        before_histogram=before.histogram,
        after_histogram=after.histogram,
        before_fine_histogram=before.fine_histogram,
        after_fine_histogram=after.fine_histogram,
    )


def describe(metric: str, old: Summary, new: Summary) -> Change:
    name, show = _FIGURES[metric]
    was, now = getattr(old, metric), getattr(new, metric)
    runs = new.executions if metric == "failure_rate" else new.successes
    return Change(
        metric=metric,
        before=was,
        after=now,
        text=f"{name} {show(was)} → {show(now)} over {runs:,} run{'s' * (runs != 1)}",
        verdict="regressed" if now > was else "improved",
    )


def _telling_metric(old: Summary, new: Summary, moved: float, metrics: Iterable[str]) -> str | None:
    """Choose the first figure that moved about as far as the class did, or else the nearest."""
    misfits = {}
    for metric in metrics:
        was, now = getattr(old, metric), getattr(new, metric)
        # Some percentiles are known only to be small, and read the same on both sides.
        show = _FIGURES[metric][1]
        if abs(now - was) >= SMALLEST_SECONDS and not any("<" in show(each) for each in (was, now)):
            own = math.log(max(now, 1e-6) / max(was, 1e-6))
            if own * math.copysign(1, moved) >= math.log(SMALLEST_FACTOR):
                misfits[metric] = max(abs(math.log(own / moved)), 0.4)
    return min(misfits, key=misfits.__getitem__, default=None)


def _harm(change: Change) -> float:
    """How many times worse the figure is. The padding keeps a rise from nothing finite."""
    if change.metric == "executions":
        return 100.0
    padding = 0.01 if change.metric == "failure_rate" else 0.001
    return (change.after + padding) / (change.before + padding)


def worst_first(job: JobComparison) -> tuple[int, float, float, str]:
    harm = abs(math.log(_harm(job.changes[0]))) if job.changes else 0.0
    return get_args(Verdict).index(job.verdict), -harm, -job.after.total_seconds, job.job_class
