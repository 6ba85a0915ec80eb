"""Counts the tasks that wait in Huey's storage, whichever it is."""

from typing import Any

from huey.storage import RedisStorage

from histostore.integrations.common import HEAD_LENGTH
from histostore.integrations.heads import LAST_BYTES, read_heads
from histostore.integrations.huey import messages
from histostore.process.live import waiting_of
from histostore.storage.schema.live import Waiting


class HueyBroker:
    def __init__(self, huey: Any) -> None:
        self._huey = huey

    def queue_names(self) -> list[str]:
        return [self._huey.name]

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        storage = self._huey.storage
        if isinstance(storage, RedisStorage):
            kind: Any = "sorted" if storage.priority else "list"
            [(length, queued)] = read_heads(storage.conn, kind, [storage.queue_key])
            [(later, scheduled)] = read_heads(storage.conn, "sorted", [storage.schedule_key])
            queued = [data[8:] for data in queued] if storage.priority else queued  # after a time
        else:
            length, queued = storage.queue_size(), _head(storage.enqueued_items)
            later, scheduled = storage.schedule_size(), _head(storage.scheduled_items)
        # A task whose time has come stays in the schedule for as long as no consumer runs.
        head = [messages.peek(self._huey, bytes(data)) for data in (*queued, *scheduled)]
        waiting = waiting_of(head, unread=max(length - len(queued), 0))
        later = max(later - len(scheduled), 0)
        return {self._huey.name: waiting._replace(scheduled=(waiting.scheduled or 0) + later)}


def _head(read: Any) -> Any:
    """Other storages give only whole messages, so a long one is the last that is read."""
    for length in range(1, HEAD_LENGTH + 1):
        if len(head := read(length)) < length or len(head[-1]) > LAST_BYTES:
            break
    return head
