"""The reports on job runs: by class, by queue and by step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from histostore.analysis.results import (
    JobReport,
    JobsReport,
    JobStep,
    JobSummary,
    QueuesReport,
    QueueSummary,
    SeriesReport,
    Step,
    instant,
)
from histostore.analysis.summaries import JOB_CLASS, QUEUE, group, name_keys
from histostore.analysis.window import Window
from histostore.buckets import BUCKET_COUNT, UPPER_EDGES_SECONDS
from histostore.storage.rows import Rows
from histostore.storage.store import Store
from histostore.storage.tables import DROPS, JOBS, TREND_MINUTES


def read_jobs(store: Store, window: Window, search: str | None, queue: str | None) -> JobsReport:
    wanted = (search or "").strip().casefold()
    rows = read_rows(store, window, queue, lambda names: wanted in names[JOB_CLASS].casefold())
    ranked = _ranked(rows, JOB_CLASS, store.settings.insights)
    jobs = tuple(JobSummary(job_class=name, **figures) for name, figures in ranked)
    return JobsReport(jobs=jobs, **_header(store, window, rows))


def read_queues(store: Store, window: Window) -> QueuesReport:
    rows = read_rows(store, window)
    ranked = _ranked(rows, QUEUE, store.settings.insights)
    queues = tuple(QueueSummary(queue=name, **figures) for name, figures in ranked)
    return QueuesReport(queues=queues, **_header(store, window, rows))


def read_job(store: Store, window: Window, job_class: str, queue: str | None) -> JobReport:
    insights = store.settings.insights
    rows = read_rows(store, window, queue, lambda names: names[JOB_CLASS] == job_class)
    steps = group(rows, rows.at)
    series = tuple(
        JobStep(at=instant(at), histogram=tuple(histogram), **figures)
        for at, histogram, figures in zip(
            steps.keys.tolist(), steps.histograms.tolist(), steps.figures(insights), strict=True
        )
    )
    whole = group(rows, np.zeros_like(rows.at))
    return JobReport(
        job_class=job_class,
        queue=queue,
        queues=tuple(sorted(rows.names[index][QUEUE] for index in np.unique(rows.series))),
        bucket_edges_seconds=tuple(UPPER_EDGES_SECONDS),
        histogram=tuple(whole.histograms[0].tolist()) if series else (0,) * BUCKET_COUNT,
        series=series,
        **(whole.figures(insights)[0] if series else {"_insights": insights}),
        **_header(store, window, rows),
    )


def read_series(store: Store, window: Window, queue: str | None) -> SeriesReport:
    rows = read_rows(store, window, queue)
    steps = group(rows, rows.at)
    by_step = zip(steps.keys.tolist(), steps.figures(store.settings.insights), strict=True)
    series = tuple(Step(at=instant(at), **figures) for at, figures in by_step)
    return SeriesReport(series=series, **_header(store, window, rows))


def read_rows(
    store: Store,
    window: Window,
    queue: str | None = None,
    select: Callable[[tuple[str, ...]], bool] = lambda names: True,
) -> Rows:
    """Fetch the window's job rows, of one queue or of all."""
    return store.read(
        JOBS,
        window.tier,
        window.start,
        window.end,
        lambda names: queue in (None, names[QUEUE]) and select(names),
    )


def _ranked(rows: Rows, position: int, insights: bool) -> list[tuple[str, dict[str, Any]]]:
    """Return each class's or queue's name and figures, most total time first."""
    names, keys = name_keys(rows, position)
    groups = group(rows, keys)
    named = zip((names[key] for key in groups.keys), groups.figures(insights), strict=True)
    return sorted(named, key=lambda entry: (-entry[1]["total_seconds"], entry[0]))


def _header(store: Store, window: Window, rows: Rows) -> dict[str, Any]:
    drops = store.read(DROPS, TREND_MINUTES, window.start, window.end)
    warnings = [*rows.problems, *drops.problems]
    if dropped := int(drops.column("runs").sum()):
        warnings.append(
            f"Workers dropped {dropped:,} runs in this period, because their backlog "
            "filled up while they could not write to Redis."
        )
    return window.header(warnings)
