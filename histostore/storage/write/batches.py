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
from histostore.storage.schema.job_tables import LAST_RUN_SECONDS, rank_of
from histostore.storage.schema.keys import EVENT_BLOCK_SECONDS, SHARDS, Keys, SeriesId, series_id
from histostore.storage.schema.state import State
from histostore.storage.schema.tables import (
    HOURS,
    OTHER,
    TOTALS_IDLE_SECONDS,
    Event,
    SparseRow,
    Table,
    Tier,
)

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
    return max(TOTALS_IDLE_SECONDS, round(settings.history_retention) + 2 * 3600)


class Rules:
    """How one fold stores its rows: by the settings in force, whatever its own process has."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.settings = state.complete(Settings())
        self.tier = cache(self._tier)

    def _tier(self, tier: Tier) -> tuple[int, int, float]:
        """Its step, its life, and since when a block that is absent counts as lost."""
        since = self.state.complete_since(tier)
        # A released worker may have written more since the state was read.
        return tier.step_seconds, tier.retention_seconds(self.settings), since and since + 3600


def encode(shard: str, batch: Batch, keys: Keys, rules: Rules) -> tuple[list[str], list[Any]]:
    """Return the script's keys, then its document and attachments. apply.lua names the parts."""
    call, settings = _Call(shard, keys, rules), rules.settings
    # Parents come first: a row goes wherever its parent's row went.
    tables = sorted(dict.fromkeys(r.table for r in batch.rows), key=lambda t: t.parent is not None)
    groups = [call.group(table, [r for r in batch.rows if r.table is table]) for table in tables]
    events = [call.event(event) for event in batch.events]
    document = (
        *(groups, events, list(call.others), math.ceil(settings.max_series / len(SHARDS))),
        *(round(settings.trend_retention), round(settings.history_retention)),
        *(index_seconds(settings), TOTALS_IDLE_SECONDS, LAST_RUN_SECONDS),
    )
    return call.used_keys, [json.dumps(document, separators=(",", ":")), *call.attachments]


class _Call:
    """Collects keys and attachments in the order in which the script takes them."""

    def __init__(self, shard: str, keys: Keys, rules: Rules) -> None:
        self.used_keys = [keys.state(shard), keys.damage(shard), keys.trial(shard)]
        self.attachments: list[bytes] = []
        self.others: dict[str, int] = {}
        self._shard, self._keys, self._rules, self._settings = shard, keys, rules, rules.settings

    def event(self, event: Event) -> tuple[Any, ...]:
        stream, at, text, name = event
        life = stream.retention_seconds(self._settings)
        if stream.latest:
            series = series_id((name,))
            self.used_keys.append(self._keys.latest_events(stream, series))
            self.used_keys.append(self._keys.event_names(stream, self._shard))
            return repr(float(at)), text, stream.latest, int(at) + life, series.index_entry, life
        hour = int(at // EVENT_BLOCK_SECONDS)
        self.used_keys.append(self._keys.events(stream, hour))
        return repr(float(at)), text, stream.cap_per_hour, (hour + 1) * EVENT_BLOCK_SECONDS + life

    def group(self, table: Table, rows: list[Row]) -> tuple[Any, ...]:
        keys, shard = self._keys, self._shard
        latest = [each for each in table.attachments if each.kept_by == "instant"]
        self.used_keys += (keys.index(table, shard), keys.saved_totals(table, shard))
        self.used_keys += [keys.last_runs(each.key, shard) for each in latest]
        return (
            table.code,
            table.row_bytes,
            [*map(self._rules.tier, table.tiers)],
            8 * len(table.fields) if table.totals else 0,
            table.parent is not None,
            table.most_per_parent,
            len(latest),
            [self._row(row, [table.positions[each.name] for each in latest]) for row in rows],
        )

    def _row(self, row: Row, latest_positions: list[int]) -> tuple[Any, ...]:
        table, keys, series = row.table, self._keys, _series_in(self._shard, row.names)
        owner = _series_in(self._shard, row.owner)
        if table.most_per_parent:
            self.used_keys.append(keys.kinds(table, owner))
        for tier in table.tiers:
            block_key = keys.block(table, tier, series, row.at // tier.block_seconds)
            self.used_keys += (block_key, keys.spill(block_key))
        if table.totals:
            self.used_keys.append(keys.totals(table, series))
        others = self.others.setdefault(_others(row), len(self.others) + 1)
        latest = [
            rank_of(bytes.fromhex(row.values[n])) // 1000 if n in row.values else False
            for n in latest_positions
        ]
        sums, maxima = _encode_fields(row)
        places = self._places(row, series)
        counts = len(sums) // 4, len(maxima) // 4, len(places) // 3
        names = series.index_entry, series.digest, owner.digest, others
        return *names, row.at, *counts, *sums, *maxima, *places, *latest

    def _places(self, row: Row, series: SeriesId) -> list[Any]:
        """Return a field, an expiry and an attachment's number, for each key that may keep one."""
        places: list[Any] = []
        for attachment in row.table.attachments:
            value = row.values.get(row.table.positions[attachment.name])
            if value is None or attachment.kept_by == "instant":
                continue
            self.attachments.append(bytes.fromhex(value))
            if attachment.kept_by == "series":
                self.used_keys.append(self._keys.by_series(attachment, series))
                life = HOURS.step_seconds + HOURS.retention_seconds(self._settings)
                places += ("0", row.at + life, len(self.attachments))
            for tier in attachment.tiers:
                number, seconds = divmod(row.at, tier.block_seconds)
                self.used_keys.append(self._keys.by_step(attachment, tier, series, number))
                end = (number + 1) * tier.block_seconds + tier.retention_seconds(self._settings)
                places += (str(seconds // tier.step_seconds), end, len(self.attachments))
        return places


def _series_in(shard: str, names: tuple[str, ...]) -> SeriesId:
    series = series_id(names)
    return series if series.shard == shard else series._replace(shard=shard)


def _others(row: Row) -> str:
    """Tell where a row goes once it has lost its own names, its class too, or all its names."""
    owner, more = row.owner, len(row.names) - len(row.owner)
    return _list_others(owner if more else (OTHER, *owner[1:])[: len(owner)], more)


@lru_cache(maxsize=1024)
def _list_others(owner: tuple[str, ...], more_names: int) -> str:
    kind = (OTHER, *[""] * more_names)[:more_names]
    owners = [owner, (OTHER, *owner[1:]), (OTHER,) * len(owner)]
    others = [series_id(each + kind) for each in owners]
    return "\n".join(each.digest + each.index_entry for each in others)


def _encode_fields(row: Row) -> tuple[list[Any], list[Any]]:
    """Values are text, since Lua would round a number, or hand it to Redis as 3e+8."""
    sums: list[Any] = []
    maxima: list[Any] = []
    layout = _layout(row.table)
    for position, value in row.values.items():
        if position < len(layout):
            encoding, bit_offset, position_text, ceiling = layout[position]
            if ceiling is not None:
                value = min(value, ceiling)
                hourly = row.table.fields[position].in_step(value, row.at, HOURS.step_seconds)
                maxima += (encoding, bit_offset, str(value), str(hourly))
            elif value:
                sums += (encoding, bit_offset, str(value), position_text)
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
