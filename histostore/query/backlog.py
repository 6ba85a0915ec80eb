"""Each queue's depth, oldest age and busy share, step by step."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

import numpy as np

from histostore.query.results import Document, Report, instant
from histostore.query.window import Window
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.live import BACKLOG


@dataclass(frozen=True, kw_only=True)
class BacklogPoint(Document):
    """The step's greatest depth and age, and its mean share of busy slots."""

    at: datetime
    depth: int
    oldest_age_seconds: float | None
    busy_share: float | None


@dataclass(frozen=True, kw_only=True)
class QueueBacklog(Document):
    """A step in which nobody measured the queue has no point."""

    queue: str
    points: tuple[BacklogPoint, ...]


@dataclass(frozen=True, kw_only=True)
class BacklogReport(Report):
    queues: tuple[QueueBacklog, ...]


def read_backlog(snapshot: Snapshot, window: Window, queue: str | None) -> BacklogReport:
    rows = window.read(snapshot, BACKLOG, lambda names: queue in (None, names[0]))
    step_at = rows.at - (rows.at - window.start) % window.step_seconds
    starts = np.flatnonzero(np.diff(step_at, prepend=-1) | np.diff(rows.series, prepend=-1))
    merged = [
        (np.maximum if field.merge == "max" else np.add).reduceat(rows.column(field.name), starts)
        for field in BACKLOG.fields
    ]
    points: list[list[BacklogPoint]] = [[] for _ in rows.names]
    columns = [column.tolist() for column in (rows.series[starts], step_at[starts], *merged)]
    for series, at, depth, age_ms, busy, slots in zip(*columns, strict=True):
        points[series].append(
            BacklogPoint(
                at=instant(at),
                depth=depth - 1,
                oldest_age_seconds=(age_ms - 1) / 1000 if age_ms else None,
                busy_share=round(busy / slots, 4) if slots else None,
            )
        )
    queues = tuple(
        QueueBacklog(queue=name, points=tuple(own))
        for (name,), own in zip(rows.names, points, strict=True)
    )
    return BacklogReport(queues=queues, **window.header(rows.problems))
