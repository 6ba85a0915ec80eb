"""Running totals for counters, which must not fall when one of their parts expires."""

from collections.abc import Collection

from histostore.storage.connection import Command
from histostore.storage.read.index import Names
from histostore.storage.read.snapshot import Snapshot, add_totals, is_totals
from histostore.storage.replies import fields_in
from histostore.storage.schema.damage import names_in
from histostore.storage.schema.keys import SHARDS
from histostore.storage.schema.tables import OTHER, TOTALS_IDLE_SECONDS, Table


def read_counters(
    snapshot: Snapshot, table: Table, label_count: int | None = None, shown: Collection[Names] = ()
) -> list[tuple[Names, dict[str, int]]]:
    """Return the totals by their first names. A counter lives while a part does, or it is `shown`.

    Each part that its counter can outlive is saved as it is read. The saved value stands in once
    the part has expired, and apply.lua starts from it if the part comes back.
    """
    keys = {shard: snapshot.keys.saved_totals(table, shard) for shard in SHARDS}
    replies = snapshot.fetch(("HGETALL", key) for key in keys.values())
    saved = {
        (key, entry.decode(errors="replace")): packed
        for key, reply in zip(keys.values(), replies, strict=True)
        for entry, packed in fields_in(reply).items()
    }
    parts: list[tuple[Names, bytes]] = []
    writes: list[Command] = []
    used_keys = {key for key, _ in saved}
    for series, packed in snapshot.packed_totals(table):
        names, place = series.names[:label_count], (keys[series.id.shard], series.id.index_entry)
        parts.append((names, packed))
        # Each shard has an (other) of its own.
        can_be_outlived = names != series.names or names in shown or OTHER in names
        if saved.pop(place, None) != packed and can_be_outlived:
            writes.append(("HSET", *place, packed))
            used_keys.add(place[0])
    alive = {names for names, _ in parts} | set(shown)
    for place, packed in saved.items():
        names = (names_in(place[1]) or ())[:label_count]
        if names in alive and is_totals(table, packed):
            parts.append((names, packed))
        else:
            writes.append(("HDEL", *place))
    # A server that refuses these still gives the scrape.
    writes += (("EXPIRE", key, TOTALS_IDLE_SECONDS) for key in used_keys)
    snapshot.connection.pipelined(writes)
    return add_totals(table, parts)
