"""The verdict of every deploy, and which regressions still stand."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from histostore.detect import compare_kept
from histostore.detect.compare import SETTLING_SECONDS, as_deploy, compare_mark
from histostore.detect.compare_kept import Kept
from histostore.detect.compare_results import (
    Change,
    ClassChange,
    CompareReport,
    DeployVerdict,
    JobComparison,
    VerdictsReport,
)
from histostore.detect.compare_spans import Mark
from histostore.detect.compare_verdicts import FEWEST_RUNS_TO_JUDGE
from histostore.detect.evidence import SMALLEST_FAILURE_RATE_GAP
from histostore.detect.steps import Side, Steps, runs_of, steps_holding, take
from histostore.query.summaries import JOB_CLASS, Groups, combine
from histostore.query.window import DAY_SECONDS
from histostore.storage.read.store import Store
from histostore.storage.schema.tables import MINUTES, TEN_MINUTES

# After this, a call leaves the older deploys that have no verdict yet to the next call.
_WORK_SECONDS = 2.0
_FACTOR_WHEN_BACK = 1.25
_STRETCH_RUNS, _STRETCH_SECONDS = 200, 1800
_LATEST_RUNS, _LATEST_STEPS = 100, 5


class DeployHistory:
    """Remembers settled verdicts, so that a reader which cannot save them works each out once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[Mark, Kept] = {}

    def read(self, search: str | None, job_class: str | None, end: float | None) -> VerdictsReport:
        now = time.time()
        marks = self._store.deploys(0, now + DAY_SECONDS)
        reports = self._reports(marks, now)
        end = end or math.inf
        standing = _standing(self._store, [each for each in reports if each], marks, min(end, now))
        entries = [
            _entry(mark, report, standing, job_class)
            for mark, report in zip(marks, reports, strict=True)
            if mark[0] <= end
        ]
        wanted = (search or "").strip().casefold()
        return VerdictsReport(
            verdicts=tuple(
                entry
                for entry in reversed(entries)
                if (entry.changes or not job_class) and _matches(entry, wanted)
            )
        )

    def _reports(self, marks: Sequence[Mark], now: float) -> list[CompareReport | None]:
        def is_settled(place: int) -> bool:
            # Until the next deploy, a rare class may yet run and fail.
            kept, expires_at = known.get(marks[place]), marks[place][0] + trend_retention
            if not kept or not compare_kept.fits(kept.report, marks, place):
                return bool(kept and kept.as_of > expires_at)
            later = (at for at, _ in marks[place:] if at >= kept.report.end.timestamp())
            return kept.as_of >= min(next(later, math.inf) + SETTLING_SECONDS, expires_at)

        trend_retention = self._store.settings.trend_retention
        known = {mark: self._known[mark] for mark in marks if mark in self._known}
        places = [place for place in reversed(range(len(marks))) if not is_settled(place)]
        saved = compare_kept.load(self._store, "verdict", marks, places)
        known |= {marks[place]: kept for place, kept in zip(places, saved, strict=True) if kept}
        deadline = time.monotonic() + _WORK_SECONDS
        for place in places:
            if not is_settled(place) and time.monotonic() < deadline:
                report = compare_mark(self._store, marks, place, now)
                known[marks[place]] = Kept(compare_kept.in_brief(report), now)
        # The dict is replaced and never changed, so threads need no lock.
        self._known = known
        return [known[mark].report if mark in known else None for mark in marks]


Standing = set[tuple[float, str, str]]


def _entry(
    mark: Mark, report: CompareReport | None, standing: Standing, job_class: str | None
) -> DeployVerdict:
    if not report:
        return DeployVerdict(deploy=as_deploy(mark), verdict=None)
    at = report.deploy.at.timestamp()
    return DeployVerdict(
        deploy=report.deploy,
        verdict=report.verdict,
        together_with=report.together_with,
        notices=report.notices,
        changes=tuple(
            ClassChange(
                **vars(change),
                job_class=job.job_class,
                standing=(at, job.job_class, change.metric) in standing,
            )
            for job in report.jobs
            for change in job.changes
            if job_class in (None, job.job_class)
        ),
    )


