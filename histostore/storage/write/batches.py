"""Rows and events, grouped into batches and turned into calls of the apply script."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from histostore.settings import Settings
from histostore.storage.schema.job_tables import (
    ERRORS,
    LAST_RUN_SECONDS,
    MAX_ERROR_KINDS,
    SLOWEST_TIERS,
    rank_of,
)
from histostore.storage.schema.keys import EVENT_BLOCK_SECONDS, SHARDS, Keys, SeriesId, series_id
from histostore.storage.schema.state import settings_field
from histostore.storage.schema.tables import OTHER, TOTALS_IDLE_SECONDS, Event, SparseRow, Table

_ROWS_PER_BATCH = 500
# A row costs Redis about as much as ten fields more. The limit keeps a call well under 10 ms.
_ROW_WEIGHT = 10
_WEIGHT_PER_CALL = 800

Label = TypeVar("Label")


class Row(NamedTuple):
    """What to add to one series in the minute that starts at ``at``, by field position."""

    table: Table
    names: tuple[str, ...]
    at: int
    values: SparseRow

    @property
    def owner(self) -> tuple[str, ...]:
        """The names that decide its shard."""
        return self.names[:2] if self.table.parent else self.names


@dataclass
class Batch:
    rows: list[Row]
    events: list[Event]


def split(rows: Iterable[Row], events: Iterable[Event]) -> Iterator[Batch]:
    """Make batches for the inbox, each small enough to decode in a millisecond or two."""
    # A job row and the rows that add to it stay together, so that they are applied together.
    parts: dict[tuple[int, tuple[str, ...]], Batch] = defaultdict(lambda: Batch([], []))
    for row in rows:
        parts[row.at, row.owner].rows.append(row)
    batch = Batch([], [])
    for part in (*parts.values(), *(Batch([], [event]) for event in events)):
        batch.rows += part.rows
        batch.events += part.events
        if len(batch.rows) + len(batch.events) >= _ROWS_PER_BATCH:
            yield batch
            batch = Batch([], [])
    if batch.rows or batch.events:
        yield batch


def fill(parts: Iterable[tuple[Label, Batch]]) -> Iterator[tuple[Label, int, Batch]]:
    """Join parts of one label into as much as one script call should take, and count them."""
    for label, own in groupby(parts, itemgetter(0)):
        batch, count, weight = Batch([], []), 0, 0
        for _, part in own:
            if weight >= _WEIGHT_PER_CALL:
                yield label, count, batch
                batch, count, weight = Batch([], []), 0, 0
            batch.rows += part.rows
            batch.events += part.events
            count += 1
            weight += sum(_ROW_WEIGHT + len(row.values) for row in part.rows) or _ROW_WEIGHT
        yield label, count, batch


def index_seconds(settings: Settings) -> int:
    """How long an idle series stays known: as long as any of its keys can live."""
    return max(TOTALS_IDLE_SECONDS, round(settings.trend_retention) + 2 * 3600)


def encode(shard: str, batch: Batch, keys: Keys, settings: Settings) -> tuple[list[str], list[Any]]:
    """Return the script's keys, and its arguments from the fourth on. apply.lua names the parts."""
    call = _Call(shard, keys, settings)
    # Parents come first: a row goes wherever its parent's row went.
    tables = sorted(dict.fromkeys(r.table for r in batch.rows), key=lambda t: t.parent is not None)
    groups = [call.group(table, [r for r in batch.rows if r.table is table]) for table in tables]
    events = [call.event(event) for event in batch.events]
    limits = round(settings.trend_retention), index_seconds(settings), TOTALS_IDLE_SECONDS
    document = (
        *(groups, events, list(call.others), settings_field(settings)),
        *(*limits, LAST_RUN_SECONDS, MAX_ERROR_KINDS),
    )
    return call.used_keys, [json.dumps(document, separators=(",", ":")), *call.attachments]


