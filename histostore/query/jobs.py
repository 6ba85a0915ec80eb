"""The reports on job runs: by class, by queue and by step."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from histostore.buckets import FINE_BUCKET_COUNT, FINE_EDGES_SECONDS, UPPER_EDGES_SECONDS
from histostore.query import results
from histostore.query.percentiles import FINE_BOUNDS_US, estimate_seconds
from histostore.query.results import JobStep, JobSummary, Run, instant, make, optional_instant
from histostore.query.summaries import (
    JOB_CLASS,
    NO_RUNS,
    QUEUE,
    combine,
    merge_by_key,
    number_names,
    read_groups,
    selecting,
)
from histostore.query.window import HOUR_SECONDS, Window
from histostore.storage.read.attachments import LastRuns, last_runs, slowest_runs, unpacked
from histostore.storage.read.rows import Integers, Rows
from histostore.storage.read.snapshot import Select, Snapshot, every
from histostore.storage.schema.job_tables import (
    WAITS,
    WORKER_NAMES,
    SlowRun,
    rank_of,
    worker_digest,
)
from histostore.storage.schema.tables import DROPS

SLOWEST_LISTED = 10


def read_jobs(
    snapshot: Snapshot, window: Window, search: str | None, queue: str | None
) -> results.JobsReport:
    wanted = (search or "").strip().casefold()

    def select(names: tuple[str, ...]) -> bool:
        return queue in (None, names[QUEUE]) and wanted in names[JOB_CLASS].casefold()

    ranked, warnings = _rank(snapshot, window, select, JOB_CLASS)
    jobs = tuple(make(JobSummary, figures, job_class=name) for name, figures in ranked)
    return results.JobsReport(jobs=jobs, **report_header(snapshot, window, warnings))


def read_queues(snapshot: Snapshot, window: Window) -> results.QueuesReport:
    ranked, warnings = _rank(snapshot, window, every, QUEUE)
    rows = snapshot.read(WAITS, *window.span, sums_only=True)
    waits, header = _waits(rows), report_header(snapshot, window, warnings + rows.warnings)
    queues = (
        results.QueueSummary(queue=name, **own, **waits.get(name, {})) for name, own in ranked
    )
    return results.QueuesReport(queues=tuple(queues), **header)


def _rank(
    snapshot: Snapshot, window: Window, select: Select, position: int
) -> tuple[list[tuple[str, dict[str, Any]]], list[str]]:
    """Return each class's or queue's name and figures, most total time first, and the warnings."""
    numbers: dict[str, int] = {}
    keys_of = partial(number_names, position=position, numbers=numbers)
    groups, warnings = read_groups(snapshot, [window.span], select, keys_of, sums_only=True)
    figures = groups.figures(snapshot.settings.insights, across_classes=position == QUEUE)
    named = zip(numbers, figures, strict=True)
    return sorted(named, key=lambda entry: (-entry[1]["total_seconds"], entry[0])), warnings


def _waits(rows: Rows) -> dict[str, dict[str, Any]]:
    """Return, for each queue in rows of WAITS, the wait keywords of a `QueueSummary`."""
    numbers: dict[str, int] = {}
    columns = {name: rows.column(name) for name in ("total_us", "longest_us")}
    columns["counts"] = rows.columns("bucket_0", FINE_BUCKET_COUNT)
    waits = merge_by_key(number_names(rows, 0, numbers), columns)
    sizes = waits["longest_us"], waits["total_us"]
    p50, p95 = estimate_seconds(waits["counts"], (50, 95), FINE_BOUNDS_US, *sizes)
    figures = {"p50_wait_seconds": p50, "p95_wait_seconds": p95, "max_wait_seconds": sizes[0] / 1e6}
    return {q: {name: float(own[n]) for name, own in figures.items()} for q, n in numbers.items()}


def read_job(
    snapshot: Snapshot, window: Window, job_class: str, queue: str | None
) -> results.JobReport:
    insights, select, queues = snapshot.settings.insights, selecting(job_class, queue), set[str]()

    def by_step(rows: Rows) -> Integers:
        queues.update(names[QUEUE] for names in rows.names)
        return rows.at

    steps, warnings = read_groups(snapshot, [window.span], select, by_step)
    series = tuple(
        make(JobStep, figures, at=instant(at), histogram=histogram, fine_histogram=fine)
        for at, (histogram, fine), figures in zip(
            steps.keys.tolist(), steps.listed_histograms(), steps.figures(insights), strict=True
        )
    )
    whole = combine([NO_RUNS, replace(steps, keys=np.zeros_like(steps.keys))])
    [(histogram, fine)], [figures] = whole.listed_histograms(), whole.figures(insights)
    last = last_runs(snapshot, queue).get(job_class, LastRuns())
    return results.JobReport(
        job_class=job_class,
        queue=queue,
        queues=tuple(sorted(queues)),
        bucket_edges_seconds=UPPER_EDGES_SECONDS,
        histogram=histogram,
        fine_bucket_edges_seconds=FINE_EDGES_SECONDS,
        fine_histogram=fine,
        series=series,
        slowest=_slowest(snapshot, window, select, series),
        last_success_at=optional_instant(last.success_at),
        last_failure_at=optional_instant(last.failure_at),
        **figures,
        **report_header(snapshot, window, warnings),
    )


def _slowest(
    snapshot: Snapshot, window: Window, select: Select, steps: Sequence[JobStep]
) -> tuple[Run, ...]:
    kept = slowest_runs(snapshot, select, window.start, window.stop)
    kept.sort(key=lambda each: (rank_of(each[2]), each[0]))
    runs = [run for _, run in islice(unpacked(reversed(kept)), SLOWEST_LISTED)]
    # A success without an id is known only as the longest of its step.
    longest = {at // HOUR_SECONDS: rank_of(value) / 1e6 for at, _, value in kept}
    for step in steps:
        at, seconds = int(step.at.timestamp()), step.max_seconds
        if seconds is not None and seconds > longest.get(at // HOUR_SECONDS, -1):
            runs.append(SlowRun(seconds, at, "success", b"", None))
    runs = sorted(runs, key=lambda run: (-run.seconds, -run.at))[:SLOWEST_LISTED]
    names = worker_names(snapshot, runs)
    return tuple(
        Run(
            job_id=run.job_id,
            seconds=run.seconds,
            outcome=run.outcome,
            at=instant(run.at),
            worker=names.get(run.worker_digest),
            tenant=run.tenant,
        )
        for run in runs
    )


def worker_names(snapshot: Snapshot, runs: Iterable[SlowRun]) -> dict[bytes, str | None]:
    """Map the digests of these runs' workers to names, or to None where two names share one."""
    names: dict[bytes, str | None] = {}
    for hour_at in {run.at // HOUR_SECONDS * HOUR_SECONDS for run in runs if run.worker_digest}:
        for _, name in snapshot.events(WORKER_NAMES, hour_at, hour_at + HOUR_SECONDS - 1):
            digest = worker_digest(name)
            names[digest] = name if names.get(digest, name) == name else None
    return names


def read_series(snapshot: Snapshot, window: Window, queue: str | None) -> results.SeriesReport:
    steps, warnings = read_groups(snapshot, [window.span], selecting(None, queue), lambda r: r.at)
    figures = steps.figures(snapshot.settings.insights, across_classes=True)
    by_step = zip(steps.keys.tolist(), figures, strict=True)
    series = tuple(make(results.Step, own, at=instant(at)) for at, own in by_step)
    return results.SeriesReport(series=series, **report_header(snapshot, window, warnings))


def report_header(snapshot: Snapshot, window: Window, warnings: list[str]) -> dict[str, Any]:
    """Return the header of a report on runs, with a warning if workers dropped some."""
    drops = window.read(snapshot, DROPS)
    warnings = warnings + drops.warnings
    if dropped := int(drops.column("runs").sum()):
        warnings.append(
            f"Workers dropped {dropped:,} runs in this period, because they could not write "
            "to Redis for too long, or died with runs that their journal could not hold."
        )
    return window.header(warnings)
