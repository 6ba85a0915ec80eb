"""A batch as the inbox holds it."""

import json
import socket
import zlib
from dataclasses import astuple
from typing import Any, NamedTuple

from histostore.names import printable
from histostore.settings import LONGEST_RETENTION_SECONDS, Settings
from histostore.storage.schema.job_tables import RANK_BYTES
from histostore.storage.schema.keys import RELEASED_INBOX, series_id
from histostore.storage.schema.state import Stated
from histostore.storage.schema.tables import Event, SparseRow, Stream, Table
from histostore.storage.schema.tallies import MergedTable
from histostore.storage.write.batches import Batch, Row

# Whoever folds knows these. Any other table is declared in each batch that has rows of it.
_KNOWN_TABLES = frozenset(
    ("j", "jf", "js", "je", "jk", "jx", "jn", "jt", "jp", "jr", "jl", "ji")
) | {"w", "d", "f", "r", "b", "bl", "k", "m"}
_LARGEST_AMOUNT = 2**56
_LAST_INSTANT = 2**36


class Stamp(NamedTuple):
    writer_id: str
    sequence: int
    sent_at: int = 0  # the server's seconds
    interval_seconds: float = 0

    def text(self, rows: int) -> str:
        """The padded number makes Redis sort a writer's entries in their order."""
        interval_us = round(self.interval_seconds * 1e6)
        return f"{self.writer_id} {self.sequence:010} {self.sent_at} {rows} {interval_us} "


class Entry(NamedTuple):
    sent_at: int
    stated: Stated
    host: str
    batch: Batch


def pack(batch: Batch, settings: Settings, stamp: Stamp, inbox: int) -> bytes:
    stated = Stated.of(settings)
    parts = [stated, dump_batch(batch), socket.gethostname()]
    if inbox == RELEASED_INBOX:
        parts = [(*stated[:3], stated.max_series), parts[1]]
    document = json.dumps(parts, separators=(",", ":"))
    return stamp.text(_count_rows(batch)).encode() + zlib.compress(document.encode(), 1)


def unpack(entry: bytes, inbox: int) -> Entry | None:
    """Return None for an entry that could not be folded."""
    try:
        _, _, sent_at, _, _, document = entry.split(b" ", 5)
        own, dumped, *host = json.loads(zlib.decompress(document))
        own = [round(each) for each in own]
        stated = Stated.released(*own) if inbox == RELEASED_INBOX else Stated(*own)
        batch = load_batch(*dumped)
        is_whole = (
            0 <= int(sent_at) < _LAST_INSTANT
            and stated.insights in (0, 1)
            and all(0 < each <= LONGEST_RETENTION_SECONDS for each in stated[1:])
            and all(map(_is_row, batch.rows))
            and all(map(_is_event, batch.events))
        )
        return Entry(int(sent_at), stated, printable("".join(host)), batch) if is_whole else None
    except (zlib.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None


def _is_row(row: Row) -> bool:
    table, names, at, values = row
    fields = table.fields
    if isinstance(table, MergedTable):
        last = len(table.attachments)
        if [*values] != [last] or not table.is_addition(values[last]):
            return False
        values = {}
    for position, value in values.items():
        if type(position) is not int or not 0 <= position < len(table.positions):
            return False
        if position >= len(fields):
            if len(bytes.fromhex(value)) < RANK_BYTES:
                return False
        elif (
            type(value) is not int
            or abs(value) > _LARGEST_AMOUNT
            or (value < 0 and not fields[position].signed)
        ):
            return False
    series_id(names)  # raises for text that UTF-8 cannot hold
    has_names = len(names) == len(table.names) and all(type(name) is str for name in names)
    return has_names and type(at) is int and 0 <= at < _LAST_INSTANT


def _is_event(event: Event) -> bool:
    stream, at, text, name = event
    (stream.code + text + name).encode()  # raises for anything but text that UTF-8 can hold
    cap = stream.latest or stream.cap_per_hour
    is_capped = type(cap) is int and 0 < cap < 10**6
    is_kept = 0 < stream.retention_seconds(Settings()) < _LAST_INSTANT
    return is_capped and is_kept and 0 <= at < _LAST_INSTANT


def rows_in(entry: bytes) -> int:
    """Return the rows that the inbox counted for an entry."""
    count = b"".join(entry.split(b" ", 4)[3:4])
    return int(count) if count.isdigit() else 0


def _count_rows(batch: Batch) -> int:
    return len(batch.rows) + len(batch.events) or 1


def dump_batch(batch: Batch) -> Any:
    rows = [(r.table.code, r.names, r.at, [*r.values], [*r.values.values()]) for r in batch.rows]
    # Without a name, an event has the shape that released workers read.
    events = [
        (astuple(stream), at, text, name) if stream.latest else (astuple(stream)[:3], at, text)
        for stream, at, text, name in batch.events
    ]
    unknown = sorted({row.table.code for row in batch.rows} - _KNOWN_TABLES)
    return rows, events, *(Table.by_code[code].declaration() for code in unknown)


def load_batch(rows: list[Any], events: list[Any], *declarations: Any) -> Batch:
    for declaration in declarations:
        Table.learn(declaration)
    return Batch(
        [
            Row(Table.by_code[code], tuple(names), at, SparseRow(zip(places, values, strict=True)))
            for code, names, at, places, values in rows
        ],
        [Event(Stream(*stream), *rest) for stream, *rest in events],
    )
