"""The whole fleet's figures in Prometheus's text format, read from the running totals."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import get_args

from histostore.buckets import BUCKET_COUNT, FAST_BUCKETS, FINE_EDGES_SECONDS, SLOW_BUCKETS
from histostore.detect.problems.report import read_problems
from histostore.detect.schedules.results import State
from histostore.detect.schedules.states import current_states
from histostore.query.backlog import RECENT_SECONDS, read_backlog
from histostore.query.fleet import latest_usage
from histostore.query.now import read_now
from histostore.query.summaries import group
from histostore.query.window import window_between
from histostore.storage.read.attachments import last_runs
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
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_WAIT = "Time from when a job was due until it started."
_BOUNDS = (*map(str, FINE_EDGES_SECONDS[FAST_BUCKETS[-1] :]), "+Inf")

Totals = Sequence[tuple[Names, Mapping[str, int]]]
# The values of each sample's labels, and its own. One of None is left out.
Values = Iterable[tuple[Names, float | None]]


def exposition(snapshot: Snapshot) -> bytes:
    """The text is written here, since prometheus_client takes seconds over a large store."""
    jobs = read_counters(snapshot, JOBS)
    families = [*_runs(snapshot, jobs)]
    for part in (_errors, _problems, _schedules, _queues_and_workers, _housekeeping):
        families += part(snapshot)
    if snapshot.settings.insights:
        families += [*_job_cost(snapshot, jobs), *_usage(snapshot)]
    return "".join(families).encode()


def _family(kind: str, name: str, meaning: str, samples: Iterable[str]) -> str:
    """Each sample is a line after the family's name. A family without any is left out."""
    name = f"histostore_{name}"
    lines = "".join([f"{name}{sample}\n" for sample in samples])
    return lines and f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n{lines}"


def _labelled(labels: Names, names: Names) -> str:
    pairs = sorted(zip(labels, names, strict=True))
    return ",".join(f'{label}="{name.translate(_ESCAPES)}"' for label, name in pairs)


def _gauge(name: str, meaning: str, labels: Names, values: Values, kind: str = "gauge") -> str:
    samples = (
        f"{{{_labelled(labels, names)}}} {float(value)}" if labels else f" {float(value)}"
        for names, value in values
        if value is not None
    )
    return _family(kind, name, meaning, samples)


def _counter(name: str, meaning: str, labels: Names, values: Values) -> str:
    return _gauge(f"{name}_total", meaning, labels, values, "counter")


def _count_and_sum(labelled: str, count: int, microseconds: int) -> list[str]:
    return [f"_count{{{labelled}}} {count}.0", f"_sum{{{labelled}}} {microseconds / 1e6}"]


def _histogram(labels: Names, names: Names, counts: list[int], microseconds: int) -> list[str]:
    head, _, tail = _labelled((*labels, "le"), (*names, "")).partition('le=""')
    pairs = zip(_BOUNDS, counts, strict=True)
    buckets = [f'_bucket{{{head}le="{bound}"{tail}}} {count}.0' for bound, count in pairs]
    return buckets + _count_and_sum(_labelled(labels, names), counts[-1], microseconds)


def _runs(snapshot: Snapshot, jobs: Totals) -> Iterator[str]:
    slow = dict(read_counters(snapshot, SLOW, shown=dict(jobs)))
    attempts, durations = [], []
    for names, total in jobs:
        counts = list(accumulate(total[f"bucket_{bucket}"] for bucket in range(BUCKET_COUNT)))
        # All three from the start: rate() cannot see the step from no series to one failure.
        ends = {"success": counts[-1], "failure": total["failures"], "retry": total["retries"]}
        attempts += [((*names, outcome), count) for outcome, count in ends.items()]
        # Every class has all bounds, or a sum by "le" would be wrong.
        own = slow.get(names, {})
        longer = accumulate(own.get(f"bucket_{n}", 0) for n in range(len(SLOW_BUCKETS) - 1))
        counts[-1:-1] = [min(counts[-2] + count, counts[-1]) for count in longer]
        durations += _histogram(_JOB_LABELS, names, counts, total["total_us"])
    yield _counter("jobs", "Attempts that ended, by outcome.", (*_JOB_LABELS, "outcome"), attempts)
    meaning = "Run time of successful attempts."
    yield _family("histogram", "job_duration_seconds", meaning, durations)
    yield _summary(jobs, "wait", _WAIT)

    successes = [((name,), last.success_at) for name, last in sorted(last_runs(snapshot).items())]
    meaning = "When the class last succeeded."
    yield _gauge("job_last_success_timestamp_seconds", meaning, ("job_class",), successes)
    # Not an outcome of `histostore_jobs`, whose sum people divide by.
    skipped = {names: 0 for names, _ in jobs}
    skipped |= {n: total["skipped"] for n, total in read_counters(snapshot, SKIPS, shown=skipped)}
    meaning = "Jobs that were dropped before they ran."
    yield _counter("skipped_jobs", meaning, _JOB_LABELS, skipped.items())


