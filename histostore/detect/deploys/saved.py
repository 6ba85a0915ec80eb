"""Saving comparisons in the store, and reading them back."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import orjson

from histostore.detect import numbers
from histostore.detect.deploys.results import Change, CompareReport
from histostore.query.results import from_dict
from histostore.storage import verdicts
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.replies import load_json
from histostore.storage.verdicts import Mark

_CLASSES_IN_BRIEF = 50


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
    if store.saves_judgements:
        document = {**saved.report.to_dict(), "as_of": saved.as_of}
        verdicts.save(store, kind, mark, orjson.dumps(document))


def load(store: Snapshot, kind: verdicts.Kind, marks: Sequence[Mark]) -> dict[Mark, Saved]:
    found = {}
    for mark, text in verdicts.load(store, kind, marks):
        with suppress(LookupError, TypeError, ValueError):
            document = load_json(text)
            found[mark] = Saved(from_dict(CompareReport, document), float(document["as_of"]))
    return found
