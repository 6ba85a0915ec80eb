"""The reports on job runs: by class, by queue and by step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from histostore.buckets import FINE_BUCKET_COUNT, FINE_EDGES_SECONDS, UPPER_EDGES_SECONDS
from histostore.query.results import (
    JobReport,
    JobsReport,
    JobStep,
    JobSummary,
    QueuesReport,
    QueueSummary,
    SeriesReport,
    Step,
    instant,
    make,
    optional_instant,
)
from histostore.query.slowest import read_slowest
from histostore.query.summaries import (
    JOB_CLASS,
    QUEUE,
    Groups,
    Integers,
    combine,
    group,
    number_names,
    with_skips,
)
from histostore.query.waits import wait_figures
from histostore.query.window import Window
from histostore.storage.read.rows import Rows
from histostore.storage.read.single_runs import LastRuns
from histostore.storage.read.snapshot import Select, Snapshot
from histostore.storage.schema.job_tables import DETAILS, SKIPS, WAITS
from histostore.storage.schema.tables import DROPS, JOBS


def read_jobs(
    snapshot: Snapshot,
    window: Window,
    search: str | None,
    queue: str | None,
) -> JobsReport:
    wanted = (search or "").strip().casefold()
    select = selecting(queue, lambda names: wanted in names[JOB_CLASS].casefold())
    ranked, header = _rank(snapshot, window, select, JOB_CLASS)
    jobs = tuple(make(JobSummary, figures, job_class=name) for name, figures in ranked)
    return JobsReport(jobs=jobs, **header)


def read_queues(snapshot: Snapshot, window: Window) -> QueuesReport:
    ranked, header = _rank(snapshot, window, selecting(None), QUEUE)
    rows = snapshot.read(WAITS, window.tier, window.start, window.end, sums_only=True)
    waits = wait_figures(rows)
    queues = tuple(QueueSummary(queue=name, **each, **waits.get(name, {})) for name, each in ranked)
    header["warnings"] = tuple(dict.fromkeys([*header["warnings"], *rows.problems]))
    return QueuesReport(queues=queues, **header)


def read_job(snapshot: Snapshot, window: Window, job_class: str, queue: str | None) -> JobReport:
    insights = snapshot.settings.insights
    queues: set[str] = set()

    def by_step(rows: Rows) -> Integers:
        queues.update(names[QUEUE] for names in rows.names)
        return rows.at

    select = selecting(queue, lambda names: names[JOB_CLASS] == job_class)
    steps, header = _read_groups(snapshot, window, select, by_step)
    series = tuple(
        JobStep(at=instant(at), histogram=tuple(histogram), fine_histogram=fine, **figures)
        for at, histogram, fine, figures in zip(
            steps.keys.tolist(),
            steps.histograms.tolist(),
            _fine_histograms(steps),
            steps.figures(insights),
            strict=True,
        )
    )
    whole = combine([replace(steps, keys=np.zeros_like(steps.keys))])
    last = snapshot.runs.last(queue).get(job_class, LastRuns())
    return JobReport(
        job_class=job_class,
        queue=queue,
        queues=tuple(sorted(queues)),
        bucket_edges_seconds=UPPER_EDGES_SECONDS,
        histogram=tuple(steps.histograms.sum(axis=0).tolist()),
        fine_bucket_edges_seconds=FINE_EDGES_SECONDS,
        fine_histogram=_fine_histograms(whole)[0] if series else (0,) * FINE_BUCKET_COUNT,
        series=series,
        slowest=read_slowest(snapshot, window, select, series),
        last_success_at=optional_instant(last.success_at),
        last_failure_at=optional_instant(last.failure_at),
        **(whole.figures(insights)[0] if series else {"skipped": 0, "_insights": insights}),
        **header,
    )


def _fine_histograms(groups: Groups) -> list[tuple[int, ...] | None]:
    pairs = zip(groups.fine_histograms().tolist(), groups.is_fine().tolist(), strict=True)
    return [tuple(counts) if is_whole else None for counts, is_whole in pairs]


def read_series(snapshot: Snapshot, window: Window, queue: str | None) -> SeriesReport:
    steps, header = _read_groups(snapshot, window, selecting(queue), lambda rows: rows.at)
    by_step = zip(
        steps.keys.tolist(),
        steps.figures(snapshot.settings.insights, across_classes=True),
        strict=True,
    )
    series = tuple(Step(at=instant(at), **figures) for at, figures in by_step)
    return SeriesReport(series=series, **header)


def selecting(queue: str | None, select: Select = lambda names: True) -> Select:
    """Narrow a choice of series to one queue, if there is one."""
    return lambda names: queue in (None, names[QUEUE]) and select(names)


def _rank(
    snapshot: Snapshot, window: Window, select: Select, position: int
) -> tuple[list[tuple[str, dict[str, Any]]], dict[str, Any]]:
    """Return each class's or queue's name and figures, most total time first, and the header."""
    numbers: dict[str, int] = {}
    keys_of = partial(number_names, position=position, numbers=numbers)
    groups, header = _read_groups(snapshot, window, select, keys_of, sums_only=True)
    figures = groups.figures(snapshot.settings.insights, across_classes=position == QUEUE)
    named = zip(numbers, figures, strict=True)
    return sorted(named, key=lambda entry: (-entry[1]["total_seconds"], entry[0])), header


def _read_groups(
    snapshot: Snapshot,
    window: Window,
    select: Select,
    keys_of: Callable[[Rows], Integers],
    *,
    sums_only: bool = False,
) -> tuple[Groups, dict[str, Any]]:
    """Merge the window's rows by key. Return the groups, and the header of their report."""
    parts = []
    # Each part shrinks to its groups before the next is fetched, so memory stays flat.
    wanted = window.tier, window.start, window.end, select
    for rows in snapshot.read_parts(JOBS, *wanted, DETAILS, sums_only=sums_only):
        parts.append(group(rows, keys_of(rows)))
    skips = snapshot.read(SKIPS, *wanted, sums_only=sums_only)
    groups = with_skips(combine(parts), keys_of(skips), skips.column("skipped"))
    problems = list(dict.fromkeys([*rows.problems, *skips.problems]))
    return groups, report_header(snapshot, window, problems)


def report_header(snapshot: Snapshot, window: Window, problems: list[str]) -> dict[str, Any]:
    """Return the header of a report on runs, with a warning if workers dropped some."""
    drops = window.read(snapshot, DROPS)
    warnings = [*problems, *drops.problems]
    if dropped := int(drops.column("runs").sum()):
        warnings.append(
            f"Workers dropped {dropped:,} runs in this period, because they could not write "
            "to Redis for too long, or died with runs that their journal could not hold."
        )
    return window.header(warnings)
