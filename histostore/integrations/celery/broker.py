"""Counts the tasks that wait: in Celery's broker, and in this worker's memory."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import redis
from celery.app.task import Context
from celery.utils.nodenames import WORKER_DIRECT_EXCHANGE

from histostore.integrations.celery.messages import due_at, queue_of
from histostore.integrations.common import BROKER_TIMEOUT_SECONDS, HEAD_LENGTH
from histostore.process.live import waiting_of
from histostore.storage.schema.live import Waiting


class CeleryBroker:
    def __init__(self, app: Any) -> None:
        self._app = app

    def queue_names(self) -> list[str]:
        app, declared = self._app, dict(self._app.amqp.queues)
        routes = [
            route
            for router in app.amqp.routes
            for table in ("map", "patterns")
            for route in getattr(router, table, {}).values()
        ]
        routes += [entry.get("options", {}) for entry in app.conf.beat_schedule.values()]
        named = [route.get("queue") if isinstance(route, dict) else route for route in routes]
        named += [getattr(task, "queue", None) for task in list(app.tasks.values())]
        names = {getattr(queue, "name", queue) for queue in named}
        # A broadcast queue and a direct one belong to one worker each.
        private = {
            name
            for key, queue in declared.items()
            if queue.alias or queue.exchange == WORKER_DIRECT_EXCHANGE
            for name in (key, queue.alias)
        }
        return [name for name in {*declared, *names} - private if isinstance(name, str) and name]

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        timeouts = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
        options = dict.fromkeys(timeouts, BROKER_TIMEOUT_SECONDS)
        with self._app.connection_for_read(transport_options=options) as connection:
            kind = connection.transport.driver_type
            if kind not in ("redis", "amqp"):
                return {}
            connection.ensure_connection(max_retries=0)
            measure = self._measure_lists if kind == "redis" else _measure_amqp
            return dict(measure(connection, queues))

    def _measure_lists(self, connection: Any, queues: list[str]) -> Iterator[tuple[str, Waiting]]:
        channel = connection.default_channel
        if not hasattr(channel.client, "connection_pool"):
            return  # Redis Cluster
        # kombu's own client adds the key prefix to some commands only.
        pipeline = redis.Redis(connection_pool=channel.client.connection_pool).pipeline(False)
        for queue in queues:
            for step in channel.priority_steps:
                key = channel.global_keyprefix + queue + (f"{channel.sep}{step}" if step else "")
                pipeline.llen(key)
                pipeline.lrange(key, -HEAD_LENGTH, -1)
        replies = iter(pipeline.execute())
        for queue in queues:
            lists = [(next(replies), next(replies)) for _ in channel.priority_steps]
            head = [self._describe(message) for _, messages in lists for message in messages]
            yield queue, waiting_of(head, unread=sum(length for length, _ in lists) - len(head))

    def _describe(self, message: bytes) -> tuple[str | None, float | None]:
        with suppress(LookupError, TypeError, ValueError):
            headers = json.loads(message)["headers"]
            request = SimpleNamespace(**{"eta": None, **headers})
            return str(headers.get("shadow") or headers["task"]), due_at(request, self._app)
        return None, None


def _measure_amqp(connection: Any, queues: list[str]) -> Iterator[tuple[str, Waiting]]:
    for queue in queues:
        # A channel each, since asking for a missing queue closes it.
        try:
            with connection.channel() as channel:
                ready = channel.queue_declare(queue, passive=True).message_count
        except connection.channel_errors as error:
            if getattr(error, "code", None) != 404:
                continue
            ready = 0
        yield queue, Waiting(ready, scheduled=0)


def held_tasks(worker: Any) -> dict[str, Waiting]:
    """Count the tasks that the worker has taken from the broker and not started."""
    from celery.worker import state  # here, since the probe command needs no worker modules

    # Each list() is one step for other threads, which go on changing these.
    due = [each for each in list(state.requests.values()) if each in state.reserved_requests]
    for bucket in filter(None, list(worker.consumer.task_buckets.values())):
        due += [request for request, _ in list(bucket.contents)]  # held by a rate limit
    jobs: dict[str, list[tuple[str | None, float | None]]] = defaultdict(list)
    for request in due:
        if request not in state.active_requests:
            due_time = due_at(Context(request.request_dict), worker.app)
            due_time = None if due_time and math.isnan(due_time) else due_time
            jobs[queue_of(request, worker.app)].append((str(request.name), due_time))
    for scheduled in worker.timer.queue:
        request = next(iter(scheduled.entry.args), None)
        if getattr(request, "eta", None):
            jobs[queue_of(request, worker.app)].append((None, float("inf")))
    return {queue: waiting_of(each) for queue, each in jobs.items()}
