"""Total run time in each step, for the lines of the home chart."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import numpy as np

from histostore.analysis.jobs import read_rows
from histostore.analysis.summaries import JOB_CLASS, QUEUE
from histostore.analysis.window import Window
from histostore.storage.store import Store


def timelines(
    store: Store,
    window: Window,
    by: Literal["job_class", "queue"],
    names: Iterable[str],
    queue: str | None = None,
) -> dict[str, list[float]]:
    """Return, for each name in the order given, its total seconds in each of `window.steps`."""
    position = JOB_CLASS if by == "job_class" else QUEUE
    lines = {name: line for line, name in enumerate(dict.fromkeys(names))}
    rows = read_rows(store, window, queue, lambda series: series[position] in lines)
    line_of_series = np.array([lines[series[position]] for series in rows.names], dtype=np.int64)
    step_count = len(window.steps)
    step = (rows.at - window.start) // window.step_seconds
    totals_us = np.bincount(
        line_of_series[rows.series] * step_count + step,
        weights=rows.column("total_us"),
        minlength=len(lines) * step_count,
    )
    seconds = (totals_us / 1e6).reshape(len(lines), step_count)
    return dict(zip(lines, seconds.tolist(), strict=True))
