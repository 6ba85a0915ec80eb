"""Counts the jobs that wait in arq's sorted set, which holds the running ones too."""

import dataclasses
import itertools
import time
from collections.abc import Mapping
from typing import Any

from arq.connections import RedisSettings, create_pool
from arq.constants import default_queue_name, in_progress_key_prefix, job_key_prefix
from redis.asyncio.sentinel import SentinelConnectionPool

from histostore.integrations.common import HEAD_LENGTH
from histostore.integrations.heads import (
    FIRST_BYTES,
    client_like,
    field,
    measure_on_own_loop,
    text_field,
)
from histostore.process.live import waiting_of
from histostore.storage.schema.live import Waiting

_PAGE_LENGTH = 200


class ArqBroker:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """``settings`` are the arguments of arq's ``Worker``, or the attributes of one."""
        self._settings = settings.get("redis_settings")
        self._client = settings.get("redis_pool") or settings.get("_pool")
        queue = settings.get("queue_name", default_queue_name)
        self._queue = queue or getattr(self._client, "default_queue_name", default_queue_name)

    def queue_names(self) -> list[str]:
        return [self._queue]

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        if self._settings is not None or self._client is None:
            settings = dataclasses.replace(self._settings or RedisSettings(), conn_retries=0)
            return measure_on_own_loop(lambda: create_pool(settings), self._measure, queues)
        pool = self._client.connection_pool
        if isinstance(pool, SentinelConnectionPool):
            return {}  # a copy would ask the sentinels on the application's connections
        return measure_on_own_loop(lambda: client_like(pool), self._measure, queues)

    async def _measure(self, redis: Any, queue: str) -> Waiting:
        now_ms, head = int(time.time() * 1000), list[tuple[bytes, float]]()
        # Workers take the lowest scores first, so the running jobs stand before the others.
        for start in itertools.count(0, _PAGE_LENGTH):
            counts = redis.pipeline().zcount(queue, "-inf", now_ms).zcard(queue)
            counts.zrangebyscore(queue, "-inf", now_ms, start, _PAGE_LENGTH, withscores=True)
            due, total, page = await counts.execute()
            flags = await redis.mget(_keys(in_progress_key_prefix, page)) if page else []
            head += [job for job, flag in zip(page, flags, strict=True) if flag is None]
            if len(head) >= HEAD_LENGTH or len(page) < _PAGE_LENGTH:
                break
        depth = len(head) + max(due - start - len(page), 0)
        head = head[:HEAD_LENGTH]
        ends = redis.pipeline(transaction=False)
        for key in _keys(job_key_prefix, head):
            ends.getrange(key, 0, FIRST_BYTES - 1).getrange(key, -32, -1)
        parts = await ends.execute()
        jobs = [*map(_describe, parts[::2], parts[1::2], (score for _, score in head))]
        return waiting_of(jobs, unread=depth - len(jobs))._replace(scheduled=total - due)


def _describe(first: bytes, last: bytes, score_ms: float) -> tuple[str | None, float]:
    sent_at_ms = field(last, "et", last=True)
    due_at_ms = max(score_ms, sent_at_ms) if isinstance(sent_at_ms, int) else score_ms
    return text_field(first, "f"), due_at_ms / 1000


def _keys(prefix: str, jobs: list[tuple[bytes, float]]) -> list[bytes]:
    return [prefix.encode() + job_id for job_id, _ in jobs]
