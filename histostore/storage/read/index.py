"""Finding the series that each table holds, and the damage that is known."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from histostore.storage.connection import Command, Connection
from histostore.storage.replies import WRONG_TYPE, pairs
from histostore.storage.schema.damage import Damage, commonest_pattern, names_in
from histostore.storage.schema.keys import SHARDS, Keys, SeriesId, identify, series_id
from histostore.storage.schema.state import State, written_fields
from histostore.storage.schema.tables import DROPS, FORMAT_VERSION, Table

Names = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Series:
    """``owner`` is the same for a job series and for those that add to it."""

    names: Names
    id: SeriesId
    owner: str


# Each series, with the start of its newest minute.
Index = dict[Series, float]


class Indexes:
    """Each table's index is fetched once, when it is first asked for."""

    def __init__(self, connection: Connection, keys: Keys, now: float) -> None:
        self._connection, self._keys, self._now = connection, keys, now
        # With each damage, the latest time that it concerns.
        self._loaded: dict[Table, tuple[Index, list[tuple[Damage, float]]]] = {}
        self._patterns: dict[tuple[Table, float], str] = {}

    def find(self, tables: list[Table], since: float) -> tuple[list[Index], list[Damage]]:
        """Return each table's series with a row from ``since`` on, in no order."""
        if missing := [table for table in tables if table not in self._loaded]:
            self._load(missing)
        found, damages = [], []
        for table in tables:
            index, noted = self._loaded[table]
            found.append({series: last_at for series, last_at in index.items() if last_at >= since})
            damages += [damage for damage, at in noted if at >= since]
            if Damage("full", table.code) in damages:
                if (table, since) not in self._patterns:
                    self._patterns[table, since] = commonest_pattern(s.names for s in found[-1])
                damages.append(Damage("full", "state", self._patterns[table, since]))
        return found, damages

    def _load(self, tables: list[Table]) -> None:
        # Every report reads the drops, which are one series.
        keys, shards = self._keys, [series_id(()).shard] if tables == [DROPS] else SHARDS
        wanted = ["format", *(name for table in tables for name in written_fields(table))]
        commands: list[Command] = []
        for shard in shards:
            # The state comes first, so that an index which it tells of exists by then.
            commands.append(("HMGET", keys.state(shard), *wanted))
            for key in (keys.damage(shard), *(keys.index(table, shard) for table in tables)):
                commands.append(("ZRANGE", key, 0, -1, "WITHSCORES"))
        replies = iter(self._connection.fetch(commands))
        self._loaded |= {table: ({}, []) for table in tables}
        for shard in shards:
            fields, noted, *indexes = islice(replies, 2 + len(tables))
            held = () if fields is WRONG_TYPE else zip(wanted, fields, strict=True)
            state = State(self._now, {k: int(v) for k, v in held if v and v.isdigit()}, {})
            parsed = [(Damage.parse(entry), float(at)) for entry, at in pairs(noted)]
            for table, index in zip(tables, indexes, strict=True):
                own, damages = self._loaded[table]
                for entry, last_at in pairs(index):
                    if series := _series(entry, shard):
                        own[series] = float(last_at)
                damages += [e for e in parsed if e[0].table_code in ("notes", "state", table.code)]
                if WRONG_TYPE in (fields, noted, index):
                    damages.append((Damage("type", table.code), math.inf))
                if state.numbers.get("format", FORMAT_VERSION) > FORMAT_VERSION:
                    damages.append((Damage("newer", table.code), math.inf))
                if not index and (written_at := state.written_at(table) or 0) > self._now - 86_400:
                    damages.append((Damage("index", table.code), written_at))


@lru_cache(maxsize=32_768)
def _series(index_entry: bytes, shard: str) -> Series | None:
    entry = index_entry.decode(errors="replace")
    if (names := names_in(entry)) is None:
        return None
    return Series(names, identify(entry)._replace(shard=shard), repr((shard, names[:2])))
