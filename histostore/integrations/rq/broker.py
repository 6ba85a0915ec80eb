"""Counts the jobs that wait in RQ's Redis. RQ's own counts would clean up as they go."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable
from typing import Any

import redis
from rq import Queue
from rq.job import Job
from rq.utils import as_text, utcparse

from histostore.integrations.common import BROKER_TIMEOUT_SECONDS, HEAD_LENGTH
from histostore.integrations.rq.jobs import epoch_seconds_of
from histostore.process.live import waiting_of
from histostore.storage.schema.live import Waiting, add_up

# RQ describes a job as a call, arguments included. Any other description is the user's text.
_CALLED_FUNCTION = re.compile(r"(\w+(?:\.\w+)+)\(")


class RqBroker:
    def __init__(self, connection: Any, served: Callable[[], Iterable[str]] = list) -> None:
        self._served = served
        self.redis = connection
        if pool := getattr(connection, "connection_pool", None):
            # A pool of our own, or a horse could be forked while this thread holds its lock.
            options = {**pool.connection_kwargs, "socket_timeout": BROKER_TIMEOUT_SECONDS}
            own = redis.ConnectionPool(connection_class=pool.connection_class, **options)
            self.redis = redis.Redis(connection_pool=own)
        self._known: list[str] = []

    def queue_names(self) -> list[str]:
        """The list of all queues is read with each measurement, not by every worker every time."""
        return list({*self._served(), *self._known} or self._read_queue_names())

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        known, self._known = self.queue_names(), self._read_queue_names()
        new = [name for name in self._known if name not in known]
        return {name: self._measure(name) for name in (*queues, *new)}

    def _read_queue_names(self) -> list[str]:
        keys = self.redis.smembers(Queue.redis_queues_keys)
        return [as_text(key).removeprefix(Queue.redis_queue_namespace_prefix) for key in keys]

    def _measure(self, name: str) -> Waiting:
        queue, now = Queue(name, connection=self.redis), time.time()
        scheduled_key = queue.scheduled_job_registry.key
        pipeline = self.redis.pipeline(transaction=False)
        pipeline.llen(queue.key).lrange(queue.key, 0, HEAD_LENGTH - 1).zcard(scheduled_key)
        pipeline.zcount(scheduled_key, 0, now).zrange(scheduled_key, 0, 0, withscores=True)
        length, job_ids, scheduled, overdue, first_scheduled = pipeline.execute()
        for job_id in job_ids:
            pipeline.hmget(Job.key_for(as_text(job_id)), ["description", "enqueued_at"])
        head = [_describe(*fields) for fields in pipeline.execute()]
        # A job whose time has come stays in the registry for as long as no scheduler runs.
        overdue_seconds = now - first_scheduled[0][1] if overdue and first_scheduled else None
        in_registry = Waiting(overdue, scheduled - overdue, overdue_seconds)
        return add_up([waiting_of(head, unread=length - len(head)), in_registry])


def _describe(description: bytes | None, enqueued_at: bytes | None) -> tuple[Any, float | None]:
    called = _CALLED_FUNCTION.match((description or b"").decode(errors="replace"))
    due_at = epoch_seconds_of(utcparse(as_text(enqueued_at))) if enqueued_at else None
    return called and called[1], due_at
