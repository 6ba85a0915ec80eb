"""Pairs a schedule's due times with its runs."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from histostore import cron
from histostore.storage.schema.schedules import MAX_SCHEDULES, ScheduledRun, StoredSchedule

# How early a scheduler whose clock is fast may send, and how far apart two may send the same.
_CLOCK_SKEW_SECONDS = 30
_SAME_SENDING_SECONDS = 60
# The two events of an attempt may be dated by different processes.
_SAME_START_SECONDS = 1

_known_times: dict[tuple[str, str, int], list[float]] = {}


@dataclass(slots=True)
class Job:
    """What one sending caused. `last` is its latest attempt."""

    first: ScheduledRun
    last: ScheduledRun


@dataclass(slots=True)
class Due:
    at: float
    jobs: list[Job] = field(default_factory=list)


def jobs_of(runs: Iterable[ScheduledRun]) -> list[Job]:
    """Join the two events of each attempt, and each retry to the attempt before it."""
    starts: list[ScheduledRun] = []  # those that have no end yet
    ends: list[ScheduledRun] = []
    for run in runs:
        for start in reversed(starts):
            is_near = abs(start.started_at - run.started_at) < _SAME_START_SECONDS
            if is_near and start.job_id == run.job_id:
                starts.remove(start)
                break
        (ends if run.outcome else starts).append(run)
    jobs: list[Job] = []
    retrying: dict[str | None, Job] = {}
    for run in sorted(ends + starts, key=lambda each: each.started_at):
        if (job := retrying.pop(run.job_id, None)) is None:
            jobs.append(job := Job(run, run))
        job.last = run
        if run.outcome == "retry" and run.job_id is not None:
            retrying[run.job_id] = job
    return sorted(jobs, key=lambda job: job.first.sent_at)


def timetable(
    stored: StoredSchedule, jobs: Sequence[Job], now: float, limit_seconds: float, count: int
) -> tuple[list[Due], float | None]:
    """Return the latest `count` due times with their jobs, oldest first, and the next due time."""
    instants = _due_times(stored, jobs, now, count)
    dues = [Due(at) for at in instants]
    extra = []
    for job in jobs:
        sent_at = job.first.sent_at
        place = bisect_right(instants, sent_at)
        gap = instants[place] - instants[place - 1] if 0 < place < len(dues) else math.inf
        if place < len(dues) and instants[place] - sent_at <= min(_CLOCK_SKEW_SECONDS, gap / 10):
            place += 1
        due = dues[place - 1] if place else None
        if stored.scheduler is None:
            # Nothing tells these from runs by hand, but their time.
            if due is not None and sent_at - due.at <= limit_seconds:
                due.jobs.append(job)
        elif due is None or (
            due.jobs and sent_at - due.jobs[0].first.sent_at > min(_SAME_SENDING_SECONDS, gap / 2)
        ):
            extra.append(Due(sent_at, [job]))  # as when it fires at start-up, or has been edited
        else:
            due.jobs.append(job)
    past = [due for due in dues if due.jobs or stored.since <= due.at <= now]
    ahead = (due.at for due in dues if due.at > now and not due.jobs)
    return sorted(past + extra, key=lambda due: due.at)[-count:], next(ahead, None)


def _due_times(
    stored: StoredSchedule, jobs: Sequence[Job], now: float, count: int
) -> Sequence[float]:
    definition = stored.definition
    if definition.cron:
        return _cron_times(definition.cron, definition.timezone or "UTC", now, count)
    if not (interval := definition.interval_seconds):
        return stored.due_times
    # An interval counts from its last send. A scheduler that forgets that does miss runs.
    instants: list[float] = []
    last = max(stored.since, (definition.starts_at or 0) - interval)
    sends = [job.first.sent_at for job in jobs if job.first.sent_at > last]
    for until in (*sends, max(now, last) + interval):
        passed = math.floor((until - last) / interval + (0.1 if until in sends else 1e-9))
        first = max(passed - count, 1)
        instants += [min(last + n * interval, until) for n in range(first, passed + 1)]
        last = until
    return [at for at in instants if at < (definition.ends_at or math.inf)]


def _cron_times(text: str, timezone: str, now: float, count: int) -> list[float]:
    """Return `count` past due times and two more. They hold until the first of those has passed."""
    times = _known_times.get((text, timezone, count), [])
    if bisect_right(times, now) != len(times) - 2:
        past = islice(cron.due_times(text, timezone, now, reverse=True), count)
        times = sorted([*past, *islice(cron.due_times(text, timezone, now), 2)])
        if len(_known_times) > MAX_SCHEDULES:
            _known_times.clear()
        _known_times[text, timezone, count] = times
    return times