class _Call:
    """Collects keys and attachments in the order in which the script takes them."""

    def __init__(self, shard: str, keys: Keys, settings: Settings) -> None:
        self.used_keys = [keys.state(shard), keys.damage(shard), keys.trial(shard)]
        self.attachments: list[bytes] = []
        self.others: dict[str, int] = {}
        self._shard, self._keys, self._settings = shard, keys, settings

    def event(self, event: Event) -> tuple[Any, ...]:
        stream, hour = event.stream, int(event.at // EVENT_BLOCK_SECONDS)
        self.used_keys.append(self._keys.events(stream, hour))
        expires_at = (hour + 1) * EVENT_BLOCK_SECONDS + stream.retention_seconds(self._settings)
        return repr(float(event.at)), event.text, stream.cap_per_hour, expires_at

    def group(self, table: Table, rows: list[Row]) -> tuple[Any, ...]:
        settings = self._settings
        latest = [name for name in table.attachments if name.startswith("last_")]
        self.used_keys.append(self._keys.index(table, self._shard))
        self.used_keys += [self._keys.last_runs(name, self._shard) for name in latest]
        return (
            table.code,
            table.row_bytes,
            [(tier.step_seconds, tier.retention_seconds(settings)) for tier in table.tiers],
            8 * len(table.fields) if table.totals else 0,
            table.is_bounded and math.ceil(settings.max_series / len(SHARDS)),
            table.parent is not None,
            table is ERRORS,
            len(latest),
            [self._row(row, [table.positions[name] for name in latest]) for row in rows],
        )

    def _row(self, row: Row, latest_positions: list[int]) -> tuple[Any, ...]:
        table, keys, series = row.table, self._keys, _series_in(self._shard, row.names)
        owner = _series_in(self._shard, row.owner)
        if table is ERRORS:
            self.used_keys.append(keys.error_kinds(owner))
        for tier in table.tiers:
            block_key = keys.block(table, tier, series, row.at // tier.block_seconds)
            self.used_keys += (block_key, keys.spill(block_key))
        if table.totals:
            self.used_keys.append(keys.totals(table, series))
        others = self.others.setdefault(_others(row.owner, table is ERRORS), len(self.others) + 1)
        latest = [
            str(rank_of(bytes.fromhex(row.values[n])) // 1000) if n in row.values else False
            for n in latest_positions
        ]
        sums, maxima = _encode_fields(row)
        greatest = self._greatest(row, series)
        counts = len(sums) // 4, len(maxima) // 3, len(greatest) // 2
        names = series.index_entry, series.digest, owner.digest, others
        return *names, row.at, *counts, *sums, *maxima, *greatest, *latest

    def _greatest(self, row: Row, series: SeriesId) -> list[Any]:
        """Return a field and an expiry for each key that may keep the row's attachment."""
        places: list[Any] = []
        name = next(iter(row.table.attachments), None)
        if name is None or (value := row.values.get(row.table.positions[name])) is None:
            return places
        self.attachments.append(bytes.fromhex(value))
        if name == "example":
            self.used_keys.append(self._keys.example(series))
            return ["0", row.at + 600 + round(self._settings.trend_retention)]
        for tier in SLOWEST_TIERS:
            number, seconds = divmod(row.at, tier.block_seconds)
            self.used_keys.append(self._keys.slowest(tier, series, number))
            expires_at = (number + 1) * tier.block_seconds + tier.retention_seconds(self._settings)
            places += (str(seconds // tier.step_seconds), expires_at)
        return places


def _series_in(shard: str, names: tuple[str, ...]) -> SeriesId:
    series = series_id(names)
    return series if series.shard == shard else series._replace(shard=shard)


def _others(owner: tuple[str, ...], is_error: bool) -> str:
    """Tell where a row goes once it has lost its error kind, its class too, or all its names."""
    return _list_others(owner if is_error else (OTHER, *owner[1:])[: len(owner)], is_error)


@lru_cache(maxsize=1024)
def _list_others(owner: tuple[str, ...], is_error: bool) -> str:
    kind = (OTHER, "", "") if is_error else ()
    owners = [owner, (OTHER, *owner[1:]), (OTHER,) * len(owner)]
    others = [series_id(each + kind) for each in owners]
    return "\n".join(each.digest + each.index_entry for each in others)


def _encode_fields(row: Row) -> tuple[list[Any], list[Any]]:
    sums: list[Any] = []
    maxima: list[Any] = []
    layout = _layout(row.table)
    for position, value in row.values.items():
        if value and position < len(layout):
            encoding, bit_offset, position_text, ceiling = layout[position]
            if ceiling is None:
                sums += (encoding, bit_offset, str(value), position_text)
            else:
                maxima += (encoding, bit_offset, min(value, ceiling))
    return sums, maxima


@cache
def _layout(table: Table) -> list[tuple[str, int, str, int | None]]:
    """Each field's type, bit offset, position and, for a maximum, highest value."""
    return [
        (
            field.encoding,
            table.byte_offsets[position] * 8,
            f"#{position}",
            2**field.bits - 1 if field.merge == "max" else None,
        )
        for position, field in enumerate(table.fields)
    ]
