"""Counts the messages that wait in taskiq-redis's lists and streams, or that a stream has sent."""

from __future__ import annotations

from typing import Any

from histostore.integrations.async_redis import client_like, measure_on_own_loop
from histostore.integrations.common import HEAD_LENGTH
from histostore.integrations.taskiq.messages import due_at, queue_of, served_queues
from histostore.process.live import waiting_of
from histostore.storage.schema.live import Waiting


class TaskiqBroker:
    def __init__(self, broker: Any) -> None:
        self._broker = broker

    def queue_names(self) -> list[str]:
        tasks = self._broker.get_all_tasks().values()
        routed = {queue_of(self._broker, task.labels) for task in tasks}
        return [*served_queues(self._broker), *filter(None, routed)]

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        kinds = {kind.__name__ for kind in type(self._broker).__mro__}
        if kinds.isdisjoint({"ListQueueBroker", "RedisStreamBroker"}):
            return {}
        measure = self._measure_list if "ListQueueBroker" in kinds else self._measure_stream
        pool = self._broker.connection_pool
        return measure_on_own_loop(lambda: client_like(pool), measure, queues)

    async def _measure_list(self, redis: Any, queue: str) -> Waiting:
        length, head = await redis.pipeline().llen(queue).lrange(queue, -HEAD_LENGTH, -1).execute()
        waiting = waiting_of(map(self._describe, head), unread=length - len(head))
        return waiting._replace(scheduled=None)  # those are in the scheduler's sources

    async def _measure_stream(self, redis: Any, queue: str) -> Waiting | None:
        """A stream keeps finished messages too. What waits is what its group has yet to read."""
        groups = await redis.xinfo_groups(queue) if await redis.exists(queue) else []
        name = self._broker.consumer_group_name.encode()
        group = next((each for each in groups if each["name"] == name), None)
        if group is None:
            return None
        head = await redis.xrange(queue, b"(" + group["last-delivered-id"], count=HEAD_LENGTH)
        # Redis 6 has no lag, and no Redis has one while unread entries have been deleted.
        depth = len(head) if len(head) < HEAD_LENGTH else group.get("lag")
        if depth is None:
            return None
        jobs = [(self._describe(entry.get(b"data"))[0], _added_at(key)) for key, entry in head]
        return waiting_of(jobs, unread=max(depth - len(head), 0))._replace(scheduled=None)

    def _describe(self, data: bytes) -> tuple[str | None, float | None]:
        try:
            message = self._broker.formatter.loads(data)
            return message.task_name, due_at(self._broker, message)
        except Exception:  # the formatter is the application's, and the message anyone's
            return None, None


def rest_of_batch(listening: Any) -> list[tuple[str, float]]:
    """Return the stream, if known, and the time of each entry that is read and not yet yielded.

    ``listen()`` reads a hundred at a time, and keeps them nowhere but in its own frame.
    """
    local = getattr(getattr(listening, "ag_frame", None), "f_locals", {})
    keys = [key for key, _ in local.get("msg_list", ())]
    if local.get("msg_id") not in keys:
        return []
    rest = keys[keys.index(local["msg_id"]) + 1 :]
    return [(local.get("stream", b"").decode(), _added_at(key)) for key in rest]


def _added_at(entry_id: bytes) -> float:
    return int(entry_id.partition(b"-")[0]) / 1000
