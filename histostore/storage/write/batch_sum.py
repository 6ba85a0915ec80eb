"""Merging the batches of a fold in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from itertools import groupby

from histostore.storage.schema.keys import series_id, shard_of
from histostore.storage.schema.tables import Event, SparseRow, Table
from histostore.storage.schema.tallies import MergedTable
from histostore.storage.write.batches import Batch, Row
from histostore.storage.write.inbox_entry import Entry

# A row's minute, owner, table and names.
_Key = tuple[int, tuple[str, ...], str, tuple[str, ...]]


class BatchSum:
    """What the batches of writers with the same settings add up to, in each shard.

    It holds rows as plain tuples and dicts, which the garbage collector stops tracking. Thousands
    of other objects would set off a full collection, and that stops the worker's jobs.
    """

    def __init__(self) -> None:
        self.last_sent_at, self.host = 0, ""
        self.left_out: set[str] = set()  # the shards that had some of it already
        self._rows: dict[str, dict[_Key, SparseRow]] = defaultdict(dict)
        self._events: dict[str, set[Event]] = defaultdict(set)

    def __len__(self) -> int:
        return sum(map(len, self._rows.values())) + sum(map(len, self._events.values()))

    def add(self, serial: int, entry: Entry, folded_serials: Mapping[str, int]) -> None:
        """Leave out what belongs to a shard that has this batch already."""
        self.last_sent_at, self.host = max(self.last_sent_at, entry.sent_at), entry.host
        for row in entry.batch.rows:
            table, names, at, values = row
            shard = series_id(owner := row.owner).shard
            if serial > folded_serials[shard]:
                held = self._rows[shard].setdefault((at, owner, table.code, names), values)
                if held is not values:
                    table.merge(held, values)
            else:
                self.left_out.add(shard)
        for event in entry.batch.events:
            if serial > folded_serials[shard := shard_of(event.stream, event.name)]:
                self._events[shard].add(event)

    def concerns(self, shard: str) -> bool:
        return shard in self._rows or shard in self._events

    def tallied(self, shard: str) -> set[tuple[MergedTable, tuple[str, ...]]]:
        series = ((Table.by_code[code], names) for _, _, code, names in self._rows.get(shard, ()))
        return {(table, names) for table, names in series if isinstance(table, MergedTable)}

    def take_parts(self, shard: str) -> Iterator[Batch]:
        """The order is part of the format: one process goes on where another's count ends."""
        rows, events = self._rows.pop(shard, {}), self._events.pop(shard, set())
        for (at, _), keys in groupby(sorted(rows), lambda key: key[:2]):
            yield Batch([Row(Table.by_code[key[2]], key[3], at, rows[key]) for key in keys], [])
        for event in sorted(events, key=lambda e: (e.at, e.text, repr(astuple(e.stream)), e.name)):
            yield Batch([], [event])
