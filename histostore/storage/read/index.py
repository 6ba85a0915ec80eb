"""Finding the series that each table holds, and the damage that is known."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any

from histostore.storage.connection import Connection
from histostore.storage.replies import WRONG_TYPE, numbers_in, pairs
from histostore.storage.schema.damage import Damage, commonest_pattern, names_in
from histostore.storage.schema.keys import SHARDS, Keys, SeriesId, identify
from histostore.storage.schema.state import State, written_fields
from histostore.storage.schema.tables import FORMAT_VERSION, Table

Names = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Series:
    """``owner`` is the same for a job series and for those that add to it."""

    names: Names
    id: SeriesId
    owner: str


class Named(frozenset[str]):
    """Selects the series that begin with one of these names, with no look at the others."""

    def __call__(self, names: Names) -> bool:
        return not self.isdisjoint(names[:1])


@dataclass
class Index:
    """One table's series in the order of their names, each with the start of its newest minute."""

    last_at: dict[Series, float]
    damages: list[tuple[Damage, float]]  # each with the latest time that it concerns

    def named(self, first_names: Iterable[str]) -> list[Series]:
        known = sorted(self._by_name.keys() & first_names)
        return [series for name in known for series in self._by_name[name]]

    @cached_property
    def _by_name(self) -> dict[str, list[Series]]:
        named = (series for series in self.last_at if series.names)
        return {name: [*own] for name, own in groupby(named, lambda each: each.names[0])}


class Indexes:
    """Each table's index is fetched once, when it is first asked for.

    ``hashes`` has each shard's state. That was read first, so an index which it tells of exists.
    """

    def __init__(self, connection: Connection, keys: Keys, state: State, hashes: list[Any]) -> None:
        self._connection, self._keys, self._state, self._hashes = connection, keys, state, hashes
        self._loaded: dict[Table, Index] = {}

    def of(self, *tables: Table) -> list[Index]:
        missing = [table for table in tables if table not in self._loaded]
        asked = [(t, shard) for t in missing if t not in self._unused for shard in SHARDS]
        commands = (("ZRANGE", self._keys.index(*each), 0, -1, "WITHSCORES") for each in asked)
        replies = dict(zip(asked, self._connection.fetch(commands), strict=True))
        for table in missing:
            self._loaded[table] = self._index(table, [replies.get((table, s)) for s in SHARDS])
        return [self._loaded[table] for table in tables]

    @cached_property
    def _unused(self) -> list[Table]:
        """Most stores use few of the tables. Make sure, since the state may have been evicted."""
        tables = [table for table in Table.by_code.values() if not self._state.written_at(table)]
        commands = (("EXISTS", *(self._keys.index(t, shard) for t in tables)) for shard in SHARDS)
        return tables if tables and not any(self._connection.pipelined(commands)) else []

    @cached_property
    def _noted(self) -> list[Any]:
        keys = map(self._keys.damage, SHARDS)
        return self._connection.fetch(("ZRANGE", key, 0, -1, "WITHSCORES") for key in keys)

    def _index(self, table: Table, replies: list[Any]) -> Index:
        noted = (
            (Damage.parse(entry), float(at)) for own in self._noted for entry, at in pairs(own)
        )
        damages = [each for each in noted if each[0].table_code in ("notes", "state", table.code)]
        if WRONG_TYPE in (*self._hashes, *self._noted, *replies):
            damages.append((Damage("type", table.code), math.inf))
        if self._state.numbers.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            damages.append((Damage("newer", table.code), math.inf))
        found: dict[Series, float] = {}
        for shard, fields, reply in zip(SHARDS, self._hashes, replies, strict=True):
            found |= {own: float(at) for e, at in pairs(reply) if (own := _series(e, shard))}
            if reply == []:
                written_at = max(map(numbers_in(fields).get, written_fields(table), (0, 0)))
                if written_at > self._state.now - 86_400:
                    damages.append((Damage("index", table.code), written_at))
        last_at = {series: found[series] for series in sorted(found, key=attrgetter("names"))}
        if full_at := [at for damage, at in damages if damage == Damage("full", table.code)]:
            pattern = commonest_pattern(series.names for series in last_at)
            damages.append((Damage("full", "state", pattern), max(full_at)))
        return Index(last_at, damages)


@lru_cache(maxsize=32_768)
def _series(index_entry: bytes, shard: str) -> Series | None:
    entry = index_entry.decode(errors="replace")
    if (names := names_in(entry)) is None:
        return None
    return Series(names, identify(entry)._replace(shard=shard), repr((shard, names[:2])))
