"""The single runs that are kept: running, slowest, and each class's latest failures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any


from histostore.query.jobs import report_header, selecting
from histostore.query.results import Document, Report, instant
from histostore.query.slowest import worker_names
from histostore.query.window import HOUR_SECONDS, Window
from histostore.storage.read.kept_runs import failed_runs, packed_ends
from histostore.storage.read.snapshot import Select, Snapshot
from histostore.storage.schema.lines import MAX_FAILED_RUNS, MAX_JOB_ID_LENGTH
from histostore.storage.schema.live import RunningJob

MAX_LISTED = 1000
KEPT = (
    f"Kept are the running jobs, each class's latest {MAX_FAILED_RUNS} failures and retries, and "
    "its slowest run of each minute, or later of each hour."
)


@dataclass(frozen=True, kw_only=True)
class KeptRun(Document):
    """`at` is when it ended. One that is ``running`` has its age, and when it was last seen."""

    job_class: str
    queue: str
    job_id: str | None
    outcome: str
    seconds: float
    at: datetime
    worker: str | None
    error_type: str | None = None
    tenant: str | None = None


@dataclass(frozen=True, kw_only=True)
class RunsReport(Report):
    """Newest first. A job that is not listed may well have run: `kept` says which are."""

    runs: tuple[KeptRun, ...]
    kept: str = KEPT


def read_runs(
    snapshot: Snapshot, window: Window, job_class: str | None, queue: str | None, job_id: str | None
) -> RunsReport:
    select = selecting(queue, lambda names: job_class in (None, names[0]))
    job_id = job_id and job_id.strip()[:MAX_JOB_ID_LENGTH]
    problems, failed = [], defaultdict(list)
    for names, own in failed_runs(snapshot, select, window.start, job_id):
        if own is None:
            problems.append(f"The failed runs of {names[0]} are missing: evicted or damaged.")
        failed[names[0]] += ((run, names[1]) for run in own or ())
    ended = [
        (run.at_ms / 1000, name, of_queue, run.job_id or None, run.outcome, run.microseconds / 1e6)
        + (run.worker, run.error_type or None, run.tenant or None)
        for name, own in failed.items()
        for run, of_queue in sorted(own)[-MAX_FAILED_RUNS:]
        if window.start <= run.at_ms / 1000 < window.stop and job_id in (None, run.job_id)
    ]
    told = {(name, of_id, outcome, seconds) for _, name, _, of_id, outcome, seconds, *_ in ended}
    slow = [
        (names, run)
        for names, run in snapshot.runs.slowest_by_series(
            select, window.start, window.stop, packed_ends(job_id) if job_id else (b"",)
        )
        if job_id in (None, run.job_id)
        and (names[0], run.job_id, run.outcome, run.seconds) not in told
    ]
    slow = sorted(slow, key=lambda each: -each[1].at)[: MAX_LISTED + 1]
    workers = worker_names(snapshot, {run.at // HOUR_SECONDS for _, run in slow})
    runs = [
        *(_running(snapshot, select, job_id) if window.stop > snapshot.now else ()),
        *(_kept(*each) for each in sorted(ended, key=lambda each: -each[0])[: MAX_LISTED + 1]),
    ]
    # Only the second in which a slow run ended is kept. A success is the last of a job's attempts.
    order = {id(run): run.at.timestamp() + 1e9 * (run.outcome == "running") for run in runs}
    for (name, of_queue), run in slow:
        facts = run.job_id, run.outcome, run.seconds, workers.get(run.worker_digest)
        runs.append(_kept(run.at, name, of_queue, *facts, None, run.tenant))
        order[id(runs[-1])] = run.at + (run.outcome == "success")
    runs.sort(key=lambda run: -order[id(run)])
    if len(runs) > MAX_LISTED:
        problems.append(f"Only the latest {MAX_LISTED:,} are listed; name a class or a period.")
    return RunsReport(runs=tuple(runs[:MAX_LISTED]), **report_header(snapshot, window, problems))


def _kept(at: float, *facts: Any) -> KeptRun:
    names = "job_class", "queue", "job_id", "outcome", "seconds", "worker", "error_type", "tenant"
    return KeptRun(at=instant(at), **dict(zip(names, facts, strict=True)))


def _running(snapshot: Snapshot, select: Select, job_id: str | None) -> Iterator[KeptRun]:
    for status in snapshot.live.workers(snapshot.now):
        for run in (RunningJob(*each[:7]) for each in status.running):
            if select(run[:2]) and job_id in (None, run.job_id):
                facts = "running", run.age_seconds, status.name, None, run.tenant
                yield _kept(status.seen_at, *run[:3], *facts)
