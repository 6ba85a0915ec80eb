"""Finding the series that each table holds, and the damage that is known."""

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


def find(
    connection: Connection, keys: Keys, tables: list[Table], since: float, now: float
) -> tuple[list[Index], list[Damage]]:
    """Return each table's series with a row from ``since`` on, in no order."""
    # Every report reads the drops, which are one series.
    shards = [series_id(()).shard] if tables == [DROPS] else SHARDS
    wanted = ["format", *(name for table in tables for name in written_fields(table))]
    commands: list[Command] = []
    for shard in shards:
        # The state comes first, so that an index which it tells of exists by then.
        commands.append(("HMGET", keys.state(shard), *wanted))
        commands.append(("ZRANGEBYSCORE", keys.damage(shard), since, "+inf"))
        commands += [
            ("ZRANGEBYSCORE", keys.index(table, shard), since, "+inf", "WITHSCORES")
            for table in tables
        ]
    replies = iter(connection.fetch(commands))
    found: list[Index] = [{} for _ in tables]
    codes, damages, doubted = {"notes", "state", *(table.code for table in tables)}, [], []
    for shard in shards:
        fields, noted, *indexes = islice(replies, 2 + len(tables))
        found_fields = {} if fields is WRONG_TYPE else dict(zip(wanted, fields, strict=True))
        state = State(now, {k: int(v) for k, v in found_fields.items() if v and v.isdigit()}, {})
        if WRONG_TYPE in (fields, noted, *indexes):
            damages.append(Damage("type", tables[0].code))
        if state.numbers.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            damages.append(Damage("newer", tables[0].code))
        if noted is not WRONG_TYPE:
            damages += [each for each in map(Damage.parse, noted) if each.table_code in codes]
        for table, index, own in zip(tables, indexes, found, strict=True):
            for entry, last_at in pairs(index):
                if series := _series(entry, shard):
                    own[series] = float(last_at)
            if not index and (state.written_at(table) or 0) > max(since, now - 86_400):
                doubted.append((table, shard))
    exist = connection.fetch(("EXISTS", keys.index(*each)) for each in doubted)
    damages += [Damage("index", t.code) for (t, _), n in zip(doubted, exist, strict=True) if not n]
    for table, own in zip(tables, found, strict=True):
        if Damage("full", table.code) in damages:
            damages.append(Damage("full", "state", commonest_pattern(s.names for s in own)))
    return found, damages


@lru_cache(maxsize=32_768)
def _series(index_entry: bytes, shard: str) -> Series | None:
    entry = index_entry.decode(errors="replace")
    if (names := names_in(entry)) is None:
        return None
    return Series(names, identify(entry)._replace(shard=shard), repr((shard, names[:2])))