def _errors(snapshot: Snapshot) -> Iterator[str]:
    labels, counts, seconds = (*_JOB_LABELS, "error_type"), [], []
    for (*names, error_type), total in read_counters(snapshot, ERRORS, label_count=3):
        counts.append(((*names, error_type or "(unknown)"), total["count"]))
        seconds.append(((*names, error_type or "(unknown)"), total["run_us"] / 1e6))
    meaning = "Failures and retries, by the type of the exception."
    yield _counter("job_errors", meaning, labels, counts)
    yield _counter("job_failed_seconds", "Run time of those failures and retries.", labels, seconds)
    expected = [
        ((*names, outcome), total[field])
        for names, total in read_counters(snapshot, EXPECTED)
        for outcome, field in (("failure", "failures"), ("retry", "retries"))
    ]
    meaning = "Those of the failures and retries that the application expects."
    yield _counter("job_expected", meaning, (*_JOB_LABELS, "outcome"), expected)


def _problems(snapshot: Snapshot) -> Iterator[str]:
    report, labels = read_problems(snapshot), ("kind", "subject")
    # Workers come and go, so their names would make series without end. Their queues stand in.
    by_labels: dict[tuple[str, str], bool] = {}
    for each in report.problems:
        key = each.kind, ",".join(each.queues) if each.kind == "worker" else each.subject
        by_labels[key] = by_labels.get(key, True) and bool(each.muted_until)
    listed = [(key, 1) for key in by_labels]
    muted = [(key, 1) for key, is_muted in by_labels.items() if is_muted]
    yield _gauge("problem", "1 for as long as the problem lasts.", labels, listed)
    yield _gauge("problem_muted", "1 while that problem is muted.", labels, muted)
    meaning = "0 when the absence of problems tells nothing."
    yield _gauge("has_recent_data", meaning, (), [((), int(report.has_recent_data))])
    checked_at = snapshot.checks.load("state").get("checked_at")
    meaning = "When a checker last wrote down the incidents."
    yield _gauge("last_check_timestamp_seconds", meaning, (), [((), checked_at)])


def _schedules(snapshot: Snapshot) -> Iterator[str]:
    labels, states, successes = ("schedule", "job_class"), [], []
    for each in current_states(snapshot):
        names, success = (each.name, each.job_class), each.last_success_at
        states += [((*names, state), int(state == each.state)) for state in get_args(State)]
        successes.append((names, success.timestamp() if success else None))
    meaning = "1 for the state that a schedule is in."
    yield _gauge("schedule_state", meaning, (*labels, "state"), states)
    meaning = "When one of its runs last succeeded."
    yield _gauge("schedule_last_success_timestamp_seconds", meaning, labels, successes)


def _waits(snapshot: Snapshot) -> str:
    samples = []
    for names, total in read_counters(snapshot, WAITS):
        counts = list(accumulate(total[f"bucket_{n}"] for n in range(SLOW_BUCKETS.stop)))
        # Waits are measured between two hosts' clocks, so bounds under 20 ms would say little.
        del counts[: FAST_BUCKETS[-1]]
        samples += _histogram(("queue",), names, counts, total["total_us"])
    return _family("histogram", "queue_wait_seconds", _WAIT, samples)


def _summary(jobs: Totals, figure: str, meaning: str) -> str:
    samples = []
    for names, total in jobs:
        if runs := total[f"{figure}_count"]:
            samples += _count_and_sum(_labelled(_JOB_LABELS, names), runs, total[f"{figure}_us"])
    return _family("summary", f"job_{figure}_seconds", meaning, samples)


