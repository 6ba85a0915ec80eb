"""Counts the jobs that wait in RQ's Redis. RQ's own counts would clean up as they go."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import redis
import rq
from rq import Queue
from rq.job import Job
from rq.utils import as_text, utcparse

from histostore.integrations.common import BROKER_TIMEOUT_SECONDS, HEAD_LENGTH
from histostore.integrations.heads import address_of
from histostore.integrations.rq.jobs import epoch_seconds_of, function_in
from histostore.process.live import waiting_of
from histostore.storage.schema.live import Waiting, add_up

_HEAD_JOBS_IN_ALL, _MOST_RATE_LIMITS = 2000, 1000


class RqBroker:
    def __init__(
        self,
        connection: Any,
        served: Callable[[], Iterable[str]] = list,
        queue_class: type[Queue] = Queue,
        job_class: type[Job] = Job,
    ) -> None:
        self._queue_class, self._job_class = queue_class, job_class
        self.place = f"RQ with the prefix {queue_class.redis_queue_namespace_prefix!r}"
        self.address = address_of(connection)
        self._served = served
        self.redis = connection
        if pool := getattr(connection, "connection_pool", None):
            # A pool of our own, or a horse could be forked while this thread holds its lock.
            options = {**pool.connection_kwargs, "socket_timeout": BROKER_TIMEOUT_SECONDS}
            own = redis.ConnectionPool(connection_class=pool.connection_class, **options)
            self.redis = redis.Redis(connection_pool=own)

    def queue_names(self) -> Iterable[str]:
        return self._served()

    def find_queues(self) -> list[str]:
        prefix = self._queue_class.redis_queue_namespace_prefix
        keys = map(as_text, self.redis.smembers(self._queue_class.redis_queues_keys))
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        now, pipeline = time.time(), self.redis.pipeline(transaction=False)
        head_length = min(max(_HEAD_JOBS_IN_ALL // len(queues), 1), HEAD_LENGTH)
        for name in queues:
            queue = self._queue_class(name, connection=self.redis)
            scheduled_key = queue.scheduled_job_registry.key
            pipeline.llen(queue.key).lrange(queue.key, 0, 5 * head_length - 1).zcard(scheduled_key)
            pipeline.zcount(scheduled_key, 0, now).zrange(scheduled_key, 0, 0, withscores=True)
        replies = pipeline.execute()
        for job_ids in replies[1::5]:
            for job_id in job_ids[:head_length]:
                pipeline.hmget(self._key_of(job_id), ["description", "enqueued_at"])
        jobs, limited, measured = iter(pipeline.execute()), self._rate_limited(now), {}
        for n, name in enumerate(queues):
            length, job_ids, scheduled, overdue, first_scheduled = replies[5 * n : 5 * n + 5]
            read = [next(jobs) for _ in job_ids[:head_length]]
            # A job that has outlived its ttl leaves only its id.
            head = [_describe(*fields) for fields in read if any(fields)]
            # A job whose time has come stays in the registry for as long as no scheduler runs.
            overdue_seconds = now - first_scheduled[0][1] if overdue and first_scheduled else None
            in_registry = Waiting(overdue, scheduled - overdue, overdue_seconds)
            waiting = add_up([waiting_of(head, length - len(read)), in_registry, *limited[name]])
            # A job that is enqueued again under its id has only its latest time.
            is_repeated = len(set(job_ids)) < len(job_ids)
            measured[name] = waiting._replace(oldest_age_seconds=None) if is_repeated else waiting
        return measured

    def _rate_limited(self, now: float) -> dict[str, list[Waiting]]:
        """RQ 3.1 keeps such jobs by limit. All count for the queue of the limit's oldest."""
        limited: dict[str, list[Waiting]] = defaultdict(list)
        if not hasattr(rq, "rate_limit"):
            return limited
        registry, pipeline = rq.rate_limit.RateLimitRegistry, self.redis.pipeline(transaction=False)
        names = [*map(as_text, self.redis.srandmember(registry.rl_keys_key, _MOST_RATE_LIMITS))]
        for name in names:
            key = registry(name, self.redis).rate_limited_key
            pipeline.zcard(key).zrange(key, 0, 0, withscores=True)
        replies = pipeline.execute()
        held = [each for each in zip(names, replies[::2], replies[1::2], strict=True) if each[2]]
        for _, _, [(job_id, _)] in held:
            pipeline.hmget(self._key_of(job_id), ["origin", "description"])
        for (_, count, [(_, since)]), (queue, text) in zip(held, pipeline.execute(), strict=True):
            if queue:
                # The limit's key is left out, since it is often made of a job's arguments.
                function = _describe(text, None)[0]
                waiting = waiting_of([(function, min(since, now))], unread=count - 1)
                limits = {f"{function or 'a job'} (RateLimit)": count}
                limited[as_text(queue)].append(waiting._replace(limits=limits))
        return limited

    def _key_of(self, job_id: bytes) -> Any:
        return self._job_class.key_for(as_text(job_id))


def _describe(description: bytes | None, enqueued_at: bytes | None) -> tuple[Any, float | None]:
    due_at = epoch_seconds_of(utcparse(as_text(enqueued_at))) if enqueued_at else None
    return function_in((description or b"").decode(errors="replace")), due_at
