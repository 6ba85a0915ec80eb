"""Deploy comparisons, kept so that they outlive the rows that they came from."""

import contextlib
import json
import zlib
from collections.abc import Sequence
from typing import Any, Literal

from histostore.errors import StoreError
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.schema.keys import identify
from histostore.storage.write.marks import MARK_RETENTION_SECONDS

# A `report` has every class. A `verdict` has only those that changed, and lives as long as a mark.
Kind = Literal["report", "verdict"]
Mark = tuple[float, str]


def save(store: Snapshot, kind: Kind, mark: Mark, document: dict[str, Any]) -> None:
    """Keep the document, if this is a checker and Redis allows it."""
    if not store.saves_judgements:
        return
    life_seconds = store.settings.trend_retention if kind == "report" else MARK_RETENTION_SECONDS
    left_seconds = max(round(mark[0] + life_seconds - store.now), 1)
    value = zlib.compress(json.dumps(document, separators=(",", ":")).encode())
    with contextlib.suppress(StoreError):
        store.fetch([("SET", _key(store, kind, mark), value, "EX", left_seconds)])


def load(store: Snapshot, kind: Kind, marks: Sequence[Mark]) -> list[Any]:
    """Return each mark's document, or None where it is absent or damaged."""
    return [
        _decode(value) for value in store.fetch(("GET", _key(store, kind, mark)) for mark in marks)
    ]


def _decode(value: Any) -> Any:
    try:
        return json.loads(zlib.decompress(value))
    except (TypeError, ValueError, zlib.error):
        return None


def _key(store: Snapshot, kind: Kind, mark: Mark) -> str:
    at, label = mark
    return f"{store.keys.deploys}:{kind}:{identify(f'{at:.3f} {label}').digest}"
