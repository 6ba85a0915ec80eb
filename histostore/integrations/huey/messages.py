"""When a task was due.

Huey's message has no field for that, so the time of sending follows its pickle, where ``pickle``
never looks. It is inside the compression and the signature, so any consumer reads what it would
without it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime, timezone
from typing import Any

from huey.serializer import Serializer

# It comes last, where a pickle has a full stop.
_MARK = b"histostore"
_STAMP = struct.Struct(f">d{len(_MARK)}s")

# Huey gives a serializer only the message, and takes only the message back.
_to_write: ContextVar[float | None] = ContextVar("histostore_stamp_to_write", default=None)
_last_read: ContextVar[float | None] = ContextVar("histostore_stamp_read", default=None)


class _Stamping(Serializer):  # type: ignore[misc]
    def _serialize(self, data: Any) -> Any:
        pickled, sent_at = super()._serialize(data), _to_write.get()
        return pickled if sent_at is None else pickled + _STAMP.pack(sent_at, _MARK)

    def _deserialize(self, data: Any) -> Any:
        if data[-len(_MARK) :] == _MARK:
            _last_read.set(_STAMP.unpack(data[-_STAMP.size :])[0])
        return super()._deserialize(data)


def add_stamping(serializer: Any) -> None:
    """Go in right above the base class: a subclass with another format never gets that far."""
    kind = type(serializer)
    if isinstance(serializer, Serializer) and not issubclass(kind, _Stamping):
        bases = (_Stamping,) if kind is Serializer else (kind, _Stamping)
        serializer.__class__ = type(kind.__name__, bases, {})


def write(serialize: Callable[[Any], Any], task: Any, sent_at: float | None) -> Any:
    token = _to_write.set(sent_at)
    try:
        return serialize(task)
    finally:
        _to_write.reset(token)


def read(huey: Any, deserialize: Callable[[Any], Any], data: Any) -> tuple[Any, float | None]:
    """Return the task or the message, and when it was due."""
    _last_read.set(None)
    task = deserialize(data)
    sent_at, eta = _last_read.get(), getattr(task, "eta", None)
    if not isinstance(eta, datetime):
        return task, sent_at
    eta = eta.replace(tzinfo=timezone.utc) if huey.utc else eta
    return task, max(sent_at or 0, eta.timestamp())
