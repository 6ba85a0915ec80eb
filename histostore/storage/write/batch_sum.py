"""Merging the batches of a fold in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from itertools import groupby

from histostore.storage.schema.keys import series_id, shard_of
from histostore.storage.schema.tables import Event, SparseRow, Table
from histostore.storage.write.batches import Batch, Row

# A row's minute, owner, table and names.
_Key = tuple[int, tuple[str, ...], str, tuple[str, ...]]


class BatchSum:
    """What the batches of writers with the same settings add up to, in each shard.

    It holds rows as plain tuples and dicts, which the garbage collector stops tracking. Thousands
    of other objects would set off a full collection, and that stops the worker's jobs.
    """

    def __init__(self) -> None:
        self.last_sent_at = 0
        self._rows: dict[str, dict[_Key, SparseRow]] = defaultdict(dict)
        self._events: dict[str, set[Event]] = defaultdict(set)

    def __len__(self) -> int:
        return sum(map(len, self._rows.values())) + sum(map(len, self._events.values()))

    def add(
        self, serial: int, sent_at: int, batch: Batch, folded_serials: Mapping[str, int]
    ) -> None:
        """Leave out what belongs to a shard that has this batch already."""
        self.last_sent_at = max(self.last_sent_at, sent_at)
        for row in batch.rows:
            table, names, at, values = row
            shard = series_id(owner := row.owner).shard
            if serial > folded_serials[shard]:
                held = self._rows[shard].setdefault((at, owner, table.code, names), values)
                if held is not values:
                    table.merge(held, values)
        for event in batch.events:
            if serial > folded_serials[shard := shard_of(event.stream)]:
                self._events[shard].add(event)

    def concerns(self, shard: str) -> bool:
        return shard in self._rows or shard in self._events

    def take_parts(self, shard: str) -> Iterator[Batch]:
        """The order is part of the format: one process goes on where another's count ends."""
        rows, events = self._rows.pop(shard, {}), self._events.pop(shard, set())
        for (at, _), keys in groupby(sorted(rows), lambda key: key[:2]):
            yield Batch([Row(Table.by_code[key[2]], key[3], at, rows[key]) for key in keys], [])
        for event in sorted(events, key=lambda e: (e.at, e.text, repr(astuple(e.stream)))):
            yield Batch([], [event])
