"""One deploy's comparison and every deploy's verdict, from the rows or from what was saved."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from histostore.detect import numbers
from histostore.detect.deploys import saved
from histostore.detect.deploys.endings import with_endings
from histostore.detect.deploys.judgement import LONGEST_SECONDS
from histostore.detect.deploys.marks import as_deploy, between, find_mark
from histostore.detect.deploys.report import conclude, judge
from histostore.detect.deploys.results import (
    ClassChange,
    CompareReport,
    DeployVerdict,
    VerdictsReport,
)
from histostore.detect.deploys.saved import Saved
from histostore.detect.sums import Source
from histostore.query.now import read_now
from histostore.query.window import DAY_SECONDS, HOUR_SECONDS
from histostore.storage.read.attachments import LastRuns
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.tables import MINUTES, TEN_MINUTES
from histostore.storage.verdicts import Mark

# A span is over, and workers have sent its last runs, this long after the mark.
_SETTLED_SECONDS = numbers.SPAN_SECONDS + 180
# After this, a call leaves the deploys that have no verdict yet to the next call.
_WORK_SECONDS = 2.0
_ONLY_CHANGES = "The runs around this deploy have expired; only the classes that changed are kept."


def compare(store: Snapshot, deploy: str | None = None, at: float | None = None) -> CompareReport:
    """Compare the runs on the two sides of a deploy. Raise NotFoundError if it has no mark."""
    source, marks = Source(store), store.deploys(0, store.now + DAY_SECONDS)
    mark = find_mark(marks, deploy, at)
    [report] = with_endings(source, marks, [_judge_or_recall(source, marks, mark)])
    _save(store, mark, report)
    return _if_rolled_out(store, marks, report)


def _judge_or_recall(source: Source, marks: Sequence[Mark], mark: Mark) -> CompareReport:
    """What was saved from minute rows outranks what is left once they expire."""
    store, oldest = source.store, mark[0] - numbers.SPAN_SECONDS
    if oldest >= store.kept_since(MINUTES):
        return judge(source, marks, mark)
    if not (kept := saved.load(store, "report", [mark]).get(mark)):
        brief = saved.load(store, "verdict", [mark]).get(mark)
        if brief and brief.report.span_seconds:
            return replace(brief.report, warnings=(_ONLY_CHANGES,), not_run_since=())
        return judge(source, marks, mark)
    if kept.as_of >= mark[0] + LONGEST_SECONDS or oldest < store.kept_since(TEN_MINUTES):
        return kept.report
    # Classes that run seldom may have run since.
    old, new = kept.report, judge(source, marks, mark)
    jobs = {job.job_class: job for job in old.jobs}
    done = {n for n, j in jobs.items() if j.changes or j.after.executions >= numbers.FEWEST_RUNS}
    jobs |= {job.job_class: job for job in new.jobs if job.changes and job.job_class not in done}
    later = [each for each in new.notices if each.kind in ("failed", "slower")]
    notices = {(each.kind, each.job_class): each for each in (*later, *old.notices)}
    report = replace(old, notices=tuple(notices.values()), not_run_since=new.not_run_since)
    has_doubts = bool(later) or old.verdict == "not_enough_data"
    return conclude(report, jobs.values(), has_doubts=has_doubts)


def _save(store: Snapshot, mark: Mark, report: CompareReport) -> None:
    if store.now >= mark[0] + _SETTLED_SECONDS and _ONLY_CHANGES not in report.warnings:
        saved.save(store, "report", mark, Saved(report, store.now))
        saved.save(store, "verdict", mark, Saved(saved.in_brief(report, store.now), store.now))


def _if_rolled_out(store: Snapshot, marks: Sequence[Mark], report: CompareReport) -> CompareReport:
    """Withhold a good verdict on the latest deploy while workers state only earlier releases."""
    latest = between(marks, marks[-1][0] - numbers.ROLL_OUT_SECONDS, math.inf)
    # Workers that leave as soon as they start are followed by a mark of the release before.
    is_undone = len(latest) > 1 and len(marks) > 2 and marks[-3][1] == marks[-1][1]
    if is_undone and report.deploy == as_deploy(marks[-2]):
        latest = [marks[-2]]
    if report.verdict == "regressed" or report.deploy != as_deploy(latest[-1]):
        return report
    releases = {each.release for each in read_now(store).workers if each.state == "alive"}
    stated = sorted(filter(None, releases))
    is_run = any(each in (label, *label.split()) for each in stated for _, label in latest)
    if is_run or not stated or None in releases:
        return report
    why = f"No worker runs {report.deploy.label}: they state the release {', '.join(stated[:5])}."
    return replace(report, verdict="not_enough_data", warnings=(why, *report.warnings))


class DeployHistory:
    """Remembers verdicts, so that a reader which cannot save them works each out once."""

    def __init__(self) -> None:
        self._known: dict[Mark, Saved] = {}

    def read(
        self, store: Snapshot, search: str | None, job_class: str | None, end: float | None
    ) -> VerdictsReport:
        source, marks = Source(store), store.deploys(0, store.now + DAY_SECONDS)
        known = self._update(source, marks)
        ended = with_endings(source, marks, [each.report for each in known.values()])
        reports = dict(zip(known, ended, strict=True))
        for mark, report in (each for each in reports.items() if each[1].jobs):
            brief = known[mark]._replace(report=saved.in_brief(report, store.now))
            if brief.report.jobs != known[mark].report.jobs:
                known[mark] = brief
                if brief.as_of >= mark[0] + _SETTLED_SECONDS:
                    saved.save(store, "verdict", mark, brief)
        # The dict is replaced and never changed afterwards, so threads need no lock.
        self._known = known
        for mark in reports.keys() & marks[-2:]:
            reports[mark] = _if_rolled_out(store, marks, reports[mark])
        end, wanted = end or math.inf, (search or "").strip().casefold()
        oldest = min(end, store.now) - store.settings.trend_retention
        entries = (
            _entry(mark, reports.get(mark), job_class, end if mark[0] >= oldest else None)
            for mark in reversed(marks)
            if mark[0] <= end
        )
        listed = (e for e in entries if (e.changes or not job_class) and _matches(e, wanted))
        unjudged = sum(mark not in known for mark in marks)
        return VerdictsReport(verdicts=tuple(listed), not_judged=unjudged)

    def _update(self, source: Source, marks: Sequence[Mark]) -> dict[Mark, Saved]:
        store = source.store
        known = {mark: self._known[mark] for mark in marks if mark in self._known}
        due = [mark for mark in reversed(marks) if _is_due(source, mark, known.get(mark))]
        known |= saved.load(store, "verdict", due)
        # The latest comes first, and then those that have never been judged.
        due.sort(key=lambda mark: (mark != marks[-1], mark in known))
        deadline = time.monotonic() + _WORK_SECONDS
        for mark in due:
            if time.monotonic() < deadline and _is_due(source, mark, known.get(mark)):
                report = _judge_or_recall(source, marks, mark)
                _save(store, mark, report)
                known[mark] = Saved(saved.in_brief(report, store.now), store.now)
        return known


def _is_due(source: Source, mark: Mark, known: Saved | None) -> bool:
    """Say whether runs since it was last judged may have changed a verdict."""
    if not known or known.as_of < mark[0] + _SETTLED_SECONDS:
        return True
    later = (mark[0] + each for each in (6 * HOUR_SECONDS, LONGEST_SECONDS))
    failed_at = (source.last.get(n, LastRuns()).failure_at for n in known.report.not_run_since)
    moments = [*later, *(at for at in failed_at if at and at < mark[0] + LONGEST_SECONDS)]
    return any(known.as_of < at <= source.store.now for at in moments)


def _entry(
    mark: Mark, report: CompareReport | None, job_class: str | None, standing_at: float | None
) -> DeployVerdict:
    if not report:
        return DeployVerdict(deploy=as_deploy(mark), verdict=None)
    changes = (
        ClassChange(
            **vars(change),
            job_class=job.job_class,
            standing=standing_at is not None
            and change.verdict == "regressed"
            and (not change.ended_at or change.ended_at.timestamp() > standing_at),
        )
        for job in report.jobs
        for change in job.changes
        if job_class in (None, job.job_class)
    )
    return DeployVerdict(
        deploy=report.deploy,
        verdict=report.verdict,
        together_with=report.together_with,
        notices=report.notices,
        changes=tuple(changes),
    )


def _matches(entry: DeployVerdict, wanted: str) -> bool:
    classes = (*(each.job_class for each in entry.changes), *(n.job_class for n in entry.notices))
    texts = (entry.deploy.label, (entry.verdict or "").replace("_", " "), *classes)
    return any(wanted in text.casefold() for text in texts)
