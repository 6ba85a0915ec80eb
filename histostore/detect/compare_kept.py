"""Saving comparisons in the store, and reading them back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

from histostore.detect.compare_results import Cause, Change, CompareReport, JobComparison, Notice
from histostore.detect.compare_spans import Mark, spans_in
from histostore.query.errors import Frame
from histostore.query.results import Deploy, Document, Summary, instant
from histostore.query.window import parse_instant
from histostore.storage import verdicts
from histostore.storage.read.store import Store
from histostore.storage.schema.tables import MINUTES, TEN_MINUTES

_CLASSES_IN_BRIEF = 50
_NESTED: dict[str, type[Document]] = {
    "deploy": Deploy,
    "together_with": Deploy,
    "jobs": JobComparison,
    "changes": Change,
    "notices": Notice,
    "error": Cause,
    "location": Frame,
}
_INSTANTS = ("at", "start", "end", "before_end", "after_start")

D = TypeVar("D", bound=Document)


class Kept(NamedTuple):
    report: CompareReport
    as_of: float


def in_brief(report: CompareReport) -> CompareReport:
    return replace(
        report,
        jobs=tuple(job for job in report.jobs if job.changes)[:_CLASSES_IN_BRIEF],
        notices=report.notices[:_CLASSES_IN_BRIEF],
        appeared=(),
        vanished=(),
        not_run_since=(),
    )


def save(store: Store, mark: Mark, report: CompareReport, now: float) -> None:
    verdicts.save(store, "report", mark, {**report.to_dict(), "as_of": now})
    verdicts.save(store, "verdict", mark, {**in_brief(report).to_dict(), "as_of": now})


def load(
    store: Store, kind: verdicts.Kind, marks: Sequence[Mark], places: Sequence[int]
) -> list[Kept | None]:
    documents = verdicts.load(store, kind, [marks[place] for place in places])
    kept = map(_parse, documents)
    return [
        each if each and fits(each.report, marks, place) else None
        for each, place in zip(kept, places, strict=True)
    ]


def fits(report: CompareReport, marks: Sequence[Mark], place: int) -> bool:
    """Say whether the report's spans are whole, and no mark has since been put inside them."""
    tier = MINUTES if report.step_seconds == MINUTES.step_seconds else TEN_MINUTES
    spans = spans_in(tier, marks, place, now=marks[-1][0] + 1e6, oldest=0)
    times = (report.start, report.before_end, report.end)
    return (spans.start, spans.before_end, spans.end) == tuple(each.timestamp() for each in times)


def _parse(document: Any) -> Kept | None:
    try:
        return Kept(_build(CompareReport, document), float(document["as_of"]))
    except (TypeError, ValueError, LookupError):
        return None


def _build(kind: type[D], document: dict[str, Any]) -> D:
    """Undo `to_dict`, leaving out fields that a later version added."""
    values = {}
    for name in (each.name for each in fields(kind) if each.name in document):
        value, nested = document[name], _NESTED.get(name)
        if kind is JobComparison and name in ("before", "after"):
            value = _build(Summary, {**value, "_insights": "cpu_share" in value})
        elif name in _INSTANTS:
            value = instant(parse_instant(value, name) or math.nan)
        elif isinstance(value, list):
            value = tuple(_build(nested, item) if nested else item for item in value)
        elif nested and value is not None:
            value = _build(nested, value)
        values[name] = value
    return kind(**values)
