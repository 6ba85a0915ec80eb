"""When a task was due.

Huey's message has no field for that, so the time of sending follows its pickle, where ``pickle``
never looks. It is inside the compression and the signature, so any consumer reads what it would
without it.
"""

import itertools
import struct
import zlib
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime, timezone
from typing import Any

from huey.serializer import Serializer

from histostore.integrations.heads import pickled_values, text_field

_MOST_INFLATED_BYTES = 2**16
# It comes last, where a pickle has a full stop.
_LABEL = b"histostore"
_STAMP = struct.Struct(f">d{len(_LABEL)}s")

# Huey gives a serializer only the message, and takes only the message back.
to_write: ContextVar[float | None] = ContextVar("histostore_stamp_to_write", default=None)
last_read: ContextVar[float | None] = ContextVar("histostore_stamp_read", default=None)


class _Stamping(Serializer):  # type: ignore[misc]
    def _serialize(self, data: Any) -> Any:
        pickled, sent_at = super()._serialize(data), to_write.get()
        return pickled if sent_at is None else pickled + _STAMP.pack(sent_at, _LABEL)

    def _deserialize(self, data: Any) -> Any:
        if data[-len(_LABEL) :] == _LABEL:
            last_read.set(_STAMP.unpack(data[-_STAMP.size :])[0])
        return super()._deserialize(data)


def add_stamping(serializer: Any) -> None:
    """Go in right above the base class: a subclass with another format never gets that far."""
    kind = type(serializer)
    if isinstance(serializer, Serializer) and not issubclass(kind, _Stamping):
        bases = (_Stamping,) if kind is Serializer else (kind, _Stamping)
        serializer.__class__ = type(kind.__name__, bases, {})


def peek(huey: Any, data: bytes) -> tuple[str | None, float | None]:
    """Return the name and the due time of a message, which may be cut, without decoding it."""
    if data[:1] in (b"\x1f", b"\x78"):
        with suppress(zlib.error):  # with gzip's header or zlib's
            data = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(data, _MOST_INFLATED_BYTES)
    name, eta, end = None, None, data.rfind(_LABEL) + len(_LABEL)
    # A signature may follow the stamp, and the pickle's full stop comes before it.
    is_stamped = end > _STAMP.size and data[end - _STAMP.size - 1] == ord(".")
    sent_at = _STAMP.unpack(data[end - _STAMP.size : end])[0] if is_stamped else None
    with suppress(ValueError):
        match [*itertools.islice(pickled_values(data), 8)]:
            case ["huey.registry", "Message", _, _, name, "datetime", "datetime", bytes(state)]:
                eta = datetime(state)  # type: ignore[arg-type, call-arg]  # as pickle calls it
            case ["huey.registry", "Message", _, _, name, *_]:
                pass
            case _:  # Huey's JSON
                name, head = text_field(data, "name"), data.partition(b'"args":')[0]
                if text := text_field(head.partition(b'"eta":')[2], "value"):
                    eta = datetime.fromisoformat(text)
    return name if isinstance(name, str) else None, due_at(huey, sent_at, eta)


def due_at(huey: Any, sent_at: float | None, eta: object) -> float | None:
    if not isinstance(eta, datetime):
        return sent_at
    return max(sent_at or 0, (eta.replace(tzinfo=timezone.utc) if huey.utc else eta).timestamp())
