"""When regressions ended, and at which later deploy."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from histostore.detect import changes, numbers
from histostore.detect.deploys.marks import ended_by
from histostore.detect.deploys.results import Change, CompareReport
from histostore.detect.signals import SIGNALS, TIME, TRAFFIC, Track
from histostore.detect.sums import Source, Sums
from histostore.query.results import optional_instant
from histostore.storage.schema.tables import TEN_MINUTES
from histostore.storage.verdicts import Mark


def with_endings(
    source: Source, marks: Sequence[Mark], reports: Sequence[CompareReport]
) -> list[CompareReport]:
    """Follow each regression that has not ended, for as long as ten-minute rows are kept."""
    kept_since = source.store.kept_since(TEN_MINUTES)
    followed: dict[str, list[tuple[CompareReport, Change]]] = defaultdict(list)
    for report in reports:
        for job in report.jobs if report.start.timestamp() >= kept_since else ():
            for change in job.changes:
                if change.verdict == "regressed" and not change.ended_at:
                    followed[job.job_class].append((report, change))
    names = sorted(followed)
    ends: dict[int, float | None] = {}
    if names:
        start = min(report.start.timestamp() for name in names for report, _ in followed[name])
        for sums in source.parts(source.plan(start, source.store.now), names):
            for row, name in enumerate(sums.names):
                for report, change in followed[name]:
                    ends[id(change)] = _end(sums.of(row), marks, report, change)

    def dated(report: CompareReport, change: Change) -> Change:
        at = change.ended_at.timestamp() if change.ended_at else ends.get(id(change))
        mark = ended_by(marks, report.deploy.at.timestamp(), at)
        return replace(change, ended_at=optional_instant(at), ended_by=mark[1] if mark else None)

    return [report.with_changes(dated) for report in reports]


def _end(sums: Sums, marks: Sequence[Mark], report: CompareReport, change: Change) -> float | None:
    # Released versions saved no signal.
    by_figure = (s for s in SIGNALS if (change.signal or change.metric) in (s.name, s.metric))
    signal = next(by_figure, TRAFFIC if change.metric == "executions" else TIME)
    track = Track.read(signal, sums)
    onset = track.step_at((change.began_at or report.after_start).timestamp())
    ran = np.flatnonzero(sums.runs[onset:]) + onset
    stop = max(track.step_at(report.end.timestamp()), int(ran.min(initial=onset)) + 1)
    if signal is TRAFFIC:
        return next(iter(track.edges[ran[ran >= stop]].tolist()), None)
    if signal.problem == "failing" and changes.usual_gap_seconds(track) >= changes.RARE_GAP_SECONDS:
        # A class that was judged on one run is cleared by one.
        clean = ran[(ran > ran[0]) & (track.amounts[ran] == 0)] if len(ran) else ran
        return next(iter(track.edges[clean].tolist()), None)
    before = changes.level_before(track, track.step_at(report.before_end.timestamp()))
    if before is None and len(ran):
        # A new class may be withdrawn with its release.
        last_at = float(track.edges[ran[-1] + 1])
        is_gone = track.edges[-1] - last_at >= numbers.ROLL_OUT_SECONDS
        if is_gone and ended_by(marks, report.deploy.at.timestamp(), last_at):
            return last_at
    return changes.end_of(track, onset, before or 0, track.mean(slice(onset, stop)))
