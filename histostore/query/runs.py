"""The single runs that are kept: running, slowest, and each class's latest failures."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from heapq import nlargest
from itertools import islice
from typing import Any

from histostore.journal.checks import check_job_id
from histostore.query.jobs import report_header, worker_names
from histostore.query.results import Document, Report, instant, make
from histostore.query.summaries import selecting
from histostore.query.window import Window
from histostore.storage.read.attachments import failed_runs, slowest_runs, unpacked
from histostore.storage.read.snapshot import Select, Snapshot
from histostore.storage.schema.lines import MAX_FAILED_RUNS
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
    select = selecting(job_class, queue)
    job_id = job_id and check_job_id(job_id)
    warnings: list[str] = []
    failed = _failed(snapshot, window, select, job_id, warnings)
    # Only the second in which a slow run ended is kept. A success is a job's last attempt.
    ended = sorted(
        [*failed, *_slowest(snapshot, window, select, job_id, failed)],
        key=lambda run: -run.at.timestamp() - (run.outcome == "success"),
    )
    runs = [*(_running(snapshot, select, job_id) if window.stop > snapshot.now else ()), *ended]
    if len(runs) > MAX_LISTED:
        warnings.append(f"Only the latest {MAX_LISTED:,} are listed; name a class or a period.")
    return RunsReport(runs=tuple(runs[:MAX_LISTED]), **report_header(snapshot, window, warnings))


def _failed(
    snapshot: Snapshot, window: Window, select: Select, job_id: str | None, warnings: list[str]
) -> list[KeptRun]:
    found = []
    for names, own in failed_runs(snapshot, select, window.start, job_id):
        if own is None:
            warnings.append(f"The failed runs of {names[0]} are missing: evicted or damaged.")
        for run in own or ():
            if window.start <= run.at_ms / 1000 < window.stop and job_id in (None, run.job_id):
                found.append((run, names))
    return [
        _kept(at_ms / 1000, *names, of_id or None, outcome, us / 1e6, *(e or None for e in more))
        for (at_ms, us, outcome, of_id, *more), names in nlargest(MAX_LISTED + 1, found)
    ]


def _slowest(
    snapshot: Snapshot, window: Window, select: Select, job_id: str | None, failed: list[KeptRun]
) -> Iterator[KeptRun]:
    told = {(run.job_class, run.job_id, run.outcome, run.seconds) for run in failed}
    most = sys.maxsize if job_id else MAX_LISTED + 1 + len(told)
    kept = unpacked(slowest_runs(snapshot, select, window.start, window.stop, job_id, most))
    untold = ((n, r) for n, r in kept if (n[0], r.job_id, r.outcome, r.seconds) not in told)
    found = [*islice((each for each in untold if job_id in (None, each[1].job_id)), MAX_LISTED + 1)]
    workers = worker_names(snapshot, (run for _, run in found))
    for names, run in found:
        facts = run.job_id, run.outcome, run.seconds, workers.get(run.worker_digest)
        yield _kept(run.at, *names, *facts, None, run.tenant)


def _kept(at: float, *facts: Any) -> KeptRun:
    names = "job_class", "queue", "job_id", "outcome", "seconds", "worker", "error_type", "tenant"
    return make(KeptRun, dict(zip(names, facts, strict=True)), at=instant(at))


def _running(snapshot: Snapshot, select: Select, job_id: str | None) -> Iterator[KeptRun]:
    for status in snapshot.live.workers(snapshot.now):
        for run in (RunningJob(*each[:7]) for each in status.running):
            if select(run[:2]) and job_id in (None, run.job_id):
                facts = "running", run.age_seconds, status.name, None, run.tenant
                yield _kept(status.seen_at, *run[:3], *facts)
