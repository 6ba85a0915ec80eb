"""Turning rows and events into calls of the apply script."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from histostore.settings import Settings
from histostore.storage.keys import EVENT_BLOCK_SECONDS, Keys, series_id, shard_of
from histostore.storage.state import settings_field
from histostore.storage.tables import TOTALS_IDLE_SECONDS, Event, Table

GUARD_SECONDS = 6 * 3600
# A row costs Redis about as much as ten fields more. The limit keeps a call well under 10 ms.
_ROW_WEIGHT = 10
_WEIGHT_PER_CALL = 800


class Row(NamedTuple):
    """What to add to one series in the minute that starts at ``at``, by field position."""

    table: Table
    names: tuple[str, ...]
    at: int
    values: dict[int, int]


@dataclass
class Batch:
    """As much for one shard as one script call should take."""

    shard: str
    rows: list[Row]
    events: list[Event]


def split(rows: Iterable[Row], events: Iterable[Event]) -> Iterator[Batch]:
    filling: dict[str, Batch] = {}
    weights: dict[str, int] = defaultdict(int)
    items: list[Row | Event] = [*rows, *events]
    for item in items:
        shard = series_id(item.names).shard if isinstance(item, Row) else shard_of(item.stream)
        batch = filling.setdefault(shard, Batch(shard, [], []))
        weights[shard] += _ROW_WEIGHT
        if isinstance(item, Row):
            batch.rows.append(item)
            weights[shard] += len(item.values)
        else:
            batch.events.append(item)
        if weights[shard] >= _WEIGHT_PER_CALL:
            weights[shard] = 0
            yield filling.pop(shard)
    yield from filling.values()


def index_seconds(settings: Settings) -> int:
    """How long an idle series stays known: as long as any of its keys can live."""
    return max(TOTALS_IDLE_SECONDS, round(settings.trend_retention) + 2 * 3600)


def encode(batch: Batch, keys: Keys, settings: Settings) -> tuple[list[str], str]:
    """Return the script's keys, from the second on, and the batch as JSON."""
    used_keys = [keys.state(batch.shard), keys.damage(batch.shard)]
    groups = []
    for table in dict.fromkeys(row.table for row in batch.rows):
        used_keys.append(keys.index(table, batch.shard))
        rows = []
        for row in batch.rows:
            if row.table is not table:
                continue
            series = series_id(row.names)
            if series.shard != batch.shard:
                series = series._replace(shard=batch.shard)
            for tier in table.tiers:
                block_key = keys.block(table, tier, series, row.at // tier.block_seconds)
                used_keys += (block_key, keys.spill(block_key))
            if table.totals:
                used_keys.append(keys.totals(table, series))
            rows.append((series.index_entry, row.at, *_encode_fields(row)))
        groups.append({**_describe(table, settings), "rows": rows})

    events = []
    for stream, at, text in batch.events:
        hour = int(at // EVENT_BLOCK_SECONDS)
        used_keys.append(keys.events(stream, hour))
        expires_at = (hour + 1) * EVENT_BLOCK_SECONDS + stream.retention_seconds(settings)
        events.append((repr(float(at)), text, stream.cap_per_hour, expires_at))

    document = {
        "groups": groups,
        "events": events,
        "settings": settings_field(settings),
        "guard_seconds": GUARD_SECONDS,
        "state_seconds": index_seconds(settings),
    }
    return used_keys, json.dumps(document, separators=(",", ":"), check_circular=False)


def _describe(table: Table, settings: Settings) -> dict[str, Any]:
    return {
        "table": table.code,
        "row_bytes": table.row_bytes,
        "tiers": [
            {"step": tier.step_seconds, "retention": tier.retention_seconds(settings)}
            for tier in table.tiers
        ],
        "totals_bytes": 8 * len(table.fields) if table.totals else 0,
        "totals_seconds": TOTALS_IDLE_SECONDS,
        "index_seconds": index_seconds(settings),
    }


def _encode_fields(row: Row) -> tuple[list[Any], list[Any]]:
    sums: list[Any] = []
    maxima: list[Any] = []
    layout = _layout(row.table)
    for position, value in row.values.items():
        if value:
            encoding, bit_offset, position_text, is_sum = layout[position]
            (sums if is_sum else maxima).append((encoding, bit_offset, str(value), position_text))
    return sums, maxima


@cache
def _layout(table: Table) -> list[tuple[str, int, str, bool]]:
    return [
        (field.encoding, table.byte_offsets[position] * 8, str(position), field.merge == "sum")
        for position, field in enumerate(table.fields)
    ]
