"""Judge classes that run too seldom for the spans, or are new, by their own nearest runs."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from histostore.detect import evidence
from histostore.detect.compare_results import Change, CompareReport, Notice, NoticeKind
from histostore.detect.compare_spans import Mark, Spans
from histostore.detect.compare_verdicts import (
    FEWEST_RUNS_TO_JUDGE,
    SMALLEST_SECONDS,
    comparison,
    describe,
)
from histostore.detect.steps import Floats, Side, Steps, runs_of, steps_holding, take
from histostore.query import formats
from histostore.query.results import Summary
from histostore.query.summaries import JOB_CLASS, Groups, combine
from histostore.storage.read.store import Store
from histostore.storage.schema.tables import TEN_MINUTES

_RUNS_BEFORE, _STEPS_BEFORE = 200, 30
_RUNS_AFTER, _STEPS_AFTER = 30, 10
# Up to this many steps with runs, this far apart, a single run is news.
_INFREQUENT_STEPS, _INFREQUENT_GAP_SECONDS = 12, 1800
_SCORE_NEEDED = 4.5


def read_runs(
    store: Store, spans: Spans, near: Steps | None, judged: Collection[str], now: float
) -> dict[str, Groups]:
    """Return the steps of each class not yet judged: from `near`, and beyond by ten minutes."""
    start = now - store.settings.trend_retention
    far = Steps.read(
        store, TEN_MINUTES, start, now + 1, lambda names: names[JOB_CLASS] not in judged
    )
    fine = near.by_class() if near else {}
    # With no finer rows, the steps that hold the marks are mixed and are left out.
    first, stop = spans.before_end // 600 * 600, math.ceil(spans.after_start / 600) * 600
    if near:
        first, stop = near.start, near.start + near.count * near.step_seconds
    runs = {}
    for name, steps in far.by_class().items():
        outside = take(steps, (steps.keys < first) | (steps.keys >= stop))
        runs[name] = combine([outside, fine[name]]) if name in fine else outside
    return runs


def add_rare(
    report: CompareReport,
    spans: Spans,
    runs: dict[str, Groups],
    marks: Sequence[Mark],
    insights: bool,
) -> CompareReport:
    """Return the report with what these classes add to it. Its jobs are then in no order."""
    jobs = {job.job_class: job for job in report.jobs}
    notices = {(each.job_class, each.kind): each for each in report.notices}
    not_run = []
    for name, steps in runs.items():
        past = take(steps, steps.keys < spans.before_end)
        since = take(steps, steps.keys >= spans.after_start)
        if not len(since.keys):
            not_run += [name] if len(past.keys) else []
            continue
        # Only the last deploy before a run answers for it. Earlier ones get a notice.
        own = since.keys + 60 <= spans.next_mark_at
        since = take(since, own if own.any() else slice(1))
        since = take(since, slice(steps_holding(runs_of(since), _RUNS_AFTER, _STEPS_AFTER)))
        is_infrequent = 0 < len(past.keys) <= _INFREQUENT_STEPS and (
            since.keys[0] - past.keys[0] >= _INFREQUENT_GAP_SECONDS * len(past.keys)
        )
        nearest = steps_holding(runs_of(past)[::-1], _RUNS_BEFORE, _STEPS_BEFORE)
        past = take(past, slice(-nearest, None))
        metric, is_certain = _what_got_worse(past, since, spans.warm_at, is_infrequent)
        is_certain = is_certain and bool(own.any())
        if not metric or not (is_certain or is_infrequent):
            continue

        before, after = Side.whole(past, insights), Side.whole(since, insights)
        if len(past.keys):
            change = describe(metric, before.summary, after.summary)
            deploys = sum(past.keys[-1] < at < since.keys[0] + 60 for at, _ in marks)
            among = f", {deploys} deploys earlier" if deploys > 1 else ""
            text = f"{change.text}, against its last {before.summary.executions:,}{among}"
            change = replace(change, text=text)
        else:
            change = _new_class_change(report, after.summary)
        if is_certain:
            jobs[name] = comparison(name, before, after, [change])
        else:
            kind: NoticeKind = "failed" if metric == "failure_rate" else "slower"
            notices[name, kind] = Notice(kind=kind, job_class=name, text=change.text)
    return replace(
        report,
        jobs=tuple(jobs.values()),
        notices=tuple(notices.values()),
        not_run_since=tuple(not_run),
    )


def _what_got_worse(
    past: Groups, since: Groups, warm_at: int, is_infrequent: bool
) -> tuple[str | None, bool]:
    """Return the metric that got worse, if any, and whether that is beyond doubt."""
    if not len(past.keys):
        return "failure_rate", _new_class_fails(since)
    if _began_to_fail(past, since, is_infrequent):
        return "failure_rate", True
    is_slower, is_unusual = _slowed(past, take(since, since.keys >= warm_at))
    if not is_slower and since.columns["failures"][0] and not since.histograms[0].any():
        return "failure_rate", False
    return "mean_seconds" if is_slower or is_unusual else None, is_slower


def _failed(steps: Groups) -> np.ndarray:
    return np.asarray(steps.columns["failures"] + steps.columns["retries"])


def _began_to_fail(past: Groups, since: Groups, is_infrequent: bool) -> bool:
    if is_infrequent and since.columns["failures"].any() and not since.histograms.any():
        return bool(past.histograms.any() and not past.columns["failures"].any())
    failing_steps = np.count_nonzero(_failed(since))
    # Failures in one or two steps may be one short outage, unless it has run at no other time.
    if failing_steps < min(max(len(since.keys), 1 if is_infrequent else 2), 3):
        return False
    runs = np.array([runs_of(past).sum(), runs_of(since).sum()], float)
    rates = np.array([_failed(past).sum(), _failed(since).sum()]) / runs
    score = evidence.rate_score(rates[:1], runs[:1], rates[1:], runs[1:])
    return bool(rates[1] - rates[0] >= 0.25 and score[0] >= _SCORE_NEEDED)


def _new_class_fails(since: Groups) -> bool:
    """A new class may retry by design, as when it polls, but then some of its runs succeed."""
    failures, successes = since.columns["failures"].sum(), since.histograms.sum()
    retries_only = not successes and runs_of(since).sum() >= FEWEST_RUNS_TO_JUDGE
    return bool(retries_only or failures >= max(successes / 2, 5))


def _new_class_change(report: CompareReport, new: Summary) -> Change:
    runs = sum(job.before.executions for job in report.jobs)
    usual = sum(job.before.failures + job.before.retries for job in report.jobs) / max(runs, 1)
    rate = new.failure_rate or 0.0
    text = f"new class, failure rate {formats.share(rate)} over {new.executions:,} runs"
    return Change(metric="failure_rate", before=usual, after=rate, text=text, verdict="regressed")


def _log_means(steps: Groups) -> Floats:
    successes = steps.histograms.sum(axis=1)
    seconds = steps.columns["total_us"][successes > 0] / successes[successes > 0] / 1e6
    return np.asarray(np.log(np.maximum(seconds, SMALLEST_SECONDS)))


def _slowed(past: Groups, since: Groups) -> tuple[bool, bool]:
    """Say whether the class is slower beyond doubt, and whether every run was unusually slow."""
    old, new = _log_means(past), np.sort(_log_means(since))
    if not len(old) or not len(new):
        return False, False
    is_unusual = bool(new[0] - old.max() >= math.log(2))
    if len(old) < 8 or len(new) < 3:
        return False, is_unusual
    # Even its faster runs must be slow, so that a slow minute or two prove nothing.
    rise = new[(len(new) - 1) // 4] - np.sort(old)[len(old) // 2]
    spread = math.sqrt(old.var(ddof=1) * (1 / len(old) + 1 / len(new)) + 0.12**2)
    return bool(rise >= _SCORE_NEEDED * spread), is_unusual
