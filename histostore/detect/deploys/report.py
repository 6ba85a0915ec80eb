"""Turn the judgement of a deploy into its report."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

from histostore.buckets import BUCKET_COUNT, UPPER_EDGES_SECONDS
from histostore.detect import changes, numbers
from histostore.detect.changes import Shift
from histostore.detect.deploys import results
from histostore.detect.deploys.judgement import Judgement
from histostore.detect.deploys.marks import as_deploy
from histostore.detect.deploys.results import Change, CompareReport, JobComparison, Notice, Verdict
from histostore.detect.signals import CPU, LOGGED, TAIL, TIME, TRAFFIC
from histostore.detect.sums import Plan, Source, within
from histostore.query import formats
from histostore.query.errors import ErrorSummary, read_errors
from histostore.query.profile import grown_place
from histostore.query.results import Summary, instant, make, optional_instant
from histostore.query.summaries import JOB_CLASS, number_names, read_groups
from histostore.query.window import Window
from histostore.storage.read.index import Named
from histostore.storage.read.snapshot import Select, Snapshot, every
from histostore.storage.schema.tables import TEN_MINUTES
from histostore.storage.verdicts import Mark

_FEWEST_RUNS_FOR_UNCHANGED = 30
_MOST_NAMED_TOGETHER = 10
_CLASSES_EXPLAINED = 12
_COARSE = "Its minute rows have expired, so this is less sure: it misses brief and small changes."
_TIME_FIGURES = {"p95_seconds": "p95", "p50_seconds": "p50", "mean_seconds": "mean"}

Side = dict[str, Any]


def judge(source: Source, marks: Sequence[Mark], mark: Mark) -> CompareReport:
    """Work the comparison out from the rows."""
    store, at = source.store, mark[0]
    found = Judgement(source, marks, mark)
    spans = found.spans
    others = sorted(found.together_with - {mark}, key=lambda other: abs(other[0] - at))
    report = CompareReport(
        start=instant(spans.start),
        end=instant(spans.end),
        step_seconds=spans.step_seconds,
        deploy=as_deploy(mark),
        together_with=tuple(map(as_deploy, sorted(others[:_MOST_NAMED_TOGETHER]))),
        verdict="not_enough_data",
        before_end=instant(spans.before_end),
        after_start=instant(spans.after_start),
        span_seconds=spans.seconds,
        bucket_edges_seconds=UPPER_EDGES_SECONDS,
    )
    if not spans.seconds:
        return replace(report, warnings=(f"This deploy cannot be compared: {found.obstacle}.",))

    before = _sides(store, within(found.plan, spans.start, spans.before_end), "before")
    after = _sides(store, within(found.plan, spans.after_start, spans.end), "after")
    ran_before = {name for name, fields in before.items() if fields["before"].executions}
    ran_after = {name for name, fields in after.items() if fields["after"].executions}
    # A class that changed is shown over the runs that it was judged on.
    by_span: dict[tuple[str, float, float], set[str]] = defaultdict(set)
    for name, (shift, *_) in found.shifts.items():
        edges, shown = shift.track.edges, _shown_before(shift, spans.start)
        by_span["before", edges[shown.start], edges[shown.stop]].add(name)
        end = min(edges[shift.span.stop], shift.ended_at or math.inf)
        by_span["after", edges[shift.span.start], end].add(name)
    for (side, start, end), names in by_span.items():
        if (start, end) not in ((spans.start, spans.before_end), (spans.after_start, spans.end)):
            sides = before if side == "before" else after
            sides.update(_sides(store, within(found.plan, start, end), side, Named(names)))

    jobs, notices = [], found.notices
    none_before, none_after = _empty(store, "before"), _empty(store, "after")
    for name in {*before, *after, *found.shifts}:
        fields = before.get(name, none_before) | after.get(name, none_after)
        old, new, shifts = fields["before"], fields["after"], found.shifts.get(name, ())
        moved = sorted((_change(each, spans.start, old, new) for each in shifts), key=_order)
        is_sure = min(old.successes, new.successes) >= _FEWEST_RUNS_FOR_UNCHANGED
        calm: Verdict = "unchanged" if is_sure and name not in found.unsure else "not_enough_data"
        verdict = moved[0].verdict if moved else calm
        jobs.append(JobComparison(job_class=name, verdict=verdict, changes=tuple(moved), **fields))
        notices += _too_fast(name, shifts)
    report = replace(
        report,
        warnings=(*sorted(found.doubts), *source.warnings, *[_COARSE] * (spans.step_seconds > 60)),
        notices=tuple(notices),
        appeared=tuple(sorted(ran_after - ran_before)),
        vanished=tuple(sorted(ran_before - ran_after)),
        not_run_since=tuple(name for name, last in source.last_run_at.items() if last < at),
    )
    report = conclude(report, jobs, has_doubts=bool(found.doubts))
    explained = (_with_cause(store, job, at) for job in report.jobs[:_CLASSES_EXPLAINED])
    return replace(report, jobs=(*explained, *report.jobs[_CLASSES_EXPLAINED:]))


def conclude(
    report: CompareReport, jobs: Iterable[JobComparison], *, has_doubts: bool
) -> CompareReport:
    """Put the worst first, and take the deploy's verdict from it."""

    def worst_first(job: JobComparison) -> tuple[object, ...]:
        harm = _order(job.changes[0]) if job.changes else ()
        return get_args(Verdict).index(job.verdict), harm, -job.after.total_seconds, job.job_class

    ordered = tuple(sorted(jobs, key=worst_first))
    is_judged = ordered and (ordered[0].verdict == "regressed" or not has_doubts)
    kinds = get_args(results.NoticeKind)
    notices = sorted(report.notices, key=lambda each: (kinds.index(each.kind), each.job_class))
    verdict = ordered[0].verdict if is_judged else "not_enough_data"
    return replace(report, jobs=ordered, verdict=verdict, notices=tuple(notices))


