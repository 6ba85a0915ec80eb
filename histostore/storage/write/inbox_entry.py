"""A batch as the inbox holds it."""

import json
import zlib
from dataclasses import astuple
from functools import lru_cache
from typing import Any, NamedTuple

from histostore.settings import Settings
from histostore.storage.schema import fleet_tables, live  # noqa: F401  (every table)
from histostore.storage.schema.tables import Event, SparseRow, Stream, Table
from histostore.storage.write.batches import Batch, Row

# What decides how a batch is stored, whoever folds it.
_WRITER_SETTINGS = ("insights", "retention", "trend_retention", "max_series")

WriterSettings = tuple[Any, ...]


class Stamp(NamedTuple):
    writer_id: str
    sequence: int
    sent_at: int = 0  # the server's seconds
    interval_seconds: float = 0

    def text(self, rows: int) -> str:
        """The padded number makes Redis sort a writer's entries in their order."""
        interval_us = round(self.interval_seconds * 1e6)
        return f"{self.writer_id} {self.sequence:010} {self.sent_at} {rows} {interval_us} "


def pack(batch: Batch, settings: Settings, stamp: Stamp) -> bytes:
    own = [getattr(settings, name) for name in _WRITER_SETTINGS]
    document = json.dumps([own, dump_batch(batch)], separators=(",", ":"))
    return stamp.text(count_rows(batch)).encode() + zlib.compress(document.encode(), 1)


def unpack(entry: bytes) -> tuple[int, WriterSettings, Batch] | None:
    """Return when it was sent, its writer's settings and the batch; or None if it is damaged."""
    try:
        _, _, sent_at, _, _, document = entry.split(b" ", 5)
        own, batch = json.loads(zlib.decompress(document))
        return int(sent_at), tuple(own), load_batch(*batch)
    except (zlib.error, LookupError, TypeError, ValueError):
        return None


def count_rows(batch: Batch) -> int:
    return len(batch.rows) + len(batch.events) or 1


@lru_cache(maxsize=16)
def settings_of(own: WriterSettings) -> Settings:
    return Settings(**dict(zip(_WRITER_SETTINGS, own, strict=False)))


def dump_batch(batch: Batch) -> Any:
    rows = [(r.table.code, r.names, r.at, [*r.values], [*r.values.values()]) for r in batch.rows]
    return rows, [(astuple(stream), at, text) for stream, at, text in batch.events]


def load_batch(rows: list[Any], events: list[Any]) -> Batch:
    return Batch(
        [
            Row(Table.by_code[code], tuple(names), at, SparseRow(zip(places, values, strict=True)))
            for code, names, at, places, values in rows
        ],
        [Event(Stream(*stream), at, text) for stream, at, text in events],
    )