def _queues_and_workers(snapshot: Snapshot) -> Iterator[str]:
    yield _waits(snapshot)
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
        yield _gauge(f"queue_{name}", meaning, ("queue",), values)
    backlog = read_backlog(snapshot, window_between(snapshot, snapshot.now - RECENT_SECONDS), None)
    fresh = {each.queue for each in report.queues if not each.is_stale}
    values = [((each.queue,), each.slots_needed) for each in backlog.queues if each.queue in fresh]
    meaning = "Slots that the work which arrived in the last five minutes would keep busy."
    yield _gauge("queue_slots_needed", meaning, ("queue",), values)
    values = [((q.queue,), q.measured_at.timestamp()) for q in report.queues if q.measured_at]
    meaning = "When the queue's depth and age were last measured."
    yield _gauge("queue_measured_timestamp_seconds", meaning, ("queue",), values)

    alive = [worker for worker in report.workers if worker.state == "alive"]
    for name, meaning, counts in (
        ("slots", "Runs that the live workers can hold at once.", [each.slots for each in alive]),
        ("busy_slots", "Runs that the live workers hold.", [each.busy for each in alive]),
    ):
        total = sum(filter(None, counts)) if report.queues and None not in counts else None
        yield _gauge(f"fleet_{name}", meaning, (), [((), total)])
    states = Counter(worker.state for worker in report.workers)
    values = [((each,), states[each]) for each in ("alive", "silent") if report.queues or states]
    yield _gauge("live_workers", "Workers that report their status, by state.", ("state",), values)
    ages = {(run.job_class,): run.age_seconds for run in reversed(report.running)}
    meaning = "How long the class's oldest running job has run."
    yield _gauge("oldest_running_job_age_seconds", meaning, ("job_class",), ages.items())


def _housekeeping(snapshot: Snapshot) -> Iterator[str]:
    restarts = [(names, total["count"]) for names, total in read_counters(snapshot, RESTARTS)]
    meaning = "Workers that died and were replaced."
    yield _counter("worker_restarts", meaning, RESTARTS.names, restarts)
    dropped = sum(total["runs"] for _, total in read_counters(snapshot, DROPS, shown=[()]))
    meaning = "Runs that workers discarded because they could not write them to Redis."
    yield _counter("dropped_runs", meaning, (), [((), dropped)])
    latest = [((), at) for at, _ in snapshot.deploys(0, snapshot.now)[-1:]]
    yield _gauge("last_deploy_timestamp_seconds", "When the latest deploy was marked.", (), latest)


def _job_cost(snapshot: Snapshot, jobs: Totals) -> Iterator[str]:
    yield _summary(jobs, "cpu", "CPU time of the successful attempts in which it was measured.")
    now = snapshot.now
    rows = snapshot.read(JOBS, MINUTES, (now - PEAK_WINDOW_SECONDS) // 60 * 60, now)
    recent = dict(zip(rows.names, group(rows, rows.series).figures(insights=True), strict=True))
    peaks = [(names, figures["peak_memory_bytes"]) for names, figures in recent.items()]
    meaning = "Highest resident memory of a worker during a job, in the last 10 minutes."
    yield _gauge("job_peak_memory_bytes", meaning, _JOB_LABELS, peaks)
    # A total of zero may mean that nothing was measured, so a recent row must show that it was.
    sampled = {names for names, each in recent.items() if each["heap_growth_bytes"] is not None}
    growths = [(n, total["heap_bytes"]) for n, total in jobs if total["heap_bytes"] or n in sampled]
    meaning = "Running sum of what jobs left allocated; a sampled estimate that can fall."
    yield _gauge("job_heap_growth_bytes", meaning, _JOB_LABELS, growths)


def _usage(snapshot: Snapshot) -> Iterator[str]:
    usages = latest_usage(snapshot)
    for name, figure, meaning in (
        ("worker_memory_bytes", "memory_bytes", "Resident memory of all worker processes."),
        ("worker_cpu_cores", "cpu_cores", "Cores in use by all worker processes."),
        ("workers", "workers", "Worker processes that are running."),
        ("supervisor_memory_bytes", "supervisor_memory_bytes", "Supervisors' own resident memory."),
    ):
        values = [((usage.supervisor,), getattr(usage, figure)) for usage in usages]
        yield _gauge(name, meaning, ("supervisor",), values)
