"""`Metrics`, the query API: one method for each JSON route."""

from __future__ import annotations

from typing import TYPE_CHECKING

from histostore.analysis.compare import compare
from histostore.analysis.compare_results import CompareReport
from histostore.analysis.fleet import FleetReport, read_fleet
from histostore.analysis.jobs import read_job, read_jobs, read_queues, read_series
from histostore.analysis.restarts import RestartsReport, read_restarts
from histostore.analysis.results import (
    Deploy,
    DeploysReport,
    JobReport,
    JobsReport,
    QueuesReport,
    SeriesReport,
    instant,
)
from histostore.analysis.window import DAY_SECONDS, Instant, Period, Window, parse_instant, resolve
from histostore.names import check_name
from histostore.settings import with_connection
from histostore.storage.store import Store

if TYPE_CHECKING:
    from redis import Redis, RedisCluster


class Metrics:
    """Read-only queries over what the workers recorded. Safe to share among threads.

    The arguments, where given, replace those of `configure()` and the environment.

    Every `period` is a duration (``"8h"``, seconds or a timedelta) that finishes now, or at
    `end` (ISO 8601 text, epoch seconds or an aware datetime). A wrong argument raises
    `ValueError` or `TypeError` before Redis is asked; trouble with Redis raises `StoreError`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        client: Redis | RedisCluster | None = None,
        namespace: str | None = None,
    ) -> None:
        self._store = Store(with_connection(url=url, client=client, namespace=namespace))

    def jobs(
        self,
        *,
        period: Period = None,
        end: Instant = None,
        q: str | None = None,
        queue: str | None = None,
    ) -> JobsReport:
        """Summarise each class whose name contains `q` in any case, most total time first."""
        window = self._window(period, end)
        return read_jobs(self._store, window, _filter(q, "q"), _filter(queue, "queue"))

    def queues(self, *, period: Period = None, end: Instant = None) -> QueuesReport:
        """Summarise each queue, most total time first."""
        return read_queues(self._store, self._window(period, end))

    def job(
        self,
        job_class: str,
        *,
        queue: str | None = None,
        period: Period = None,
        end: Instant = None,
    ) -> JobReport:
        """Return one class's summary, histogram and steps; all empty if it did not run."""
        window = self._window(period, end)
        job_class = check_name(job_class, "job_class")
        return read_job(self._store, window, job_class, _filter(queue, "queue"))

    def series(
        self, *, queue: str | None = None, period: Period = None, end: Instant = None
    ) -> SeriesReport:
        """Summarise each step that has runs, over all classes, oldest first."""
        return read_series(self._store, self._window(period, end), _filter(queue, "queue"))

    def deploys(self, *, period: Period = None, end: Instant = None) -> DeploysReport:
        """List the deploy marks, oldest first."""
        window = self._window(period, end)
        marks = self._store.deploys(window.start, window.end)
        deploys = tuple(Deploy(at=instant(at), label=label) for at, label in marks)
        return DeploysReport(deploys=deploys, **window.header())

    def compare(self, deploy: str | None = None, *, at: Instant = None) -> CompareReport:
        """Compare each class before and after a deploy; `LookupError` if there is none.

        `deploy` is a label or its prefix, by default the latest. `at` chooses among marks
        that share a label.
        """
        return compare(self._store, _filter(deploy, "deploy"), parse_instant(at, "at"))

    def fleet(self, *, period: Period = None, end: Instant = None) -> FleetReport:
        """Return the workers' memory and CPU in each step; `LookupError` with insights off."""
        return read_fleet(self._store, self._insights_window(period, end))

    def restarts(self, *, period: Period = None, end: Instant = None) -> RestartsReport:
        """Return how often workers were replaced, and why; `LookupError` with insights off."""
        return read_restarts(self._store, self._insights_window(period, end))

    def _window(self, period: Period, end: Instant) -> Window:
        return resolve(self._store.settings, period, end)

    def _insights_window(self, period: Period, end: Instant) -> Window:
        if not self._store.settings.insights:
            raise LookupError("Insights are off; set HISTOSTORE_INSIGHTS=true to turn them on")
        return resolve(self._store.settings, period, end, DAY_SECONDS)


def _filter(value: str | None, what: str) -> str | None:
    # A form sends a field that was left blank as an empty string.
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    return check_name(value, what)
