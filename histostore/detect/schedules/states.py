"""Each schedule's state, from its due times and their runs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from weakref import WeakKeyDictionary

from histostore.detect.schedules.results import DueTime, Schedule, SchedulesReport, State
from histostore.detect.schedules.timetable import Due, Job, jobs_of, timetable
from histostore.detect.schedules.unlogged import add_runs_from_rows
from histostore.query.formats import span
from histostore.query.results import instant, make, optional_instant
from histostore.storage.connection import Connection, batched
from histostore.storage.read.schedules import unpack
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.replies import load_json
from histostore.storage.schema.schedules import (
    RECENT_DUE_TIMES,
    SCHEDULE_RUNS,
    ScheduledRun,
    StoredSchedule,
)
from histostore.storage.schema.tables import DROPS, HOURS

DEFAULT_LIMIT_SECONDS = 300
# The start of a run takes two flushes to be seen.
_DELIVERY_SECONDS = 10
# A run that no worker lists by then has lost its worker.
_UNLISTED_SECONDS = 120
# Where only its end is known, an outage of Redis is taken to have lasted this long.
_OUTAGE_SECONDS = 60
# These are the last two attempts, which are enough to tell that all is well.
_FEW_EVENTS = 4
_CALM_SECONDS = 900

# For each reader: by what is stored of it, a schedule that was well, and until when that holds.
_calm: WeakKeyDictionary[Connection, dict[bytes, tuple[Schedule, float]]] = WeakKeyDictionary()


def read_schedules(snapshot: Snapshot) -> SchedulesReport:
    packed = snapshot.schedules.packed().values()
    declared = list(filter(None, map(unpack, packed)))
    schedules = _Judge(snapshot).judge(declared, SCHEDULE_RUNS.latest)
    schedules.sort(key=lambda each: (each.state != "missed", each.state != "failed", each.name))
    damaged = len(packed) - len(declared)
    warnings = (f"Schedules that are damaged and left out: {damaged:,}.",) if damaged else ()
    return SchedulesReport(at=instant(snapshot.now), schedules=tuple(schedules), warnings=warnings)


def current_states(snapshot: Snapshot) -> list[Schedule]:
    """For checks. One that is well is not read again until it is due, and `recent` is short."""
    now, earlier, calm = snapshot.now, _calm.get(snapshot.connection, {}), {}
    stale = {}
    for packed in snapshot.schedules.packed().values():
        if (kept := earlier.get(packed)) and kept[1] - _CALM_SECONDS <= now < kept[1]:
            calm[packed] = kept
        elif stored := unpack(packed):
            stale[packed] = stored
    judge, others, doubtful = _Judge(snapshot), [], []
    for packed, each in zip(stale, judge.judge(stale.values(), _FEW_EVENTS), strict=True):
        outcomes = [due.outcome for due in each.recent]
        if each._doubled or stale[packed].definition.has_several_senders:
            doubtful.append(stale[packed])
        elif each.state in ("ok", "new") and outcomes[:1] in ([], ["success"]):
            due_at = each.next_due_at.timestamp() if each.next_due_at else now
            calm[packed] = each, min(due_at, now + _CALM_SECONDS)
        elif each.state in ("ok", "running") and outcomes[1:] == ["success"]:
            others.append(each)
        else:
            doubtful.append(stale[packed])
    _calm[snapshot.connection] = calm
    others += judge.judge(doubtful, SCHEDULE_RUNS.latest)
    return others + [each for each, _ in calm.values()]


@dataclass
class _Record:
    stored: StoredSchedule
    limit_seconds: float
    jobs: list[Job]
    dues: list[Due]
    next_due_at: float | None
    # Earlier events were not read, or are no longer kept.
    logged_since: float


class _Judge:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._now = snapshot, snapshot.now

    def judge(self, declared: Iterable[StoredSchedule], count: int) -> list[Schedule]:
        """Read `count` events of each. A few at a time, or the garbage collector takes a third."""
        return [each for some in batched(declared, 50) for each in self._judge(some, count)]

    def _judge(self, declared: Sequence[StoredSchedule], count: int) -> list[Schedule]:
        names = [each.definition.name for each in declared]
        events = self._snapshot.latest_events(SCHEDULE_RUNS, names, count)
        records = [self._record(each, events[each.definition.name], count) for each in declared]
        empty = {
            each.stored.definition.job_class: dues
            for each in records
            if each.stored.definition.source == "schedule" and (dues := self._unlogged(each))
        }
        add_runs_from_rows(self._snapshot, empty)
        for job_class, dues in empty.items():
            for due, latest_start in dues:
                for run in self._running.get(job_class, ()):
                    if due.at - 1 <= run.started_at < latest_start:
                        due.jobs.append(Job(run, run))
        return [self._schedule(each) for each in records]

    def _record(
        self, stored: StoredSchedule, events: list[tuple[float, str]], count: int
    ) -> _Record:
        runs = []
        for at, text in events:
            try:
                runs.append(ScheduledRun.from_event(at, text, load_json))
            except (TypeError, ValueError):
                continue
        limit = self._snapshot.settings.alerts.limit("missed", stored.definition.name)
        # Turning the problem off does not change what happened.
        seconds = limit.value if 0 < limit.value < math.inf else DEFAULT_LIMIT_SECONDS
        jobs = jobs_of(runs)
        due_count = min(count // 2, RECENT_DUE_TIMES)
        logged_since = events[0][0] if len(events) >= count else 0
        dues, next_due_at = timetable(stored, jobs, self._now, seconds, due_count)
        if stored.definition.has_several_senders:
            for due in dues:  # the last job decides, and each entry's has to succeed
                due.jobs.sort(
                    key=lambda job: (_has_failed(job.last), job.last.outcome != "success")
                )
        return _Record(stored, seconds, jobs, dues, next_due_at, logged_since)

    def _unlogged(self, record: _Record) -> list[tuple[Due, float]]:
        """List the due times after the last logged run, whose row must not stand in for them."""
        after = max((job.last.ended_at for job in record.jobs), default=0)
        following = Due(record.next_due_at or math.inf)
        if not record.jobs:
            record.logged_since = self._snapshot.kept_since(HOURS)
        return [
            (due, min(due.at + record.limit_seconds, later.at))
            for due, later in pairwise([*record.dues, following])
            if not due.jobs and due.at > after
        ]

    def _schedule(self, record: _Record) -> Schedule:
        definition, dues = record.stored.definition, record.dues
        outcomes = [self._outcome(record, due) for due in dues]
        runs = [job.last for job in record.jobs] + [due.jobs[-1].last for due in dues if due.jobs]
        last_success_at = max((run.ended_at for run in runs if run.outcome == "success"), default=0)
        missed = self._missed(record, outcomes) or self._abandoned(record)
        failed = self._failed(record, last_success_at)
        known = [outcome for outcome in outcomes if outcome not in ("pending", "unknown")]
        state: State = "ok" if known else "new"
        if missed or failed:
            state = "missed" if missed else "failed"
        elif known and known[-1] in ("running", "retry"):
            state = "running"
        sent = (due for due in dues[::-1] if due.jobs and due.at < self._now - _DELIVERY_SECONDS)
        twice = [*takewhile(lambda due: len(due.jobs) > 1, sent)]
        return Schedule(
            name=definition.name,
            job_class=definition.job_class,
            queue=definition.queue,
            source=definition.source,
            schedule=definition.text,
            timezone=definition.timezone,
            state=state,
            last_due_at=instant(int(dues[-1].at)) if dues else None,
            last_success_at=optional_instant(int(last_success_at) or None),
            next_due_at=optional_instant(record.next_due_at and int(record.next_due_at)),
            recent=tuple(map(_due_time, reversed(dues), reversed(outcomes))),
            _trouble=missed or failed,
            _doubled=() if definition.has_several_senders else tuple(due.at for due in twice),
            _scheduler=record.stored.scheduler,
        )

    def _is_overdue(self, record: _Record, due: Due) -> bool:
        grace_seconds = min(record.limit_seconds, _DELIVERY_SECONDS)
        return self._now > due.at + record.limit_seconds + grace_seconds

    def _outcome(self, record: _Record, due: Due) -> str:
        if due.jobs:
            run = _deciding_run(due)
            return run.outcome or ("unknown" if self._is_lost(record, run) else "running")
        if not self._is_overdue(record, due):
            return "pending"
        is_unrecorded = self._may_be_unrecorded(due.at, due.at + _DELIVERY_SECONDS)
        return "unknown" if due.at < record.logged_since or is_unrecorded else "missed"

    def _missed(self, record: _Record, outcomes: list[str]) -> tuple[float, str] | None:
        """A run at a later due time ends the trouble."""
        dues = record.dues
        newest_first = zip(reversed(dues), reversed(outcomes), strict=True)
        streak = [*takewhile(lambda pair: not pair[0].jobs or pair[1] == "skipped", newest_first)]
        if not streak or streak[0][0].at < record.stored.since:
            return None
        if len(streak) == RECENT_DUE_TIMES and "unknown" not in outcomes:
            # It began before these, which for a frequent schedule are not even overdue.
            ran = (job.first.sent_at for job in record.jobs if job.last.outcome != "skipped")
            first = Due(min(dues[0].at, max([record.stored.since, *ran]) + dues[1].at - dues[0].at))
            verb = "been skipped" if "skipped" in outcomes else "not run"
            text = f"has {verb} for {span(self._now - first.at)}, though it was due"
            return (first.at, text) if self._is_overdue(record, first) else None
        streak = [(d, how) for d, how in streak if how != "unknown" and self._is_overdue(record, d)]
        if not streak:
            return None
        since, count = streak[-1][0].at, len(streak)
        verb = "was skipped" if streak[0][1] == "skipped" else "did not run"
        ago = span(self._now - since)
        if len(streak) == 1:
            return since, f"{verb} when it was due, {ago} ago"
        return since, f"{verb} at its last {count} due times, over {ago}"

    def _abandoned(self, record: _Record) -> tuple[float, str] | None:
        """RQ's cron can stop between a run and our reading of the next due time."""
        stored = record.stored
        if record.next_due_at is not None or not stored.due_times:
            return None
        since = max(stored.due_times[-1], self._running_until.get(stored.scheduler or "", 0))
        is_overdue = self._is_overdue(record, Due(since))
        return (since, "has no next due time, since its scheduler is gone") if is_overdue else None

    @cached_property
    def _running_until(self) -> dict[str, int]:
        return self._snapshot.schedules.running_until()

    def _failed(self, record: _Record, last_success_at: float) -> tuple[float, str] | None:
        sent = [due for due in record.dues if due.jobs]
        runs = [*map(_deciding_run, sent)]
        if record.stored.definition.has_several_senders:
            # Until its limit has passed, more jobs of the latest due time may start.
            whole = runs if sent and self._is_overdue(record, sent[-1]) else runs[:-1]
            last_success_at = max((r.ended_at for r in whole if r.outcome == "success"), default=0)
        bad = [
            run
            for run in runs
            if run.ended_at >= last_success_at and (_has_failed(run) or self._is_lost(record, run))
        ]
        if not bad:
            return None
        since, ago = bad[0].started_at, span(self._now - bad[-1].started_at)
        if bad[-1].outcome is None:
            return since, f"the run that started {ago} ago has vanished with its worker"
        if len(bad) == 1:
            return since, f"the run that was due {ago} ago failed"
        return since, f"{len(bad)} runs that were due have failed, the latest {ago} ago"

    def _is_lost(self, record: _Record, run: ScheduledRun) -> bool:
        return (
            run.outcome is None
            and run.is_listed
            and self._now > run.started_at + _UNLISTED_SECONDS
            and run.job_class not in self._running
            and not self._may_be_unrecorded(self._now - _UNLISTED_SECONDS, self._now)
        )

    @cached_property
    def _running(self) -> dict[str, list[ScheduledRun]]:
        """By class. A large pool lists only its oldest runs, but all its classes."""
        running: dict[str, list[ScheduledRun]] = {}
        for worker in self._snapshot.live.workers(self._now - _UNLISTED_SECONDS):
            running |= {name: [] for name in worker.busy_classes.keys() - running.keys()}
            for job_class, _, job_id, _, age_seconds, *_ in worker.running:
                run = ScheduledRun(worker.seen_at - age_seconds, None, job_id, None, None)
                running.setdefault(job_class, []).append(run)
        return running

    def _may_be_unrecorded(self, start: float, end: float) -> bool:
        return any(since <= end and start <= until for since, until in self._gaps)

    @cached_property
    def _gaps(self) -> list[tuple[float, float]]:
        """The latest outage of Redis, and the steps in which runs are known to be missing."""
        snapshot = self._snapshot
        began_at, ended_at = snapshot.live.outage(self._now)
        gaps = [(began_at or ended_at - _OUTAGE_SECONDS, ended_at)]
        until = self._now
        for tier in DROPS.tiers:
            kept_since = snapshot.kept_since(tier)
            rows = snapshot.read(DROPS, tier, kept_since, until)
            gaps += [(at, at + tier.step_seconds) for at in rows.at.tolist()]
            until = kept_since
        return gaps


def _has_failed(run: ScheduledRun) -> bool:
    return run.outcome == "failure" and not run.is_expected


def _deciding_run(due: Due) -> ScheduledRun:
    """Where several schedulers sent it, all but one of the jobs may find a lock taken."""
    for job in reversed(due.jobs):
        if job.last.outcome != "skipped":
            return job.last
    return due.jobs[-1].last


def _due_time(due: Due, outcome: str) -> DueTime:
    run = _deciding_run(due) if due.jobs else None
    seconds = run.seconds if run and outcome != "skipped" else None
    facts = {"outcome": outcome, "seconds": seconds, "job_id": run and run.job_id}
    return make(DueTime, facts, due_at=instant(int(due.at)))
