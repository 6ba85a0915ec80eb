"""Worker restarts: counts by reason, the latest ones, and the jobs that were running in crashes."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from histostore.query.now import Worker, read_vanished
from histostore.query.results import Document, Report, instant, make
from histostore.query.window import Window
from histostore.reasons import RESTART_REASONS
from histostore.storage.read.rows import Rows
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema import fleet_tables as tables
from histostore.storage.schema.fleet_tables import RestartEvent, Suspect
from histostore.storage.schema.tables import Stream

RECENT_OF_EACH_KIND = 50


@dataclass(frozen=True, kw_only=True)
class RestartCount(Document):
    supervisor: str
    queue_group: str
    reason: str
    count: int


@dataclass(frozen=True, kw_only=True)
class RestartPoint(Document):
    at: datetime
    memory: int
    max_jobs: int
    max_time: int
    timeout: int
    lost_connection: int
    crashed: int
    stop_timeout: int = 0


@dataclass(frozen=True, kw_only=True)
class MemorySuspect(Document):
    """A class that explains the memory of ``count`` restarted workers of one supervisor.

    With the cause ``leak``, ``memory_bytes`` is the most that it kept in one worker. With ``peak``,
    it is the highest that one run took a worker.
    """

    supervisor: str
    job_class: str
    cause: str
    count: int
    memory_bytes: int


@dataclass(frozen=True, kw_only=True)
class Restart(Document):
    """``job_class`` is None if the worker was idle, or ran several classes: see ``running``."""

    at: datetime
    supervisor: str
    queue_group: str
    reason: str
    job_class: str | None
    running: tuple[str, ...]
    signal: str | None
    memory_bytes: int | None
    worker: str | None = None
    suspect: MemorySuspect | None = None


@dataclass(frozen=True, kw_only=True)
class Killer(Document):
    """A job class, and how many workers crashed while they ran it."""

    job_class: str
    count: int


@dataclass(frozen=True, kw_only=True)
class RestartsReport(Report):
    """``recent`` has the newest first, and the counts the largest."""

    counts: tuple[RestartCount, ...]
    points: tuple[RestartPoint, ...]
    recent: tuple[Restart, ...]
    killers: tuple[Killer, ...]
    vanished: tuple[Worker, ...]
    suspects: tuple[MemorySuspect, ...] = ()
    heap_not_measured: tuple[str, ...] = ()


def read_restarts(snapshot: Snapshot, window: Window) -> RestartsReport:
    restarts = window.read(snapshot, tables.RESTARTS)
    killers = window.read(snapshot, tables.KILLERS)
    suspects = window.read(snapshot, tables.SUSPECTS)
    warnings = [*restarts.warnings, *killers.warnings, *suspects.warnings]
    events = _latest_events(snapshot, tables.CRASH_EVENTS, window, warnings)
    events += _latest_events(snapshot, tables.RECYCLE_EVENTS, window, warnings)
    events.sort(key=lambda event: -event.at)
    by_restart = _suspects_since(snapshot, events[-1].at, window) if events else {}
    obstacles = snapshot.events(tables.HEAP_OBSTACLE_EVENTS, window.start, window.last_instant)
    return RestartsReport(
        **window.header(warnings),
        counts=tuple(
            RestartCount(supervisor=supervisor, queue_group=queue_group, reason=reason, count=count)
            for (supervisor, queue_group, reason), count in _ranked(restarts)
        ),
        points=_points(restarts, window),
        vanished=read_vanished(snapshot, window.start, window.last_instant),
        recent=tuple(_restart(each, each.suspect or by_restart.get(each.id)) for each in events),
        suspects=_suspects(suspects),
        heap_not_measured=tuple(sorted({reason for _, reason in obstacles})),
        killers=tuple(Killer(job_class=name, count=count) for (name,), count in _ranked(killers)),
    )


def _ranked(rows: Rows) -> list[tuple[tuple[str, ...], int]]:
    counts = np.bincount(rows.series, rows.column("count"), len(rows.names)).astype(np.int64)
    return sorted(zip(rows.names, counts.tolist(), strict=True), key=lambda p: (-p[1], p[0]))


def _suspects(rows: Rows) -> tuple[MemorySuspect, ...]:
    most_bytes = np.zeros(len(rows.names), np.int64)
    np.maximum.at(most_bytes, rows.series, rows.column("most_bytes"))
    sizes = dict(zip(rows.names, most_bytes.tolist(), strict=True))
    return tuple(
        _suspect(names[0], Suspect(names[1], names[2], sizes[names]), count)
        for names, count in _ranked(rows)
    )


def _suspect(supervisor: str, suspect: Suspect, count: int) -> MemorySuspect:
    job_class, cause, size = suspect
    return MemorySuspect(
        supervisor=supervisor, job_class=job_class, cause=cause, count=count, memory_bytes=size
    )


def _suspects_since(snapshot: Snapshot, start: float, window: Window) -> dict[str, Suspect]:
    """Read the suspects that released workers stored beside their restarts."""
    suspects = {}
    for _, text in snapshot.events(tables.SUSPECT_EVENTS, start, window.last_instant):
        with suppress(ValueError, TypeError):
            restart_id, suspect = Suspect.parse(text)
            suspects[restart_id] = suspect
    return suspects


def _points(rows: Rows, window: Window) -> tuple[RestartPoint, ...]:
    counts = {at: dict.fromkeys(RESTART_REASONS, 0) for at in window.steps}
    step_at = rows.at - (rows.at - window.start) % window.step_seconds
    for series, at, count in np.column_stack([rows.series, step_at, rows.column("count")]).tolist():
        if (reason := rows.names[series][2]) in RESTART_REASONS:
            counts[at][reason] += count
    return tuple(make(RestartPoint, own, at=instant(at)) for at, own in counts.items())


def _latest_events(
    snapshot: Snapshot, stream: Stream, window: Window, warnings: list[str]
) -> list[RestartEvent]:
    events = []
    for at, text in snapshot.events(stream, window.start, window.last_instant, RECENT_OF_EACH_KIND):
        try:
            events.append(RestartEvent.parse(at, text))
        except (ValueError, TypeError):
            warnings.append("A recent restart is damaged in Redis and is left out of the list.")
    return events


def _restart(event: RestartEvent, suspect: Suspect | None) -> Restart:
    return Restart(
        at=instant(int(event.at)),
        supervisor=event.supervisor,
        queue_group=event.queue_group,
        reason=event.reason,
        job_class=event.job_class,
        running=event.running,
        signal=event.signal,
        memory_bytes=event.memory_bytes,
        worker=event.worker,
        suspect=suspect and _suspect(event.supervisor, suspect, 1),
    )
