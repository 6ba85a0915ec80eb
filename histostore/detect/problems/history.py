"""The few figures of each class and step that problems need, read as cheaply as can be."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from histostore.buckets import BUCKET_COUNT, UPPER_EDGES_SECONDS
from histostore.detect.steps import Floats
from histostore.query.summaries import JOB_CLASS, QUEUE, number_names
from histostore.storage.read.rows import Rows
from histostore.storage.read.store import Store
from histostore.storage.schema.tables import JOBS, Tier

_EDGES = np.log(UPPER_EDGES_SECONDS)
_LOG_MIDDLES = np.array([_EDGES[0] - 0.4, *(_EDGES[1:] + _EDGES[:-1]) / 2, _EDGES[-1] + 0.2])
# The first bucket hides how far its runs are spread, so they are taken to be spread widely.
_HIDDEN_VARIANCE = np.eye(BUCKET_COUNT)[0]
_PER_RUN = np.array(
    [np.ones(BUCKET_COUNT), _LOG_MIDDLES, _LOG_MIDDLES**2 + _HIDDEN_VARIANCE, np.exp(_LOG_MIDDLES)],
    np.float32,
).T


class Series(NamedTuple):
    """One class step by step, or a row for each of many. The last step is in progress."""

    at: Floats
    successes: Floats
    log_seconds: Floats
    log_squares: Floats
    seconds: Floats
    failures: Floats
    retries: Floats

    @property
    def failed(self) -> Floats:
        return self.failures + self.retries

    @property
    def runs(self) -> Floats:
        return self.successes + self.failures + self.retries

    @property
    def levels(self) -> Floats:
        """The logarithm of each step's typical run time (its geometric mean)."""
        return self.log_seconds / np.maximum(self.successes, 1)

    def of(self, rows: int | list[int]) -> Series:
        return Series(self.at, *(values[rows] for values in self[1:]))

    def last_at(self) -> Floats:
        """The start of each row's latest step with runs."""
        return np.asarray(np.where(self.runs > 0, self.at, 0).max(axis=-1, initial=0))

    def part(self, steps: slice) -> Series:
        return Series(*(values[..., steps] for values in self))


@dataclass(frozen=True)
class History:
    rows: dict[str, int]
    series: Series
    queues: dict[str, set[str]]
    runs_by_queue: dict[str, float]
    warnings: list[str]

    @classmethod
    def read(
        cls,
        store: Store,
        tier: Tier,
        start: float,
        now: float,
        wanted: Callable[[str], bool] = bool,
    ) -> History:
        step = tier.step_seconds
        at = np.arange(start // step, now // step + 1, dtype=np.float64) * step
        numbers: dict[str, int] = {}
        parts = []
        queues: dict[str, set[str]] = defaultdict(set)
        runs_by_queue: dict[str, float] = defaultdict(float)
        for rows in store.read_parts(
            JOBS, tier, at[0], now, lambda names: wanted(names[JOB_CLASS])
        ):
            figures = _figures(rows)
            steps = (rows.at - int(at[0])) // step
            parts.append((number_names(rows, JOB_CLASS, numbers) * len(at) + steps, figures))
            runs = np.bincount(rows.series, figures[0] + figures[-2] + figures[-1], len(rows.names))
            for names, count in zip(rows.names, runs.tolist(), strict=True):
                queues[names[JOB_CLASS]].add(names[QUEUE])
                runs_by_queue[names[QUEUE]] += count
        cells, figures = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
        sums = (
            np.bincount(cells, each, len(numbers) * len(at)).reshape(-1, len(at))
            for each in figures
        )
        return cls(
            numbers,
            Series(at, *(np.asarray(each, float) for each in sums)),
            queues,
            runs_by_queue,
            rows.problems,
        )

    def of(self, job_class: str) -> Series | None:
        return self.series.of(self.rows[job_class]) if job_class in self.rows else None


def _figures(rows: Rows) -> Floats:
    successes, logs, squares, implied = (
        rows.columns("bucket_0", BUCKET_COUNT).astype(np.float32) @ _PER_RUN
    ).T
    seconds = (rows.column("total_us") / 1e6).astype(np.float32)
    # The exact total says where in their buckets the runs lie.
    within = np.log(np.maximum(seconds, 1e-6) / np.maximum(implied, 1e-6))
    squares = squares + within * (2 * logs + within * successes)
    outcomes = (rows.column("failures"), rows.column("retries"))
    return np.array([successes, logs + within * successes, squares, seconds, *outcomes], np.float32)
