"""Total run time in each step, for the lines of the home chart."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from histostore.query.summaries import JOB_CLASS, QUEUE, number_names
from histostore.query.window import Window
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.job_tables import NESTED
from histostore.storage.schema.tables import JOBS


def timelines(
    snapshot: Snapshot,
    window: Window,
    by: Literal["job_class", "queue"],
    names: Iterable[str],
    queue: str | None = None,
) -> dict[str, list[float]]:
    """Return, for each name in the order given, its total seconds in each of `window.steps`."""
    position = JOB_CLASS if by == "job_class" else QUEUE
    lines = {name: line for line, name in enumerate(dict.fromkeys(names))}

    def select(series: tuple[str, ...]) -> bool:
        return series[position] in lines and queue in (None, series[QUEUE])

    # The time of a run inside another is in its queue's total already.
    details = [NESTED] if by == "queue" else []
    step_count = len(window.steps)
    totals_us = np.zeros(len(lines) * step_count)
    for rows in snapshot.read_parts(JOBS, *window.span, select, details):
        step = (rows.at - window.start) // window.step_seconds
        cell = number_names(rows, position, lines) * step_count + step
        own_us = rows.column("total_us") - rows.added(NESTED, "total_us")
        totals_us += np.bincount(cell, own_us, len(totals_us))
    seconds = (totals_us / 1e6).reshape(len(lines), step_count)
    return dict(zip(lines, seconds.tolist(), strict=True))
