"""Counts the tasks that wait in Huey's storage, whichever it is."""

from __future__ import annotations

from typing import Any

from huey.storage import RedisStorage

from histostore.integrations.common import HEAD_LENGTH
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
        if isinstance(storage, RedisStorage) and not storage.priority:
            # Huey 2 would give the newest.
            queued = storage.conn.lrange(storage.queue_key, -HEAD_LENGTH, -1)
        else:
            queued = storage.enqueued_items(HEAD_LENGTH)
        # A task whose time has come stays in the schedule for as long as no consumer runs.
        scheduled = storage.scheduled_items(HEAD_LENGTH)
        head = [self._describe(data) for data in (*queued, *scheduled)]
        waiting = waiting_of(head, unread=max(storage.queue_size() - len(queued), 0))
        later = max(storage.schedule_size() - len(scheduled), 0)
        return {self._huey.name: waiting._replace(scheduled=(waiting.scheduled or 0) + later)}

    def _describe(self, data: bytes) -> tuple[str | None, float | None]:
        try:
            message, due_at = messages.read(self._huey, self._huey.serializer.deserialize, data)
            return message.name, due_at
        except Exception:  # the serializer is the application's, and the message anyone's
            return None, None