def _order(change: Change) -> tuple[bool, float]:
    """Regressions first, and then by their factor. The padding keeps a rise from nothing finite."""
    padding = 0.001 if change.metric.endswith("seconds") else 0.01
    factor = (change.after + padding) / (change.before + padding)
    return change.verdict != "regressed", -abs(math.log(factor))


def _sides(store: Snapshot, plan: Plan, side: str, select: Select = every) -> dict[str, Side]:
    """Return one side's fields of each class's comparison."""
    keys, spans = dict[str, int](), [(tier, start, stop - 1) for tier, start, stop in plan]
    groups, _ = read_groups(store, spans, select, lambda rows: number_names(rows, JOB_CLASS, keys))
    summaries = (make(Summary, each) for each in groups.figures(store.settings.insights))
    histograms = groups.listed_histograms()
    return {
        name: {side: summary, f"{side}_histogram": coarse, f"{side}_fine_histogram": fine}
        for name, summary, (coarse, fine) in zip(keys, summaries, histograms, strict=True)
    }


def _empty(store: Snapshot, side: str) -> Side:
    summary = Summary(skipped=0, _insights=store.settings.insights)
    return {side: summary, f"{side}_histogram": (0,) * BUCKET_COUNT}


def _shown_before(shift: Shift, start: float) -> slice:
    """Show the report's own span, unless the class has too few runs in it."""
    own = slice(max(shift.track.step_at(start), shift.baseline.start), shift.baseline.stop)
    return own if shift.track.counts[own].sum() >= _FEWEST_RUNS_FOR_UNCHANGED else shift.baseline


