"""The incidents that checkers have written down, and when none was checking."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from histostore.errors import NotFoundError
from histostore.query.errors import Frame
from histostore.query.profile import Place
from histostore.query.results import Deploy, Document, from_dict, instant
from histostore.query.window import DAY_SECONDS
from histostore.storage.checks import CheckStore
from histostore.storage.connection import batched
from histostore.storage.read.snapshot import Snapshot

MAX_LISTED = 500

Ending = Literal["recovered", "replaced", "removed"]


@dataclass(frozen=True, kw_only=True)
class ErrorEvidence(Document):
    error_type: str | None
    location: Frame | None
    job_id: str | None = None
    message: str | None = None


@dataclass(frozen=True, kw_only=True)
class Evidence(Document):
    """Whichever of these are known."""

    error: ErrorEvidence | None = None
    stack: tuple[Frame, ...] | None = None
    worker: str | None = None
    deploy: Deploy | None = None
    place: Place | None = None

    def __post_init__(self) -> None:
        self._leave_out(*vars(self))


@dataclass(frozen=True, kw_only=True)
class Incident(Document):
    """`evidence` is as it was first seen. `symptoms` are the first other problems of its cause."""

    id: str
    kind: str
    subject: str
    queues: tuple[str, ...]
    job_classes: tuple[str, ...]
    text: str
    symptoms: tuple[str, ...] = ()
    evidence: Evidence
    began_at: datetime
    ended_at: datetime | None = None
    ending: Ending | None = None


@dataclass(frozen=True, kw_only=True)
class Span(Document):
    start: datetime
    end: datetime


@dataclass(frozen=True, kw_only=True)
class IncidentsReport(Document):
    """Those that overlap the window, newest first. `unchecked` has the oldest first."""

    start: datetime
    end: datetime
    incidents: tuple[Incident, ...]
    unchecked: tuple[Span, ...]
    last_check_at: datetime | None
    warnings: tuple[str, ...] = ()


def read_incidents(snapshot: Snapshot, seconds: float | None, end: float | None) -> IncidentsReport:
    end = end or snapshot.now
    start, store = end - (seconds or DAY_SECONDS), snapshot.checks
    found: list[Incident] = []
    for ids in batched(store.incident_ids(ended_from=start), MAX_LISTED):
        if len(found) <= MAX_LISTED:
            found += (each for each in _incidents(store, ids) if each.began_at.timestamp() <= end)
    found.sort(key=lambda each: (each.began_at, each.id), reverse=True)
    state = store.load("state")
    gaps = [*store.unchecked(ended_from=start)]
    if state.get("next_check_by", 0) < snapshot.now:
        gaps.append((state.get("checked_at", 0), snapshot.now))
    clipped = ((int(max(since, start)), int(min(until, end))) for since, until in gaps)
    return IncidentsReport(
        start=instant(int(start)),
        end=instant(int(end)),
        incidents=tuple(found[:MAX_LISTED]),
        unchecked=tuple(Span(start=instant(a), end=instant(b)) for a, b in clipped if a < b),
        last_check_at=instant(int(state["checked_at"])) if "checked_at" in state else None,
        warnings=(f"Only the latest {MAX_LISTED} are listed; ask for a shorter period.",)
        * (len(found) > MAX_LISTED),
    )


def read_incident(snapshot: Snapshot, incident_id: str) -> Incident:
    for found in _incidents(snapshot.checks, [incident_id]):
        return found
    raise NotFoundError("There is no such incident. They are kept for 90 days.")


def _incidents(store: CheckStore, ids: list[str]) -> Iterator[Incident]:
    for document in store.incidents(ids):
        with suppress(ValueError):
            yield from_dict(Incident, document)
