"""Reading what is kept of single runs: the slowest, each error's example, and the latest."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from histostore.settings import Settings
from histostore.storage.read.index import Names
from histostore.storage.replies import WRONG_TYPE, scored
from histostore.storage.schema.damage import names_in
from histostore.storage.schema.job_tables import (
    ERRORS,
    LAST_RUN_SECONDS,
    Example,
    SlowRun,
)
from histostore.storage.schema.keys import SHARDS, Keys, SeriesId
from histostore.storage.schema.tables import JOBS, LAST_FAILURE, LAST_SUCCESS, SLOWEST, Table

_BLOCKS_PER_ROUND_TRIP = 500
_LAST_RUNS = (LAST_SUCCESS.key, LAST_FAILURE.key)


class LastRuns(NamedTuple):
    """When a class last succeeded, and last failed for good, in epoch seconds."""

    success_at: float | None = None
    failure_at: float | None = None


@dataclass(frozen=True)
class SingleRuns:
    """A damaged value is left out: the counts, which say what is missing, are in the rows."""

    keys: Keys
    fetch: Callable[[Iterable[Sequence[Any]]], list[Any]]
    series_since: Callable[[Table, float], list[tuple[Names, SeriesId]]]
    settings: Settings
    now: float

    def last(self, queue: str | None = None) -> dict[str, LastRuns]:
        """Return every class that ran in the last 35 days, in one round trip."""
        since = self.now - LAST_RUN_SECONDS
        wanted = [(name, shard) for name in _LAST_RUNS for shard in SHARDS]
        replies = self.fetch(
            ("ZRANGEBYSCORE", self.keys.last_runs(*each), since, "+inf", "WITHSCORES")
            for each in wanted
        )
        times: dict[str, list[float]] = {}
        for (name, _), reply in zip(wanted, replies, strict=True):
            place = _LAST_RUNS.index(name)
            for entry, at in scored(reply):
                if (names := names_in(entry)) and queue in (None, names[-1]):
                    held = times.setdefault(names[0], [0, 0])
                    held[place] = max(held[place], at)
        return {name: LastRuns(*(at or None for at in held)) for name, held in times.items()}

    def slowest(self, select: Callable[[Names], bool], start: float, stop: float) -> set[SlowRun]:
        """Return the runs that are kept of those that ended from `start` until before `stop`."""
        return {run for _, run in self.slowest_by_series(select, start, stop)}

    def slowest_by_series(
        self,
        select: Callable[[Names], bool],
        start: float,
        stop: float,
        ends: tuple[bytes, ...] = (b"",),
        most: int | None = None,
    ) -> set[tuple[Names, SlowRun]]:
        """Only runs that are packed with one of these `ends` count, and the `most` latest."""
        found = [each for each in self.series_since(JOBS, start) if select(each[0])]
        wanted = [
            (names, series, tier, number)
            for tier in SLOWEST.tiers
            for number in reversed(tier.blocks(start, stop, self.settings, self.now))
            for names, series in found
        ]
        runs = set()
        for first in range(0, len(wanted), _BLOCKS_PER_ROUND_TRIP):
            some = wanted[first : first + _BLOCKS_PER_ROUND_TRIP]
            some = [each for each in some if (each[3] + 1) * each[2].block_seconds > start]
            replies = self.fetch(
                ("HGETALL", self.keys.by_step(SLOWEST, tier, series, number))
                for _, series, tier, number in some
            )
            for (names, _, tier, number), reply in zip(some, replies, strict=True):
                for step, value in () if reply is WRONG_TYPE else reply.items():
                    if value.endswith(ends):
                        with contextlib.suppress(ValueError):
                            step_at = number * tier.block_seconds + int(step) * tier.step_seconds
                            runs.add((names, SlowRun.unpack(value, step_at)))
            runs = {each for each in runs if start <= each[1].at < stop}
            if most and len(runs) > most:
                start = sorted(run.at for _, run in runs)[-most]
        return runs

    def examples(
        self, select: Callable[[Names], bool], since: float, table: Table = ERRORS
    ) -> list[tuple[Names, Example]]:
        found = [each for each in self.series_since(table, since) if select(each[0])]
        replies = self.fetch(
            ("HGET", self.keys.by_series(table.attachments[0], series), 0) for _, series in found
        )
        examples = []
        for (names, _), reply in zip(found, replies, strict=True):
            if isinstance(reply, bytes):
                with contextlib.suppress(ValueError):
                    examples.append((names, Example.unpack(reply)))
        return examples
