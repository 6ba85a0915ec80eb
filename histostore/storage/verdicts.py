"""Deploy comparisons, kept as JSON so that they outlive the rows that they came from."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

from histostore.errors import StoreError
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.write.marks import MARK_RETENTION_SECONDS

# A `report` has every class. A `verdict` has only those that changed, and lives as long as a mark.
Kind = Literal["report", "verdict"]
Mark = tuple[float, str]


def save(store: Snapshot, kind: Kind, mark: Mark, document: bytes) -> None:
    """Keep the document, if Redis allows it."""
    life_seconds = store.settings.trend_retention if kind == "report" else MARK_RETENTION_SECONDS
    expiry = "EX", max(round(mark[0] + life_seconds - store.now), 1)
    with suppress(StoreError):
        store.fetch([("SET", store.keys.verdict(kind, *mark), zlib.compress(document), *expiry)])


def load(store: Snapshot, kind: Kind, marks: Sequence[Mark]) -> Iterator[tuple[Mark, bytes]]:
    """Leave out the marks whose documents are absent or damaged."""
    values = store.fetch(("GET", store.keys.verdict(kind, *mark)) for mark in marks)
    for mark, value in zip(marks, values, strict=True):
        with suppress(TypeError, zlib.error):
            yield mark, zlib.decompress(value)
