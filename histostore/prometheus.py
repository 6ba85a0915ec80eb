"""The whole fleet's figures in Prometheus's text format, read from the running totals."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from histostore.buckets import BUCKET_COUNT, FAST_BUCKETS, FINE_EDGES_SECONDS, SLOW_BUCKETS
from histostore.detect.problems.report import read_problems
from histostore.detect.schedules.results import State
from histostore.detect.schedules.states import current_states
from histostore.query.backlog import RECENT_SECONDS, read_backlog
from histostore.query.fleet import latest_usage
from histostore.query.now import read_now
from histostore.query.summaries import group
from histostore.query.window import resolve
from histostore.storage.read.counters import read_counters
from histostore.storage.read.index import Names
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.fleet_tables import RESTARTS
from histostore.storage.schema.job_tables import ERRORS, EXPECTED, SKIPS, SLOW, WAITS
from histostore.storage.schema.tables import DROPS, JOBS, MINUTES

# Every Prometheus reads this version, and our names need nothing newer.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PEAK_WINDOW_SECONDS = 600

_JOB_LABELS = ("job_class", "queue")
_BOUNDS = (*map(str, FINE_EDGES_SECONDS[FAST_BUCKETS[-1] :]), "+Inf")

Totals = Sequence[tuple[Names, Mapping[str, int]]]


def exposition(snapshot: Snapshot) -> tuple[bytes, str]:
    """Return the body of a scrape and its content type."""
    return generate_latest(_Scrape(snapshot)), CONTENT_TYPE


@dataclass(frozen=True)
class _Scrape(Collector):
    snapshot: Snapshot

    def collect(self) -> Iterable[Metric]:
        jobs = read_counters(self.snapshot, JOBS)
        families = [
            *_runs(jobs, dict(read_counters(self.snapshot, SLOW, shown=dict(jobs)))),
            _last_successes(self.snapshot),
            _skips(self.snapshot, jobs),
            *_errors(self.snapshot),
            _expected(self.snapshot),
            *_problems(self.snapshot),
            *_schedules(self.snapshot),
            _waits(self.snapshot),
            *_now(self.snapshot),
            _restarts(self.snapshot),
            *_housekeeping(self.snapshot),
        ]
        if self.snapshot.settings.insights:
            families += [*_job_cost(self.snapshot, jobs), *_workers(self.snapshot)]
        return [family for family in families if family.samples]


def _runs(jobs: Totals, slow: Mapping[Names, Mapping[str, int]]) -> Iterator[Metric]:
    attempts = CounterMetricFamily(
        "histostore_jobs", "Attempts that ended, by outcome.", labels=(*_JOB_LABELS, "outcome")
    )
    durations = HistogramMetricFamily(
        "histostore_job_duration_seconds", "Run time of successful attempts.", labels=_JOB_LABELS
    )
    for names, total in jobs:
        counts = list(accumulate(total[f"bucket_{bucket}"] for bucket in range(BUCKET_COUNT)))
        # All three from the start: rate() cannot see the step from no series to one failure.
        attempts.add_metric((*names, "success"), counts[-1])
        attempts.add_metric((*names, "failure"), total["failures"])
        attempts.add_metric((*names, "retry"), total["retries"])
        # Every class has all bounds, or a sum by "le" would be wrong.
        own = slow.get(names, {})
        longer = accumulate(own.get(f"bucket_{n}", 0) for n in range(len(SLOW_BUCKETS) - 1))
        counts[-1:-1] = [min(counts[-2] + count, counts[-1]) for count in longer]
        buckets = list(zip(_BOUNDS, counts, strict=True))
        durations.add_metric(names, buckets, total["total_us"] / 1e6)
    yield attempts
    yield durations
    yield _summary(jobs, "wait", "Time from when a job was due until it started.")


def _skips(snapshot: Snapshot, jobs: Totals) -> Metric:
    """Not an outcome of ``histostore_jobs``, whose sum people divide by."""
    family = CounterMetricFamily(
        "histostore_skipped_jobs", "Jobs that were dropped before they ran.", labels=_JOB_LABELS
    )
    skipped = {names: 0 for names, _ in jobs}
    skipped |= {
        names: total["skipped"] for names, total in read_counters(snapshot, SKIPS, shown=skipped)
    }
    for names, count in skipped.items():
        family.add_metric(names, count)
    return family


def _last_successes(snapshot: Snapshot) -> Metric:
    values = [((name,), last.success_at) for name, last in sorted(snapshot.runs.last().items())]
    name = "histostore_job_last_success_timestamp_seconds"
    return _gauge(name, "When the class last succeeded.", ("job_class",), values)


def _errors(snapshot: Snapshot) -> Iterator[Metric]:
    labels = (*_JOB_LABELS, "error_type")
    counts = CounterMetricFamily(
        "histostore_job_errors",
        "Failures and retries, by the type of the exception.",
        labels=labels,
    )
    seconds = CounterMetricFamily(
        "histostore_job_failed_seconds", "Run time of those failures and retries.", labels=labels
    )
    for (*names, error_type), total in read_counters(snapshot, ERRORS, label_count=3):
        counts.add_metric((*names, error_type or "(unknown)"), total["count"])
        seconds.add_metric((*names, error_type or "(unknown)"), total["run_us"] / 1e6)
    yield counts
    yield seconds


def _expected(snapshot: Snapshot) -> Metric:
    family = CounterMetricFamily(
        "histostore_job_expected",
        "Those of the failures and retries that the application expects.",
        labels=(*_JOB_LABELS, "outcome"),
    )
    for names, total in read_counters(snapshot, EXPECTED):
        family.add_metric((*names, "failure"), total["failures"])
        family.add_metric((*names, "retry"), total["retries"])
    return family


def _problems(snapshot: Snapshot) -> Iterator[Metric]:
    report, labels = read_problems(snapshot), ("kind", "subject")
    # Workers come and go, so their names would make series without end. Their queues stand in.
    by_labels: dict[tuple[str, str], bool] = {}
    for each in report.problems:
        key = each.kind, ",".join(each.queues) if each.kind == "worker" else each.subject
        by_labels[key] = by_labels.get(key, True) and bool(each.muted_until)
    listed = [(key, 1) for key in by_labels]
    muted = [(key, 1) for key, is_muted in by_labels.items() if is_muted]
    yield _gauge("histostore_problem", "1 for as long as the problem lasts.", labels, listed)
    yield _gauge("histostore_problem_muted", "1 while that problem is muted.", labels, muted)
    meaning = "0 when the absence of problems tells nothing."
    yield _gauge("histostore_has_recent_data", meaning, (), [((), int(report.has_recent_data))])
    checked_at = snapshot.checks.load("state").get("checked_at")
    meaning = "When a checker last wrote down the incidents."
    yield _gauge("histostore_last_check_timestamp_seconds", meaning, (), [((), checked_at)])


def _schedules(snapshot: Snapshot) -> Iterator[Metric]:
    labels = ("schedule", "job_class")
    states = GaugeMetricFamily(
        "histostore_schedule_state",
        "1 for the state that a schedule is in.",
        labels=(*labels, "state"),
    )
    successes = GaugeMetricFamily(
        "histostore_schedule_last_success_timestamp_seconds",
        "When one of its runs last succeeded.",
        labels=labels,
    )
    for each in current_states(snapshot):
        for state in get_args(State):
            states.add_metric((each.name, each.job_class, state), int(state == each.state))
        if each.last_success_at:
            successes.add_metric((each.name, each.job_class), each.last_success_at.timestamp())
    yield states
    yield successes


def _waits(snapshot: Snapshot) -> Metric:
    family = HistogramMetricFamily(
        "histostore_queue_wait_seconds",
        "Time from when a job was due until it started.",
        labels=("queue",),
    )
    for names, total in read_counters(snapshot, WAITS):
        counts = list(accumulate(total[f"bucket_{n}"] for n in range(SLOW_BUCKETS.stop)))
        # Waits are measured between two hosts' clocks, so bounds under 20 ms would say little.
        buckets = list(zip(_BOUNDS, counts[FAST_BUCKETS[-1] :], strict=True))
        family.add_metric(names, buckets, total["total_us"] / 1e6)
    return family


def _summary(jobs: Totals, figure: str, meaning: str) -> Metric:
    family = SummaryMetricFamily(f"histostore_job_{figure}_seconds", meaning, labels=_JOB_LABELS)
    for names, total in jobs:
        if measured_runs := total[f"{figure}_count"]:
            family.add_metric(names, measured_runs, total[f"{figure}_us"] / 1e6)
    return family


def _now(snapshot: Snapshot) -> Iterator[Metric]:
    report = read_now(snapshot)
    for figure, name, meaning in (
        ("depth", "depth", "Jobs that are due and have not started."),
        ("scheduled", "scheduled", "Jobs that are due later."),
        ("oldest_age_seconds", "oldest_age_seconds", "How long the oldest due job has waited."),
        ("stranded", "stranded", "Jobs that a dead worker had taken and not started."),
        ("workers", "workers", "Live workers that serve the queue."),
        ("slots", "slots", "Runs that those workers can hold at once."),
        ("busy", "busy_slots", "Runs that those workers hold, of whichever queue."),
    ):
        # An autoscaler must not act on a depth that nobody measures any more.
        is_measured = figure in ("depth", "scheduled", "oldest_age_seconds", "stranded")
        queues = [each for each in report.queues if not (is_measured and each.is_stale)]
        values = [((each.queue,), getattr(each, figure)) for each in queues]
        yield _gauge(f"histostore_queue_{name}", meaning, ("queue",), values)
    recent = resolve(snapshot.settings, None, None, RECENT_SECONDS, snapshot.state)
    fresh = {each.queue for each in report.queues if not each.is_stale}
    needs = [each for each in read_backlog(snapshot, recent, None).queues if each.queue in fresh]
    yield _gauge(
        "histostore_queue_slots_needed",
        "Slots that the work which arrived in the last five minutes would keep busy.",
        ("queue",),
        [((each.queue,), each.slots_needed) for each in needs],
    )
    yield _gauge(
        "histostore_queue_measured_timestamp_seconds",
        "When the queue's depth and age were last measured.",
        ("queue",),
        [((q.queue,), q.measured_at.timestamp()) for q in report.queues if q.measured_at],
    )
    alive = [worker for worker in report.workers if worker.state == "alive"]
    for name, meaning, counts in (
        ("slots", "Runs that the live workers can hold at once.", [each.slots for each in alive]),
        ("busy_slots", "Runs that the live workers hold.", [each.busy for each in alive]),
    ):
        total = sum(filter(None, counts)) if report.queues and None not in counts else None
        yield _gauge(f"histostore_fleet_{name}", meaning, (), [((), total)])
    states = Counter(worker.state for worker in report.workers)
    yield _gauge(
        "histostore_live_workers",
        "Workers that report their status, by state.",
        ("state",),
        [((state,), states[state]) for state in ("alive", "silent") if report.queues or states],
    )
    ages = {run.job_class: run.age_seconds for run in reversed(report.running)}
    yield _gauge(
        "histostore_oldest_running_job_age_seconds",
        "How long the class's oldest running job has run.",
        ("job_class",),
        [((job_class,), age) for job_class, age in ages.items()],
    )


def _housekeeping(snapshot: Snapshot) -> Iterator[Metric]:
    yield CounterMetricFamily(
        "histostore_dropped_runs",
        "Runs that workers discarded because they could not write them to Redis.",
        sum(total["runs"] for _, total in read_counters(snapshot, DROPS, shown=[()])),
    )
    yield _gauge(
        "histostore_last_deploy_timestamp_seconds",
        "When the latest deploy was marked.",
        (),
        [((), at) for at, _ in snapshot.deploys(0, snapshot.now)[-1:]],
    )


def _job_cost(snapshot: Snapshot, jobs: Totals) -> Iterator[Metric]:
    yield _summary(jobs, "cpu", "CPU time of the successful attempts in which it was measured.")
    now = snapshot.now
    rows = snapshot.read(JOBS, MINUTES, (now - PEAK_WINDOW_SECONDS) // 60 * 60, now)
    recent = dict(zip(rows.names, group(rows, rows.series).figures(insights=True), strict=True))
    yield _gauge(
        "histostore_job_peak_memory_bytes",
        "Highest resident memory of a worker during a job, in the last 10 minutes.",
        _JOB_LABELS,
        [(names, figures["peak_memory_bytes"]) for names, figures in recent.items()],
    )
    # A total of zero may mean that nothing was measured, so a recent row must show that it was.
    sampled = {names for names, each in recent.items() if each["heap_growth_bytes"] is not None}
    yield _gauge(
        "histostore_job_heap_growth_bytes",
        "Running sum of what jobs left allocated; a sampled estimate that can fall.",
        _JOB_LABELS,
        [
            (names, total["heap_bytes"])
            for names, total in jobs
            if total["heap_bytes"] or names in sampled
        ],
    )


def _workers(snapshot: Snapshot) -> Iterator[Metric]:
    usages = latest_usage(snapshot)
    for name, figure, meaning in (
        ("worker_memory_bytes", "memory_bytes", "Resident memory of all worker processes."),
        ("worker_cpu_cores", "cpu_cores", "Cores in use by all worker processes."),
        ("workers", "workers", "Worker processes that are running."),
        ("supervisor_memory_bytes", "supervisor_memory_bytes", "Supervisors' own resident memory."),
    ):
        values = [((usage.supervisor,), getattr(usage, figure)) for usage in usages]
        yield _gauge(f"histostore_{name}", meaning, ("supervisor",), values)


def _restarts(snapshot: Snapshot) -> Metric:
    restarts = CounterMetricFamily(
        "histostore_worker_restarts",
        "Workers that died and were replaced.",
        labels=("supervisor", "queue_group", "reason"),
    )
    for names, total in read_counters(snapshot, RESTARTS):
        restarts.add_metric(names, total["count"])
    return restarts


def _gauge(
    name: str, meaning: str, labels: Names, values: Iterable[tuple[Names, float | None]]
) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for names, value in values:
        if value is not None:
            family.add_metric(names, value)
    return family
