"""Declared schedules, and the runs that they caused."""

import json
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from histostore.storage.schema.tables import Event, Stream

MAX_SCHEDULES = 5000
RECENT_DUE_TIMES = 30
# Longer than a year, so that a yearly job is not forgotten between its runs.
KEPT_SECONDS = 400 * 86_400

# Named by schedule. An attempt has one event when it starts, and one when it ends.
SCHEDULE_RUNS = Stream("sr", keep=KEPT_SECONDS, latest=100)


class Definition(NamedTuple):
    """Its due times follow from `cron`, or from `interval_seconds`, or are stored beside it."""

    name: str
    job_class: str
    queue: str | None
    source: str
    text: str | None
    timezone: str | None
    cron: str | None = None
    interval_seconds: float | None = None
    starts_at: float | None = None
    ends_at: float | None = None
    # If so, more than one job at a due time is no mistake.
    has_several_senders: bool = False


class StoredSchedule(NamedTuple):
    definition: Definition
    # Its kind and which one of that kind, as in "celery-beat:shop". None for cron text.
    scheduler: str | None
    # When it was first declared in this form. Nothing before that can be missed.
    since: float
    due_times: tuple[int, ...] = ()

    def pack(self) -> str:
        gaps = [later - earlier for earlier, later in pairwise((0, *self.due_times))]
        return json.dumps([*self[:3], gaps], separators=(",", ":"))

    @classmethod
    def unpack(cls, packed: bytes) -> "StoredSchedule":
        definition, scheduler, since, gaps = json.loads(packed)
        return cls(Definition(*definition), scheduler, float(since), tuple(accumulate(gaps)))


class ScheduledRun(NamedTuple):
    """One attempt. It has no outcome while it runs."""

    started_at: float
    wait_seconds: float | None
    job_id: str | None
    outcome: str | None
    seconds: float | None
    is_expected: bool = False
    # Whether its worker lists what it runs, so that an absence from those lists means something.
    is_listed: bool = False
    job_class: str = ""

    @property
    def sent_at(self) -> float:
        return self.started_at - (self.wait_seconds or 0)

    @property
    def ended_at(self) -> float:
        return self.started_at + (self.seconds or 0)

    def to_event(self, schedule: str) -> Event:
        text = json.dumps(self, separators=(",", ":"))
        return Event(SCHEDULE_RUNS, self.ended_at, text, name=schedule)

    @classmethod
    def from_event(cls, at: float, text: str, loads: Any = json.loads) -> "ScheduledRun":
        """The event's own time is by Redis's clock, and that in its text by its host's."""
        _, wait_seconds, job_id, outcome, seconds, *more = loads(text)
        return cls(at - (seconds or 0), wait_seconds, job_id, outcome, seconds, *more)
