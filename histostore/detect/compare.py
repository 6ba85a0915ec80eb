"""Compare every class across a deploy."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from histostore.buckets import UPPER_EDGES_SECONDS
from histostore.detect import compare_kept
from histostore.detect.compare_errors import name_errors
from histostore.detect.compare_rare import add_rare, read_runs
from histostore.detect.compare_results import CompareReport, Notice, NoticeKind
from histostore.detect.compare_skips import add_skips
from histostore.detect.compare_spans import (
    HISTORY_SECONDS,
    SHORTEST_SPAN_SECONDS,
    Mark,
    Spans,
    choose_spans,
    find_mark,
    spans_in,
)
from histostore.detect.compare_verdicts import FEWEST_RUNS_TO_JUDGE, Judgement, worst_first
from histostore.detect.steps import Steps
from histostore.query.results import Deploy, instant
from histostore.query.window import DAY_SECONDS
from histostore.storage.read.store import Store
from histostore.storage.schema.tables import MINUTES, TEN_MINUTES

# Workers send a minute's last runs some time after it ends.
SETTLING_SECONDS = 120
_TOO_EARLY = "Some classes are slower, but so soon after the deploy that it may be warm-up."
_ALL_STOPPED = "Every class stopped at this deploy, or the new workers record nothing."
_ONLY_CHANGES = "The runs around this deploy have expired; only the classes that changed are kept."


def compare(store: Store, deploy: str | None = None, at: float | None = None) -> CompareReport:
    """Compare the runs on the two sides of a deploy. Raise LookupError if there is no such mark."""
    now = time.time()
    marks = store.deploys(0, now + DAY_SECONDS)
    return compare_mark(store, marks, marks.index(find_mark(marks, deploy, at)), now)


def compare_mark(store: Store, marks: Sequence[Mark], place: int, now: float) -> CompareReport:
    spans = choose_spans(store.settings, marks, place, now)
    report = None
    if spans.before_end - HISTORY_SECONDS < now - store.settings.retention:
        report = _recall(store, marks, place, now)
    report = report or judge(store, marks, place, spans, now)
    is_over = report.end.timestamp() + SETTLING_SECONDS <= now
    if is_over and _ONLY_CHANGES not in report.warnings and compare_kept.fits(report, marks, place):
        compare_kept.save(store, marks[place], report, now)
    return report


def judge(
    store: Store, marks: Sequence[Mark], place: int, spans: Spans, now: float
) -> CompareReport:
    """Work the comparison out from the rows."""
    report = CompareReport(
        start=instant(spans.start),
        end=instant(spans.end),
        step_seconds=spans.tier.step_seconds,
        deploy=as_deploy(marks[place]),
        together_with=tuple(as_deploy(mark) for mark in spans.marks if mark != marks[place]),
        verdict="not_enough_data",
        before_end=instant(spans.before_end),
        after_start=instant(spans.after_start),
        span_seconds=spans.seconds,
        bucket_edges_seconds=UPPER_EDGES_SECONDS,
        jobs=(),
        appeared=(),
        vanished=(),
    )
    if not spans.seconds:
        return replace(report, warnings=(f"This deploy cannot be compared: {spans.limit}.",))

    # Whole ten-minute steps, so that the rows of rare classes can be joined on at both ends.
    kept_from = now - spans.tier.retention_seconds(store.settings)
    start = max((spans.before_end - HISTORY_SECONDS) // 600, math.ceil(kept_from / 600)) * 600
    end = math.ceil(spans.end / 600) * 600
    steps = Steps.read(store, spans.tier, min(start, spans.start // 600 * 600), end)
    judgement = Judgement(steps, spans, store.settings.insights)
    report = replace(
        report,
        warnings=tuple(steps.warnings),
        jobs=tuple(judgement.jobs),
        notices=tuple(judgement.notices),
        appeared=tuple(job.job_class for job in judgement.jobs if not job.before.executions),
        vanished=tuple(job.job_class for job in judgement.jobs if not job.after.executions),
    )
    report = add_skips(store, spans.tier, report)
    runs = read_runs(store, spans, steps, judgement.judged, now)
    return _conclude(
        store, spans, add_rare(report, spans, runs, marks, store.settings.insights), now
    )


def as_deploy(mark: Mark) -> Deploy:
    return Deploy(at=instant(mark[0]), label=mark[1])


def _recall(store: Store, marks: Sequence[Mark], place: int, now: float) -> CompareReport | None:
    """Return the comparison that was saved, with any rare classes that have run since."""
    [kept] = compare_kept.load(store, "report", marks, [place])
    if not kept:
        [brief] = compare_kept.load(store, "verdict", marks, [place])
        return brief and replace(brief.report, warnings=(_ONLY_CHANGES,))
    report = kept.report
    tier = MINUTES if report.step_seconds == MINUTES.step_seconds else TEN_MINUTES
    spans = spans_in(tier, marks, place, now, oldest=0)
    judged = {
        job.job_class
        for job in report.jobs
        if job.changes or job.before.executions + job.after.executions >= FEWEST_RUNS_TO_JUDGE
    }
    runs = read_runs(store, spans, None, judged, now)
    # Once a class's earlier runs have expired it would pass for a new one.
    runs = {name: steps for name, steps in runs.items() if (steps.keys < spans.before_end).any()}
    return _conclude(
        store, spans, add_rare(report, spans, runs, marks, store.settings.insights), now
    )


def _conclude(store: Store, spans: Spans, report: CompareReport, now: float) -> CompareReport:
    jobs = name_errors(store, spans, sorted(report.jobs, key=worst_first), now)
    verdict, warnings = jobs[0].verdict if jobs else "not_enough_data", report.warnings
    is_cold = any(notice.kind == "warm_up" for notice in report.notices)
    is_early = is_cold and report.span_seconds < SHORTEST_SPAN_SECONDS
    if verdict != "regressed" and (is_early or _all_stopped(report)):
        why = _TOO_EARLY if is_early else _ALL_STOPPED
        verdict, warnings = "not_enough_data", tuple(dict.fromkeys((*warnings, why)))
    notices = tuple(sorted(report.notices, key=_most_urgent_first))
    return replace(report, jobs=jobs, verdict=verdict, warnings=warnings, notices=notices)


def _all_stopped(report: CompareReport) -> bool:
    stopped = {notice.job_class for notice in report.notices if notice.kind == "stopped"}
    busy = {job.job_class for job in report.jobs if job.after.executions >= FEWEST_RUNS_TO_JUDGE}
    return bool(stopped) and busy <= stopped


def _most_urgent_first(notice: Notice) -> tuple[int, str]:
    return get_args(NoticeKind).index(notice.kind), notice.job_class
