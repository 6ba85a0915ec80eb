"""Reading what is kept beside the rows: single runs, and the tallies of tenants and places."""

import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from histostore.storage.connection import batched
from histostore.storage.read.index import Names
from histostore.storage.read.snapshot import Select, Snapshot
from histostore.storage.replies import fields_in, load_json, scored
from histostore.storage.schema.damage import names_in
from histostore.storage.schema.job_tables import LAST_RUN_SECONDS, Example, SlowRun
from histostore.storage.schema.keys import SHARDS
from histostore.storage.schema.lines import FAILED_RUNS, FailedRun
from histostore.storage.schema.tables import JOBS, LAST_FAILURE, LAST_SUCCESS, OTHER, SLOWEST, Table
from histostore.storage.schema.tallies import Tallies, TallyTable

_BLOCKS_PER_ROUND_TRIP = 100

# When a slow run ended, its series, and its bytes.
PackedRun = tuple[int, Names, bytes]


class LastRuns(NamedTuple):
    """When a class last succeeded, and last failed for good, in epoch seconds."""

    success_at: float | None = None
    failure_at: float | None = None

    @property
    def ended_at(self) -> float:
        return max(self.success_at or 0, self.failure_at or 0)


def last_runs(snapshot: Snapshot, queue: str | None = None) -> dict[str, LastRuns]:
    """Return every class that ran in the last 35 days."""
    kinds, since = (LAST_SUCCESS, LAST_FAILURE), snapshot.now - LAST_RUN_SECONDS
    keys = (snapshot.keys.last_runs(kind.key, shard) for kind in kinds for shard in SHARDS)
    replies = snapshot.fetch(("ZRANGEBYSCORE", key, since, "+inf", "WITHSCORES") for key in keys)
    times: dict[str, list[float]] = {}
    for number, reply in enumerate(replies):
        for entry, at in scored(reply):
            if (names := names_in(entry)) and queue in (None, names[-1]):
                held, kind = times.setdefault(names[0], [0, 0]), number // len(SHARDS)
                held[kind] = max(held[kind], at)
    return {name: LastRuns(*(at or None for at in held)) for name, held in times.items()}


def slowest_runs(
    snapshot: Snapshot,
    select: Select,
    start: float,
    stop: float,
    job_id: str | None = None,
    most: int = sys.maxsize,
) -> list[PackedRun]:
    """Return the `most` latest of those that ended from `start` until before `stop`.

    With a `job_id`, those that cannot have it are left out.
    """
    ends: tuple[bytes, ...] = ((job_id or "").encode(errors="replace"),)
    with suppress(ValueError):
        ends += (uuid.UUID(job_id or "").bytes,)
    found, packed = snapshot.index(JOBS, start, select), set[PackedRun]()
    blocks = (
        (series, tier, number)
        for tier in SLOWEST.tiers
        for number in reversed(tier.blocks(start, stop, snapshot.settings, snapshot.now))
        for series in found
    )
    for some in batched(blocks, _BLOCKS_PER_ROUND_TRIP):
        some = [(s, tier, n) for s, tier, n in some if (n + 1) * tier.block_seconds > start]
        keys = (snapshot.keys.by_step(SLOWEST, tier, s.id, n) for s, tier, n in some)
        replies = snapshot.fetch(("HGETALL", key) for key in keys)
        for (series, tier, number), reply in zip(some, replies, strict=True):
            for step, value in fields_in(reply).items():
                if step.isdigit() and value.endswith(ends):
                    step_at = number * tier.block_seconds + int(step) * tier.step_seconds
                    if start <= (at := SlowRun.ended_at(value, step_at)) < stop:
                        packed.add((at, series.names, value))
        if len(packed) > most:
            start = sorted(at for at, _, _ in packed)[-most]
            packed = {each for each in packed if each[0] >= start}
    return sorted(packed, reverse=True)[:most]


def unpacked(runs: Iterable[PackedRun]) -> Iterator[tuple[Names, SlowRun]]:
    """This is apart, since most of the runs that are read are never shown."""
    for at, names, value in runs:
        with suppress(ValueError):
            yield names, SlowRun.unpack(value, at)


def examples(
    snapshot: Snapshot, table: Table, select: Select, since: float
) -> Iterator[tuple[Names, Example]]:
    """A damaged one is left out: the counts, which say what is missing, are in the rows."""
    for names, [value] in snapshot.attachments(table, since, select):
        with suppress(ValueError):
            yield names, Example.unpack(value)


def failed_runs(
    snapshot: Snapshot, select: Select, since: float, job_id: str | None
) -> Iterator[tuple[Names, list[FailedRun] | None]]:
    """Yield each series' latest failures and retries; None if they are lost or damaged."""
    since = max(since, snapshot.now - snapshot.settings.history_retention)
    for names, [value] in snapshot.attachments(FAILED_RUNS, since, _named(select)):
        runs = FAILED_RUNS.unpack(value, job_id or "")
        yield names, None if runs is None else [*map(FailedRun._make, runs)]


def read_tallies(
    snapshot: Snapshot, table: TallyTable, select: Select, start: float, stop: float
) -> Iterator[tuple[Names, list[Tallies] | None]]:
    """Yield each series, and its spans that overlap this one; None if they are lost or damaged."""

    def overlaps(at: int, seconds: int) -> bool:
        return start - seconds < at < stop

    for names, values in snapshot.attachments(table, start // 3600 * 3600, _named(select)):
        latest = table.unpack(values[0], table.latest, loads=load_json)
        if not (latest and latest.sizes):
            yield names, None
            continue
        older = values[1] if start < (step := min(latest.sizes)).at else None
        earlier = table.unpack(older, table.earlier, overlaps, load_json)
        # A step that ended between the two reads is in both.
        yield (
            names,
            earlier and [earlier] + [latest] * (overlaps(*step) and step not in earlier.sizes),
        )


def _named(select: Select) -> Select:
    """Classes past the limit on series overwrite one another's values."""
    return lambda names: names[0] != OTHER and select(names)