def _matches(entry: DeployVerdict, wanted: str) -> bool:
    verdict = (entry.verdict or "").replace("_", " ")
    texts = (entry.deploy.label, verdict, *(change.job_class for change in entry.changes))
    return any(wanted in text.casefold() for text in texts)


def _standing(
    store: Store, reports: Sequence[CompareReport], marks: Sequence[Mark], now: float
) -> Standing:
    """Return the deploy's instant, the class and the metric of each regression that stands."""
    settings = store.settings
    recent = [
        report
        for report in reports
        if report.verdict == "regressed"
        and now - settings.trend_retention <= report.deploy.at.timestamp() <= now
    ]
    if not recent:
        return set()
    names = {job.job_class for report in recent for job in report.jobs}
    start = min(report.after_start for report in recent).timestamp()
    fine_from = math.ceil((time.time() - settings.retention) / 600) * 600
    parts = [
        Steps.read(store, tier, first, stop, lambda series: series[JOB_CLASS] in names).by_class()
        for tier, first, stop in (
            (TEN_MINUTES, start, min(fine_from, now)),
            (MINUTES, max(start, fine_from), now + 1),
        )
        if first < stop
    ]
    standing = set()
    credited = set()
    for report in reversed(recent):
        at = report.deploy.at.timestamp()
        for job in report.jobs:
            # Marks that were judged as a group share one regression; the last of them has it.
            if job.verdict != "regressed" or (report.before_end, job.job_class) in credited:
                continue
            credited.add((report.before_end, job.job_class))
            found = [part[job.job_class] for part in parts if job.job_class in part]
            steps = combine(found) if found else None
            steps = steps and take(steps, steps.keys >= report.after_start.timestamp())
            for change in job.changes:
                if change.verdict == "regressed" and not (
                    steps and len(steps.keys) and _is_back(job, change, report, steps, marks, now)
                ):
                    standing.add((at, job.job_class, change.metric))
    return standing


def _is_back(
    job: JobComparison,
    change: Change,
    report: CompareReport,
    steps: Groups,
    marks: Sequence[Mark],
    now: float,
) -> bool:
    """Say whether the latest runs, or any long stretch since the deploy, were as before it."""
    span_end, last_at = report.end.timestamp(), int(steps.keys[-1])
    if change.metric == "executions":
        return last_at >= span_end
    idle_since = now - _STRETCH_SECONDS / 3
    is_withdrawn = last_at < idle_since and any(
        last_at - 600 < at for at, _ in marks if at >= span_end
    )
    if is_withdrawn and not job.before.executions:
        return True

    runs = runs_of(steps)
    # A class that was judged on a few runs is cleared by as few.
    is_rare = job.after.executions < FEWEST_RUNS_TO_JUDGE
    wanted = (job.after.executions, 1) if is_rare else (_LATEST_RUNS, _LATEST_STEPS)
    sides = list(Side.each(_stretches(steps), True).values())
    if last_at >= span_end:
        latest = take(steps, slice(-steps_holding(runs[::-1], *wanted), None))
        sides.append(Side.whole(latest, True))
    figures = (getattr(side.summary, change.metric) for side in sides)
    return any(figure is not None and figure <= _limit(change) for figure in figures)


def _limit(change: Change) -> float:
    """The most that the figure may be, for the class to count as it was."""
    margin = change.before * (_FACTOR_WHEN_BACK - 1)
    rise = change.after - change.before
    if change.metric == "failure_rate":
        margin = max(2 * margin, SMALLEST_FAILURE_RATE_GAP, min(rise / 10, 0.02))
    return change.before + min(margin, rise / 2)


def _stretches(steps: Groups) -> Groups:
    """Merge the steps into stretches that are long enough to judge, leaving out the rest."""
    numbers, number, held, began = np.zeros_like(steps.keys), 0, 0, steps.keys[0]
    for position, (at, runs) in enumerate(zip(steps.keys.tolist(), runs_of(steps), strict=True)):
        if held >= _STRETCH_RUNS and at - began >= _STRETCH_SECONDS:
            number, held, began = number + 1, 0, at
        numbers[position], held = number, held + runs
    return combine([take(replace(steps, keys=numbers), numbers < number)])
