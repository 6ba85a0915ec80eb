"""Counts the jobs that wait in arq's sorted set, which holds the running ones too."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Mapping
from typing import Any

from arq.connections import RedisSettings, create_pool
from arq.constants import default_queue_name, in_progress_key_prefix, job_key_prefix
from arq.jobs import deserialize_job
from redis.asyncio.sentinel import SentinelConnectionPool

from histostore.integrations.async_redis import client_like, measure_on_own_loop
from histostore.integrations.common import HEAD_LENGTH
from histostore.process.live import waiting_of
from histostore.storage.schema.live import Waiting

_PAGE_LENGTH = 200


class ArqBroker:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """``settings`` are the arguments of arq's ``Worker``, or the attributes of one."""
        self._settings = settings.get("redis_settings")
        self._client = settings.get("redis_pool") or settings.get("_pool")
        self._deserializer = settings.get("job_deserializer")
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
            marks = await _read(redis, in_progress_key_prefix, page)
            head += [job for job, mark in zip(page, marks, strict=True) if mark is None]
            if len(head) >= HEAD_LENGTH or len(page) < _PAGE_LENGTH:
                break
        depth = len(head) + max(due - start - len(page), 0)
        head = head[:HEAD_LENGTH]
        messages = await _read(redis, job_key_prefix, head)
        jobs = [self._describe(*each) for each in zip(messages, head, strict=True)]
        return waiting_of(jobs, unread=depth - len(jobs))._replace(scheduled=total - due)

    def _describe(self, data: bytes, job: tuple[bytes, float]) -> tuple[str | None, float]:
        scored_at = job[1] / 1000
        try:
            message = deserialize_job(data, deserializer=self._deserializer)
            return message.function, max(scored_at, message.enqueue_time.timestamp())
        except Exception:  # it has expired, or is anyone's
            return None, scored_at


async def _read(redis: Any, prefix: str, jobs: list[tuple[bytes, float]]) -> list[Any]:
    return await redis.mget([prefix.encode() + job_id for job_id, _ in jobs]) if jobs else []
