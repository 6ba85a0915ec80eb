"""Saving comparisons in the store, and reading them back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

from histostore.detect import numbers
from histostore.detect.deploys.marks import Mark
from histostore.detect.deploys.results import Cause, Change, CompareReport, JobComparison, Notice
from histostore.query.errors import Frame
from histostore.query.profile import Place
from histostore.query.results import Deploy, Document, Summary, instant
from histostore.query.window import parse_instant
from histostore.storage import verdicts
from histostore.storage.read.snapshot import Snapshot

_CLASSES_IN_BRIEF = 50
_NESTED: dict[str, type[Document]] = {
    "deploy": Deploy,
    "together_with": Deploy,
    "jobs": JobComparison,
    "changes": Change,
    "notices": Notice,
    "error": Cause,
    "place": Place,
    "location": Frame,
    "via": Frame,
}
_INSTANTS = ("at", "start", "end", "before_end", "after_start", "began_at", "ended_at")

D = TypeVar("D", bound=Document)


class Saved(NamedTuple):
    report: CompareReport
    as_of: float


def in_brief(report: CompareReport, now: float) -> CompareReport:
    """Keep the classes that changed most, without the endings that later runs may yet undo."""

    def settled(_: CompareReport, change: Change) -> Change:
        is_recent = change.ended_at and now - change.ended_at.timestamp() < numbers.SPAN_SECONDS
        return replace(change, ended_at=None, ended_by=None) if is_recent else change

    return replace(
        report,
        jobs=tuple(job for job in report.jobs if job.changes)[:_CLASSES_IN_BRIEF],
        notices=report.notices[:_CLASSES_IN_BRIEF],
        appeared=(),
        vanished=(),
        not_run_since=report.not_run_since[: 4 * _CLASSES_IN_BRIEF],
    ).with_changes(settled)


def save(store: Snapshot, kind: verdicts.Kind, mark: Mark, saved: Saved) -> None:
    verdicts.save(store, kind, mark, {**saved.report.to_dict(), "as_of": saved.as_of})


def load(store: Snapshot, kind: verdicts.Kind, marks: Sequence[Mark]) -> dict[Mark, Saved]:
    parsed = zip(marks, map(_parse, verdicts.load(store, kind, marks)), strict=True)
    return {mark: saved for mark, saved in parsed if saved}


def _parse(document: Any) -> Saved | None:
    try:
        return Saved(_build(CompareReport, document), float(document["as_of"]))
    except (TypeError, ValueError, LookupError):
        return None


def _build(kind: type[D], document: dict[str, Any]) -> D:
    """Undo `to_dict`, leaving out fields that a later version added."""
    values = {}
    for name in (each.name for each in fields(kind) if each.name in document):
        value, nested = document[name], _NESTED.get(name)
        if kind is JobComparison and name in ("before", "after"):
            value = replace(_build(Summary, value), _insights="cpu_share" in value)
        elif name in _INSTANTS and value is not None:
            value = instant(parse_instant(value, name) or math.nan)
        elif isinstance(value, list):
            value = tuple(_build(nested, item) if nested else item for item in value)
        elif nested and value is not None:
            value = _build(nested, value)
        values[name] = value
    return kind(**values)
