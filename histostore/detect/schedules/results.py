"""What a query for the schedules returns."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from histostore.query.results import Document

State = Literal["missed", "failed", "running", "ok", "new"]


@dataclass(frozen=True, kw_only=True)
class DueTime(Document):
    """`outcome` is a run's own, or ``running``, ``pending``, ``missed`` or ``unknown``."""

    due_at: datetime
    outcome: str
    seconds: float | None
    job_id: str | None


@dataclass(frozen=True, kw_only=True)
class Schedule(Document):
    """`recent` has the newest first."""

    name: str
    job_class: str
    queue: str | None
    source: str
    schedule: str | None
    timezone: str | None
    state: State
    last_due_at: datetime | None
    last_success_at: datetime | None
    next_due_at: datetime | None
    recent: tuple[DueTime, ...]
    # When the trouble began and what it is, in a state that is a problem.
    _trouble: tuple[float, str] | None = field(default=None, repr=False)
    # Its latest due times that each had more than one job, newest first.
    _doubled: tuple[float, ...] = field(default=(), repr=False)
    _scheduler: str | None = field(default=None, repr=False)

    @property
    def trouble(self) -> str | None:
        return self._trouble and self._trouble[1]


@dataclass(frozen=True, kw_only=True)
class SchedulesReport(Document):
    """Worst first, then by name."""

    at: datetime
    schedules: tuple[Schedule, ...]
    warnings: tuple[str, ...] = ()
