"""Counts the messages that wait in taskiq-redis's lists and streams, or that a stream has sent."""

import re
import time
from typing import Any

from histostore.integrations.common import SENT_AT
from histostore.integrations.heads import (
    ask_for_heads,
    client_like,
    measure_on_own_loop,
    text_field,
)
from histostore.integrations.taskiq.messages import queue_of, served_queues
from histostore.process.live import waiting_of
from histostore.storage.schema.live import Waiting

# The label is text, so it looks like this in every format.
_SENT_AT = re.compile(SENT_AT.encode() + rb".{1,4}?(\d{10}\.\d+)", re.DOTALL)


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
        [(length, *head)] = await ask_for_heads(redis, "list", [queue])
        waiting = waiting_of(map(_describe, head), unread=length - len(head))
        return waiting._replace(scheduled=None)  # those are in the scheduler's sources

    async def _measure_stream(self, redis: Any, queue: str) -> Waiting | None:
        """A stream keeps finished messages too. What waits is what its group has yet to read."""
        groups = await redis.xinfo_groups(queue) if await redis.exists(queue) else []
        name = self._broker.consumer_group_name.encode()
        group = next((each for each in groups if each["name"] == name), None)
        if group is None:
            return None
        [(_, *head)] = await ask_for_heads(redis, "stream", [queue], group["last-delivered-id"])
        # Redis 6 has no lag, and no Redis has one while unread entries have been deleted.
        depth = group.get("lag")
        if depth is None or not head:
            last_id = head[-1].partition(b" ")[0] if head else None
            if last_id and (await ask_for_heads(redis, "stream", [queue], last_id))[0][1:]:
                return None
            depth = len(head)
        jobs = [(text_field(entry, "task_name"), _added_at(entry)) for entry in head]
        first_taken = (await redis.xpending(queue, name))["min"]
        return waiting_of(jobs, unread=max(depth - len(head), 0))._replace(
            scheduled=None,
            taken_seconds=round(time.time() - _added_at(first_taken), 3) if first_taken else 0,
        )


def _describe(data: bytes) -> tuple[str | None, float | None]:
    stamp = _SENT_AT.search(data)
    return text_field(data, "task_name"), float(stamp[1]) if stamp else None


def place_in_batch(listening: Any) -> tuple[Any, ...]:
    """``listen()`` reads a hundred entries at a time, and keeps them only in its own frame.

    Only its own thread may look there, while it is suspended: anything else can crash Python.
    """
    local = listening.ag_frame.f_locals
    return local.get("stream", b""), local.get("msg_list", ()), local.get("msg_id")


def rest_of_batch(stream: bytes, entries: Any, last_id: bytes | None) -> list[tuple[str, float]]:
    """Return the stream, if known, and the time of each entry that is read and not yet yielded."""
    keys = [key for key, _ in entries]
    rest = keys[keys.index(last_id) + 1 :] if last_id in keys else []
    return [(stream.decode(), _added_at(key)) for key in rest]


def _added_at(entry_id: bytes) -> float:
    return int(entry_id.partition(b"-")[0]) / 1000
