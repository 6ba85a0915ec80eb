"""Counts the tasks that wait: in Celery's broker, and in this worker's memory."""

import base64
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import redis
from celery.app.task import Context
from celery.utils.nodenames import WORKER_DIRECT_EXCHANGE

from histostore.integrations.celery.messages import due_at, queue_of
from histostore.integrations.common import BROKER_TIMEOUT_SECONDS, SENT_AT
from histostore.integrations.heads import KeyScan, field, read_heads, text_field
from histostore.process.live import waiting_by_queue, waiting_of
from histostore.storage.schema.live import NO_SUCH_QUEUE, Waiting

# Celery's own queues, and those that belong to one worker.
_PRIVATE_QUEUE = re.compile(r"^(celeryev|bcast|amq)\.|\.(pidbox|dq2?)$")


class CeleryBroker:
    def __init__(self, app: Any) -> None:
        self._app = app
        prefix = app.conf.broker_transport_options.get("global_keyprefix")
        self.place = f"Celery with global_keyprefix {prefix!r}" if prefix else "Celery"
        self.address = str(app.connection_for_read().as_uri())  # without its password
        self._scan = KeyScan()
        self._found: set[str] = set()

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

    def find_queues(self) -> set[str]:
        """Redis has a set of bindings for each exchange. Those stay when a queue is long gone."""
        with self._connect("redis") as connection:
            if connection is None or (client := _client_of(connection.default_channel)) is None:
                return set()
            channel, pipeline = connection.default_channel, client.pipeline(False)
            for key in self._scan.advance(
                client, channel.global_keyprefix + channel.keyprefix_queue % ""
            ):
                if not key.endswith((".pidbox", f".{self._app.conf.event_exchange}")):
                    pipeline.srandmember(key, 5000)
            bound = {
                binding.decode(errors="replace").rpartition(channel.sep)[2]
                for bindings in pipeline.execute(raise_on_error=False)
                if isinstance(bindings, list)
                for binding in bindings
            }
            new = [name for name in bound - self._found if name and not _PRIVATE_QUEUE.search(name)]
            for name in new:
                pipeline.exists(*_keys_of(name, channel))
            self._found |= {
                n for n, has_jobs in zip(new, pipeline.execute(), strict=True) if has_jobs
            }
        return self._found

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        with self._connect("redis", "amqp") as connection:
            if connection is None:
                return {}
            is_redis = connection.transport.driver_type == "redis"
            return dict((self._measure_lists if is_redis else _measure_amqp)(connection, queues))

    @contextmanager
    def _connect(self, *kinds: str) -> Iterator[Any]:
        """Give None for another kind of broker. Each address of a failover list is tried once."""
        timeouts = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
        options = dict.fromkeys(timeouts, BROKER_TIMEOUT_SECONDS)
        with self._app.connection_for_read(transport_options=options) as connection:
            if connection.transport.driver_type not in kinds:
                yield None
            else:
                yield connection.ensure_connection(
                    max_retries=len(connection.alt), interval_start=0, interval_step=0
                )

    def _measure_lists(self, connection: Any, queues: list[str]) -> Iterator[tuple[str, Waiting]]:
        channel = connection.default_channel
        if (client := _client_of(channel)) is None:
            return
        taken = channel.global_keyprefix + channel.unacked_index_key
        first_taken = client.zrange(taken, 0, 0, withscores=True)
        taken_seconds = round(time.time() - first_taken[0][1], 3) if first_taken else 0
        heads = read_heads(
            client, "list", [k for queue in queues for k in _keys_of(queue, channel)]
        )
        for queue in queues:
            lists = [next(heads) for _ in channel.priority_steps]
            head = [self._describe(message) for _, messages in lists for message in messages]
            waiting = waiting_of(head, unread=sum(length for length, _ in lists) - len(head))
            yield queue, waiting._replace(taken_seconds=taken_seconds)

    def _describe(self, message: bytes) -> tuple[str | None, float | None]:
        """Task protocol 1 has the name and the eta only in the body, which is in base64."""
        headers = message[message.find(b'"headers":') :]
        name, eta = text_field(headers, "task"), field(headers, "eta")
        with suppress(LookupError, ValueError):
            if name is None:
                body = base64.b64decode(message.split(b'"', 4)[3])
                name, eta = text_field(body, "task"), field(body, "eta", last=True)
            sent_at = field(headers, SENT_AT)
            request = SimpleNamespace(eta=eta, **{SENT_AT: sent_at or (eta and 1.0)})
            return text_field(headers, "shadow") or name, due_at(request, self._app)
        return None, None


def _client_of(channel: Any) -> Any:
    """kombu's own client adds the key prefix to some commands only. A cluster's has no pool."""
    pool = getattr(channel.client, "connection_pool", None)
    return pool and redis.Redis(connection_pool=pool)


def _keys_of(queue: str, channel: Any) -> list[str]:
    key = channel.global_keyprefix + queue
    return [f"{key}{channel.sep}{step}" if step else key for step in channel.priority_steps]


def _measure_amqp(connection: Any, queues: list[str]) -> Iterator[tuple[str, Waiting]]:
    channel = None
    for queue in queues:
        channel = channel or connection.channel()
        try:
            ready = channel.queue_declare(queue, passive=True).message_count
        except connection.channel_errors as error:
            channel = None  # the broker has closed it
            if getattr(error, "code", None) == 404:
                yield queue, NO_SUCH_QUEUE
        else:
            yield queue, Waiting(ready, scheduled=0)


def held_tasks(worker: Any) -> dict[str, Waiting]:
    """Count the tasks that the worker has taken from the broker and not started."""
    from celery.worker import state  # here, since the probe command needs no worker modules

    app = worker.app
    # Each list() is one step for other threads, which go on changing these.
    due = [each for each in list(state.requests.values()) if each in state.reserved_requests]
    limits: dict[str, Counter[str]] = defaultdict(Counter)
    for bucket in filter(None, list(worker.consumer.task_buckets.values())):
        for request, _ in list(bucket.contents):
            due.append(request)
            limit = f"{request.name} ({request.task.rate_limit})"
            limits[queue_of(request, app)][limit] += 1
    jobs: list[tuple[str, str | None, float | None]] = []
    for request in due:
        if request not in state.active_requests:
            due_time = due_at(Context(request.request_dict), app)
            due_time = None if due_time and math.isnan(due_time) else due_time
            jobs.append((queue_of(request, app), str(request.name), due_time))
    for scheduled in worker.timer.queue:
        request = next(iter(scheduled.entry.args), None)
        if getattr(request, "eta", None):
            jobs.append((queue_of(request, app), None, math.inf))
    return {q: own._replace(limits=dict(limits[q])) for q, own in waiting_by_queue(jobs).items()}