def _change(shift: Shift, start: float, old: Summary, new: Summary) -> Change:
    signal, now = shift.track.signal, shift.after
    was = shift.track.mean(_shown_before(shift, start))
    text = replace(shift, before=was).words
    metric, runs = signal.metric or "executions", shift.track.counts[shift.span].sum()
    if signal is TRAFFIC:
        was, now, text = old.executions, new.executions, f"stopped: {text}"
    elif metric == "run_time" or signal is CPU:
        metric = _telling_figure(shift, old, new) if metric == "run_time" else metric
        was, now = (getattr(summary, metric) or 0 for summary in (old, new))
        name, runs = _TIME_FIGURES.get(metric, "CPU"), new.successes
        text = f"{name} {formats.percentile(was)} → {formats.percentile(now)}"
    if signal is not TRAFFIC:
        text += f" over {formats.counted(round(runs), 'run')}"
    if signal is TIME and not shift.is_rise and changes.undoes(shift):
        text += ": back to its usual time"
    return Change(
        metric=metric,
        signal=signal.name,
        before=was,
        after=now,
        text=text if old.executions or old.skipped else f"new class, {text}",
        verdict="regressed" if shift.is_rise or signal is TRAFFIC else "improved",
        began_at=instant(shift.began_at),
        ended_at=optional_instant(shift.ended_at),
    )


def _telling_figure(shift: Shift, old: Summary, new: Summary) -> str:
    """Choose the first figure that moved about as far as the typical time, or else the farthest."""
    moves = {}
    for metric in _TIME_FIGURES:
        was, now = (getattr(summary, metric) for summary in (old, new))
        # Some percentiles are known only to be small, and read the same on both sides.
        if was and now and "<" not in formats.percentile(was) + formats.percentile(now):
            moves[metric] = math.log(now / was if shift.is_rise else was / now)
    typical = math.log(shift.factor) if shift.track.signal is TIME else math.inf
    alike = (metric for metric, moved in moves.items() if 0.7 < moved / typical < 1.5)
    return next(alike, max(moves, key=moves.__getitem__, default="mean_seconds"))


def _too_fast(name: str, shifts: Iterable[Shift]) -> Iterable[Notice]:
    for shift in shifts:
        is_far = shift.track.signal is TIME and shift.factor >= numbers.LARGE_FACTOR
        if is_far and not shift.is_rise and not changes.undoes(shift):
            text = f"runs {shift.factor:,.0f}× faster; check that it still does its work"
            yield Notice(kind="faster", job_class=name, text=text)


def _with_cause(store: Snapshot, job: JobComparison, at: float) -> JobComparison:
    """Name the error or the place that grew most, in a class that regressed."""

    def explained(change: Change) -> Change:
        if change.verdict != "regressed" or not change.began_at:
            return change
        if change.signal in (TIME.name, TAIL.name):
            began_at = change.began_at.timestamp()
            until = change.ended_at.timestamp() if change.ended_at else math.inf
            return replace(change, place=grown_place(store, job.job_class, began_at, until))
        if change.metric not in ("failure_rate", LOGGED.metric):
            return change
        since = change.began_at.timestamp() // 600 * 600
        end = min(since + numbers.SPAN_SECONDS + 600, store.now)
        start = int(store.kept_since(TEN_MINUTES)) // 600 * 600
        window = Window(start, end, 600, TEN_MINUTES)
        errors = read_errors(store, window, job.job_class, None).errors

        def growth(error: ErrorSummary) -> int:
            steps = ((step.at.timestamp() - since, step.count) for step in error.series)
            return sum(n if late >= 0 else -n for late, n in steps if late >= since - end)

        errors = tuple(each for each in errors if each.logged == (change.signal == LOGGED.name))
        grown = max((each for each in errors if not each.expected), key=growth, default=None)
        if not grown or not grown.error_type:
            return change
        # An earlier failure of unknown type may have been this one.
        alike = (each for each in errors if each is grown or not each.error_type)
        is_new = all(each.first_at.timestamp() >= int(at) for each in alike)
        cause = results.Cause(error_type=grown.error_type, location=grown.location, is_new=is_new)
        return replace(change, error=cause)

    return replace(job, changes=tuple(map(explained, job.changes)))
