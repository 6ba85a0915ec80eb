"""`Metrics`, the query API: one method for each JSON route."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Literal

from histostore.detect.deploys.history import DeployHistory, compare
from histostore.detect.deploys.marks import as_deploy
from histostore.detect.deploys.results import CompareReport, VerdictsReport
from histostore.detect.period_report import PeriodReport, read_report
from histostore.detect.problems.report import read_problems
from histostore.detect.problems.results import ProblemsReport
from histostore.detect.schedules.results import SchedulesReport
from histostore.detect.schedules.states import read_schedules
from histostore.errors import NotFoundError, QueryError
from histostore.names import check_name
from histostore.prometheus import exposition
from histostore.query import results
from histostore.query.backlog import BacklogReport, read_backlog
from histostore.query.contents import read_contents
from histostore.query.errors import ErrorsReport, read_errors
from histostore.query.fleet import FleetReport, read_fleet
from histostore.query.incidents import Incident, IncidentsReport, read_incident, read_incidents
from histostore.query.jobs import read_job, read_jobs, read_queues, read_series
from histostore.query.now import NowReport, read_now
from histostore.query.profile import ProfileReport, read_profile
from histostore.query.restarts import RestartsReport, read_restarts
from histostore.query.runs import RunsReport, read_runs
from histostore.query.tenants import TenantsReport, read_tenants
from histostore.query.timeline import timelines
from histostore.query.window import (
    DAY_SECONDS,
    HOUR_SECONDS,
    WEEK_SECONDS,
    Instant,
    Period,
    Window,
    parse_instant,
    period_and_end,
    resolve,
)
from histostore.settings import LONGEST_RETENTION_SECONDS, Settings, for_reader
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.read.store import Store
from histostore.storage.write.marks import remove_marks
from histostore.storage.write.schedules import ScheduleWriter

if TYPE_CHECKING:
    from redis import Redis, RedisCluster


class Metrics:
    """Read-only queries over what the workers recorded. Safe to share among threads.

    The arguments, where given, replace those of `configure()` and the environment.

    Every `period` is a duration (``"8h"``, seconds or a timedelta) that finishes now, or at
    `end` (ISO 8601 text, epoch seconds or an aware datetime). `start` may stand for either. A
    wrong argument raises `QueryError` or `TypeError`; trouble with Redis raises `StoreError`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        client: Redis | RedisCluster | None = None,
        namespace: str | None = None,
    ) -> None:
        self._store = Store(for_reader(url=url, client=client, namespace=namespace))
        self._deploy_history = DeployHistory()
        self._is_frozen = False
        self._snapshot: Snapshot | None = None

    def snapshot(self) -> Metrics:
        """Return a `Metrics` whose queries all keep the time and the settings of its first."""
        frozen = copy.copy(self)
        frozen._is_frozen = True
        return frozen

    @property
    def settings(self) -> Settings:
        """The settings in force, with what the latest query learned from the store."""
        return (self._snapshot or self._store).settings

    def ping(self) -> None:
        """Raise `StoreError` unless Redis answers."""
        self._store.ping()

    def window(
        self,
        *,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
        default_seconds: float = HOUR_SECONDS,
    ) -> Window:
        """Return the steps that a query for this period would cover."""
        return self._open(period, start, end, default_seconds)[1]

    def contents(
        self, *, period: Period = None, start: Instant = None, end: Instant = None
    ) -> results.ContentsReport:
        """Say what the store holds: insights, retentions, queues and the latest writes."""
        return read_contents(*self._open(period, start, end))

    def now(self) -> NowReport:
        """Return the workers, their running jobs and each queue's backlog, as they are now."""
        return read_now(self._take())

    def backlog(
        self,
        *,
        queue: str | None = None,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
    ) -> BacklogReport:
        """Return each queue's depth, oldest age and busy share in each step."""
        queue = _filter(queue, "queue")
        return read_backlog(*self._open(period, start, end), queue)

    def problems(self) -> ProblemsReport:
        """Say what is wrong right now, worst first."""
        return read_problems(self._take())

    def schedules(self) -> SchedulesReport:
        """List the declared schedules, each with its state and its latest due times."""
        return read_schedules(self._take())

    def forget_schedule(self, name: str) -> None:
        """Remove a schedule that nothing declares any more; `LookupError` if there is none."""
        name, snapshot = check_name(name, "name"), self._take()
        if not ScheduleWriter(snapshot.connection, snapshot.settings.namespace).remove([name]):
            raise NotFoundError(f"There is no schedule named {name!r}")

    def incidents(
        self, *, period: Period = None, start: Instant = None, end: Instant = None
    ) -> IncidentsReport:
        """List the incidents of a period of up to 90 days, by default 24 hours, newest first."""
        return read_incidents(*self._span(period, start, end))

    def incident(self, id: str) -> Incident:
        """Return one incident; `LookupError` if there is none."""
        return read_incident(self._take(), check_name(id, "id").strip())

    def jobs(
        self,
        *,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
        q: str | None = None,
        queue: str | None = None,
    ) -> results.JobsReport:
        """Summarise each class whose name contains `q` in any case, most total time first."""
        q, queue = _filter(q, "q"), _filter(queue, "queue")
        return read_jobs(*self._open(period, start, end), q, queue)

    def queues(
        self, *, period: Period = None, start: Instant = None, end: Instant = None
    ) -> results.QueuesReport:
        """Summarise each queue, most total time first."""
        return read_queues(*self._open(period, start, end))

    def job(
        self,
        job_class: str,
        *,
        queue: str | None = None,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
    ) -> results.JobReport:
        """Return one class's summary, histogram and steps; all empty if it did not run."""
        job_class, queue = check_name(job_class, "job_class"), _filter(queue, "queue")
        return read_job(*self._open(period, start, end), job_class, queue)

    def series(
        self,
        *,
        queue: str | None = None,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
    ) -> results.SeriesReport:
        """Summarise each step that has runs, over all classes, oldest first."""
        queue = _filter(queue, "queue")
        return read_series(*self._open(period, start, end), queue)

    def errors(
        self,
        job_class: str | None = None,
        *,
        queue: str | None = None,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
    ) -> ErrorsReport:
        """Group the failures and retries by class, exception and place, most frequent first."""
        job_class, queue = _filter(job_class, "job_class"), _filter(queue, "queue")
        return read_errors(*self._open(period, start, end), job_class, queue)

    def profile(
        self,
        job_class: str,
        *,
        queue: str | None = None,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
    ) -> ProfileReport:
        """Say at which lines a class spends its time, largest first, from samples of its stacks."""
        job_class, queue = check_name(job_class, "job_class"), _filter(queue, "queue")
        return read_profile(*self._open(period, start, end), job_class, queue)

    def runs(
        self,
        job_class: str | None = None,
        *,
        job_id: object = None,
        queue: str | None = None,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
    ) -> RunsReport:
        """List the runs that are kept, newest first. An id is by default sought however old."""
        job_class, queue = _filter(job_class, "job_class"), _filter(queue, "queue")
        text = job_id.decode(errors="replace") if isinstance(job_id, bytes) else job_id
        wanted = _filter(None if text is None else str(text), "job_id")
        default = LONGEST_RETENTION_SECONDS if wanted else HOUR_SECONDS
        return read_runs(*self._open(period, start, end, default), job_class, queue, wanted)

    def tenants(
        self,
        job_class: str | None = None,
        *,
        queue: str | None = None,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
    ) -> TenantsReport:
        """List the heaviest tenants, most time first, and the rest as ``(other)``."""
        job_class, queue = _filter(job_class, "job_class"), _filter(queue, "queue")
        return read_tenants(*self._open(period, start, end), job_class, queue)

    def report(
        self, *, period: Period = None, start: Instant = None, end: Instant = None
    ) -> PeriodReport:
        """Set a period, by default a week, beside the one before it."""
        return read_report(*self._open(period, start, end, WEEK_SECONDS), self._deploy_history)

    def forget_deploy(self, label: str) -> int:
        """Remove the marks with exactly this label, and count them; `LookupError` for none."""
        label, snapshot = check_name(label, "label"), self._take()
        if not (count := remove_marks(snapshot.connection, snapshot.keys, label)):
            raise NotFoundError(f"There is no deploy labelled {label!r}")
        return count

    def deploys(
        self, *, period: Period = None, start: Instant = None, end: Instant = None
    ) -> results.DeploysReport:
        """List the deploy marks, oldest first. The period ``"all"`` takes every mark kept."""
        is_all = isinstance(period, str) and period.strip().lower() == "all"
        snapshot, window = self._open(None if is_all else period, None if is_all else start, end)
        if is_all:
            last = window.end if end else snapshot.now + DAY_SECONDS
            first = int(parse_instant(start, "start") or 0)
            window = Window(first, last, window.step_seconds, window.tier)
        marks = snapshot.deploys(window.start, window.end)
        return results.DeploysReport(deploys=tuple(map(as_deploy, marks)), **window.header())

    def compare(self, deploy: str | None = None, *, at: Instant = None) -> CompareReport:
        """Compare each class before and after a deploy; `LookupError` if there is none.

        `deploy` is a label or its prefix, by default the latest. `at` chooses among marks
        that share a label.
        """
        # An empty label is a variable that a pipeline forgot to set, not a wish for the latest.
        deploy = None if deploy is None else check_name(deploy, "deploy")
        at = parse_instant(at, "at")
        return compare(self._take(), deploy, at)

    def verdicts(
        self, *, q: str | None = None, job_class: str | None = None, end: Instant = None
    ) -> VerdictsReport:
        """List each deploy's verdict and changes, newest first, and say which still stand."""
        wanted = _filter(q, "q"), _filter(job_class, "job_class"), parse_instant(end, "end")
        return self._deploy_history.read(self._take(), *wanted)

    def fleet(
        self, *, period: Period = None, start: Instant = None, end: Instant = None
    ) -> FleetReport:
        """Return the workers' memory and CPU in each step; `LookupError` with insights off."""
        snapshot, window = self._open(period, start, end, DAY_SECONDS)
        if not snapshot.settings.insights:
            raise NotFoundError("Insights are off; set HISTOSTORE_INSIGHTS=true for the workers")
        return read_fleet(snapshot, window)

    def restarts(
        self, *, period: Period = None, start: Instant = None, end: Instant = None
    ) -> RestartsReport:
        """Return how often workers were replaced, and why."""
        return read_restarts(*self._open(period, start, end, DAY_SECONDS))

    def timelines(
        self,
        by: Literal["job_class", "queue"],
        names: Iterable[str],
        *,
        queue: str | None = None,
        period: Period = None,
        start: Instant = None,
        end: Instant = None,
    ) -> dict[str, dict[int, float]]:
        """Return each class's or queue's total seconds, by the epoch second of each step."""
        if by not in ("job_class", "queue"):
            raise QueryError(f"by must be job_class or queue, not {by!r}")
        if isinstance(names, str):
            raise QueryError(f"names must be a list of names, such as [{names!r}]")
        queue = _filter(queue, "queue")
        snapshot, window = self._open(period, start, end)
        lines = timelines(snapshot, window, by, names, queue)
        return {name: dict(zip(window.steps, line, strict=True)) for name, line in lines.items()}

    def prometheus(self) -> bytes:
        """Return the body of a scrape, in Prometheus's text format 0.0.4."""
        return exposition(self._take())

    def _for_checker(self) -> Metrics:
        frozen = self.snapshot()
        frozen._snapshot = replace(frozen._take(), saves_judgements=True)
        # A verdict that only this process remembers would never be saved.
        frozen._deploy_history = DeployHistory()
        return frozen

    def _take(self) -> Snapshot:
        snapshot = self._snapshot or self._store.snapshot()
        if self._is_frozen:
            self._snapshot = snapshot
        return snapshot

    def _span(
        self, period: Period, start: Instant, end: Instant
    ) -> tuple[Snapshot, float | None, float | None]:
        take = cache(self._take)  # called late, so that a mistake is named while Redis is down
        seconds, last = period_and_end(period, start, end, lambda: take().now)
        return take(), seconds, last

    def _open(
        self, period: Period, start: Instant, end: Instant, default: float = HOUR_SECONDS
    ) -> tuple[Snapshot, Window]:
        snapshot, seconds, last = self._span(period, start, end)
        return snapshot, resolve(snapshot.settings, seconds, last, default, snapshot.state)


def _filter(value: str | None, what: str) -> str | None:
    # A form sends a field that was left blank as an empty string.
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    return check_name(value, what)
