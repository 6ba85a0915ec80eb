"""Turning rows and events into calls of the apply script."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from histostore.settings import Settings
from histostore.storage.job_tables import (
    ERRORS,
    LAST_RUN_SECONDS,
    MAX_ERROR_KINDS,
    SLOWEST_TIERS,
    rank_of,
)
from histostore.storage.keys import EVENT_BLOCK_SECONDS, SHARDS, Keys, SeriesId, series_id, shard_of
from histostore.storage.state import settings_field
from histostore.storage.tables import OTHER, TOTALS_IDLE_SECONDS, Event, SparseRow, Table

GUARD_SECONDS = 6 * 3600
# A row costs Redis about as much as ten fields more. The limit keeps a call well under 10 ms.
_ROW_WEIGHT = 10
_WEIGHT_PER_CALL = 800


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
    """As much for one shard as one script call should take."""

    shard: str
    rows: list[Row]
    events: list[Event]


def split(rows: Iterable[Row], events: Iterable[Event]) -> Iterator[Batch]:
    """A job row and the rows that add to it stay in one batch, so they are applied together."""
    together: dict[tuple[tuple[str, ...], int], list[Row]] = defaultdict(list)
    for row in rows:
        together[row.owner, row.at].append(row)
    parts = [Batch(series_id(owner).shard, each, []) for (owner, _), each in together.items()]
    parts += [Batch(shard_of(event.stream), [], [event]) for event in events]

    filling: dict[str, Batch] = {}
    weights: dict[str, int] = defaultdict(int)
    for part in parts:
        shard = part.shard
        batch = filling.setdefault(shard, Batch(shard, [], []))
        batch.rows += part.rows
        batch.events += part.events
        weights[shard] += sum(_ROW_WEIGHT + len(row.values) for row in part.rows) or _ROW_WEIGHT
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
    # Parents come first: a row goes wherever its parent's row went.
    tables = dict.fromkeys(row.table for row in batch.rows)
    for table in sorted(tables, key=lambda each: each.parent is not None):
        used_keys.append(keys.index(table, batch.shard))
        rows = [
            _encode_row(row, batch.shard, keys, settings, used_keys)
            for row in batch.rows
            if row.table is table
        ]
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
        "trend_seconds": round(settings.trend_retention),
        "last_run_seconds": LAST_RUN_SECONDS,
        "max_error_kinds": MAX_ERROR_KINDS,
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
        "has_parent": table.parent is not None,
        "limit": table.is_bounded and math.ceil(settings.max_series / len(SHARDS)),
    }


def _encode_row(
    row: Row, shard: str, keys: Keys, settings: Settings, used_keys: list[str]
) -> dict[str, Any]:
    """Describe a row to the script, and add its keys in the order that the script takes."""
    table, series = row.table, _series_in(shard, row.names)
    encoded = {"entry": series.index_entry, "at": row.at, **_encode_fields(row)}
    if table.parent or table.is_bounded:
        owner = _series_in(shard, row.owner)
        encoded |= {
            "id": series.digest,
            "owner": owner.digest,
            "others": _others(row.owner, table is ERRORS),
        }
        if table is ERRORS:
            used_keys.append(keys.error_kinds(owner))
            encoded["has_kinds"] = True
    for tier in table.tiers:
        block_key = keys.block(table, tier, series, row.at // tier.block_seconds)
        used_keys += (block_key, keys.spill(block_key))
    if table.totals:
        used_keys.append(keys.totals(table, series))

    greatest, latest = [], []
    for name in table.attachments:
        if (value := row.values.get(table.positions[name])) is None:
            continue
        if name == "slowest":
            for tier in SLOWEST_TIERS:
                number, seconds = divmod(row.at, tier.block_seconds)
                used_keys.append(keys.slowest(tier, series, number))
                expires_at = (number + 1) * tier.block_seconds + tier.retention_seconds(settings)
                greatest.append((seconds // tier.step_seconds, value, expires_at))
        elif name == "example":
            used_keys.append(keys.example(series))
            greatest.append((0, value, row.at + 600 + round(settings.trend_retention)))
        else:
            used_keys.append(keys.last_runs(name, shard))
            latest.append(rank_of(bytes.fromhex(value)) // 1000)
    return encoded | {"greatest": greatest, "latest": latest}


def _series_in(shard: str, names: tuple[str, ...]) -> SeriesId:
    series = series_id(names)
    return series if series.shard == shard else series._replace(shard=shard)


@lru_cache(maxsize=8192)
def _others(owner: tuple[str, ...], is_error: bool) -> tuple[str, ...]:
    """List where a row goes once it has lost its error kind, its class too, or all its names."""
    kind = (OTHER, "", "") if is_error else ()
    owners = [owner, (OTHER, *owner[1:]), (OTHER,) * len(owner)]
    others = [series_id(each + kind) for each in owners]
    return tuple(each.digest + each.index_entry for each in others)


def _encode_fields(row: Row) -> dict[str, list[Any]]:
    sums: list[Any] = []
    maxima: list[Any] = []
    layout = _layout(row.table)
    for position, value in row.values.items():
        if value and position < len(layout):
            encoding, bit_offset, position_text, ceiling = layout[position]
            if ceiling is None:
                sums.append((encoding, bit_offset, str(value), position_text))
            else:
                maxima.append((encoding, bit_offset, str(min(value, ceiling))))
    return {"sums": sums, "maxima": maxima}


@cache
def _layout(table: Table) -> list[tuple[str, int, str, int | None]]:
    """Each field's type, bit offset, position and, for a maximum, highest value."""
    return [
        (
            field.encoding,
            table.byte_offsets[position] * 8,
            str(position),
            2**field.bits - 1 if field.merge == "max" else None,
        )
        for position, field in enumerate(table.fields)
    ]
