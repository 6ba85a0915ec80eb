"""Find a deploy, choose the spans on either side of it, and compare every class across them."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from histostore.analysis.compare_results import CompareReport
from histostore.analysis.compare_verdicts import Side, judge
from histostore.analysis.results import Deploy, instant
from histostore.analysis.summaries import JOB_CLASS, group, name_keys
from histostore.analysis.window import DAY_SECONDS
from histostore.buckets import UPPER_EDGES_SECONDS
from histostore.names import check_name
from histostore.settings import Settings
from histostore.storage.rows import Rows
from histostore.storage.store import Store
from histostore.storage.tables import JOBS, MINUTES, TEN_MINUTES, Tier

LONGEST_SPAN_SECONDS = 30 * 60

Mark = tuple[float, str]


class Spans(NamedTuple):
    """Equal spans before and after the step that holds a mark, and what cut them short."""

    tier: Tier
    before_end: int
    seconds: int
    limit: str

    @property
    def after_start(self) -> int:
        return self.before_end + self.tier.step_seconds


_EXPIRED = "the runs from before it have expired"


def compare(store: Store, deploy: str | None = None, at: float | None = None) -> CompareReport:
    """Compare the runs on the two sides of a deploy. Raise LookupError if there is no such mark."""
    now = time.time()
    marks = store.deploys(0, now + DAY_SECONDS)
    marked_at, label = find_mark(marks, deploy, at)
    spans = choose_spans(store.settings, marked_at, [each for each, _ in marks], now)
    start, end = spans.before_end - spans.seconds, spans.after_start + spans.seconds
    if spans.seconds:
        rows = store.read(JOBS, spans.tier, start, end - 1)
        sides, warnings = _sides(rows, spans, store.settings.insights), rows.problems
    else:
        sides, warnings = {}, [f"This deploy cannot be compared: {spans.limit}."]
    jobs = judge(sides)
    return CompareReport(
        start=instant(start),
        end=instant(end),
        step_seconds=spans.tier.step_seconds,
        warnings=tuple(warnings),
        deploy=Deploy(at=instant(marked_at), label=label),
        verdict=jobs[0].verdict if jobs else "not_enough_data",
        before_end=instant(spans.before_end),
        after_start=instant(spans.after_start),
        span_seconds=spans.seconds,
        bucket_edges_seconds=UPPER_EDGES_SECONDS,
        jobs=jobs,
        appeared=tuple(job.job_class for job in jobs if not job.before.executions),
        vanished=tuple(job.job_class for job in jobs if not job.after.executions),
    )


def find_mark(marks: Sequence[Mark], deploy: str | None, at: float | None) -> Mark:
    """Return the latest mark with this label, or else with this prefix, in the second of `at`."""
    blank = deploy is None or (isinstance(deploy, str) and not deploy.strip())
    wanted = "" if blank else check_name(deploy, "deploy").strip()
    if not marks:
        raise LookupError("no deploy has been marked; mark one with `histostore mark-deploy`")
    found = [
        (marked_at, label)
        for marked_at, label in marks
        if label.strip().startswith(wanted) and (at is None or abs(marked_at - at) < 1)
    ]
    if not found:
        named = f" has a label that starts with {wanted!r}" if wanted else " was marked"
        when = "" if at is None else " at that instant"
        raise LookupError(f"no deploy{named}{when}; the latest is {marks[-1][1]!r}")
    return ([mark for mark in found if mark[1].strip() == wanted] or found)[-1]


def choose_spans(settings: Settings, at: float, others: Sequence[float], now: float) -> Spans:
    """Use minute rows, unless they have begun to expire and ten-minute rows reach further."""
    by_minute, by_ten = (_spans(tier, settings, at, others, now) for tier in (MINUTES, TEN_MINUTES))
    if by_minute.limit == _EXPIRED and (
        by_ten.seconds > by_minute.seconds or not by_minute.seconds
    ):
        return by_ten
    return by_minute


def _spans(tier: Tier, settings: Settings, at: float, others: Sequence[float], now: float) -> Spans:
    step = tier.step_seconds

    def steps_from_mark(moment: float) -> int:
        return int(moment // step - at // step)

    # A neighbour's own step is mixed too. One in the same step is left out along with this mark.
    gaps = [abs(distance) - 1 for distance in map(steps_from_mark, others) if distance]
    steps, limit = min(
        (LONGEST_SPAN_SECONDS // step, ""),
        (min(gaps, default=LONGEST_SPAN_SECONDS), "another deploy is in the step beside it"),
        (steps_from_mark(now), "the step that holds its mark has not ended yet"),
        (-steps_from_mark(now - tier.retention_seconds(settings)), _EXPIRED),
        key=lambda bound: bound[0],
    )
    return Spans(tier, int(at // step) * step, max(steps, 0) * step, limit)


def _sides(rows: Rows, spans: Spans, insights: bool) -> dict[str, tuple[Side, Side]]:
    if not len(rows):
        return {}
    names, classes = name_keys(rows, JOB_CLASS)
    steps = spans.seconds // spans.tier.step_seconds
    offsets = (rows.at - spans.before_end) // spans.tier.step_seconds
    # Three parts to a class: before the mark's own step, in it, and after it.
    parts = classes * 3 + np.sign(offsets) + 1
    by_step = group(rows, parts * steps + offsets % steps)
    sides = Side.split(group(rows, parts), by_step, steps, insights)
    empty = Side.empty(insights)
    return {
        name: (sides.get(3 * index, empty), sides.get(3 * index + 2, empty))
        for index, name in enumerate(names)
        if 3 * index in sides or 3 * index + 2 in sides
    }
