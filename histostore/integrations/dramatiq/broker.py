"""Counts the messages that wait: in Dramatiq's broker, and in this process's memory."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from dramatiq.common import dq_name, q_name

from histostore.integrations.heads import KeyScan, address_of, field, read_heads, text_field
from histostore.process.live import waiting_by_queue, waiting_of
from histostore.storage.schema.live import NO_SUCH_QUEUE, Waiting, add_up

# A message option, in epoch seconds. Dramatiq's own timestamp is that of the message's creation,
# which for a retry or a step of a pipeline is long before it is due.
DUE_AT = "histostore_due_at"


def due_at(message: Any) -> float | None:
    stamp = message.options.get(DUE_AT)
    return stamp if isinstance(stamp, int | float) else None


class DramatiqBroker:
    """Dramatiq's own counts create queues or requeue messages, so this reads the broker itself."""

    def __init__(self, broker: Any) -> None:
        self._broker = broker
        self._kinds = {kind.__name__ for kind in type(broker).__mro__}
        namespace = getattr(broker, "namespace", None)
        self._prefix = f"{namespace}:"
        self.place = f"Dramatiq with namespace {namespace!r}" if namespace else "Dramatiq"
        self.address = address_of(getattr(broker, "client", None))
        self._scan = KeyScan()
        self._found: set[str] = set()

    def queue_names(self) -> list[str]:
        return list(self._broker.get_declared_queues())

    def find_queues(self) -> set[str]:
        if "RedisBroker" in self._kinds:
            for key in self._scan.advance(self._broker.client, self._prefix, ".msgs"):
                if not key.endswith(".XQ.msgs"):  # dead letters
                    self._found.add(q_name(key.removeprefix(self._prefix).removesuffix(".msgs")))
        return self._found

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        if "RedisBroker" in self._kinds:
            return dict(self._measure_lists(queues))
        return dict(self._measure_rabbitmq(queues)) if "RabbitmqBroker" in self._kinds else {}

    def _measure_lists(self, queues: list[str]) -> Iterator[tuple[str, Waiting]]:
        keys = [self._prefix + name for queue in queues for name in (queue, dq_name(queue))]
        client, pipeline = self._broker.client, self._broker.client.pipeline(transaction=False)
        for key in keys:
            pipeline.hlen(f"{key}.msgs")
        heads, stored = read_heads(client, "ids", keys), iter(pipeline.execute())
        heartbeats = client.zrange(f"{self._prefix}__heartbeats__", 0, 199, withscores=True)
        for queue in queues:
            (length, head), (delayed, first_delayed) = next(heads), next(heads)
            jobs = [(text_field(data, "actor_name"), _number(data, DUE_AT)) for data in head]
            waiting = waiting_of(jobs, unread=length - len(head))
            # A message whose time has come stays among the delayed for as long as no worker runs.
            overdue = waiting_of(
                (text_field(data, "actor_name"), (_number(data, "eta") or math.inf) / 1000)
                for data in first_delayed
            )
            is_any_taken = next(stored) + next(stored) > length + delayed
            taken_seconds = self._taken_seconds(queue, heartbeats) if is_any_taken else 0
            both = add_up([waiting, overdue])._replace(scheduled=delayed - overdue.depth)
            yield queue, both._replace(taken_seconds=taken_seconds)

    def _taken_seconds(self, queue: str, heartbeats: list[tuple[bytes, float]]) -> float:
        """A dead worker's last heartbeat and its ids stay until another has put them back."""
        pipeline = self._broker.client.pipeline(transaction=False)
        for worker_id, _ in heartbeats:
            taken = f"{self._prefix}__acks__.{worker_id.decode()}."
            pipeline.exists(taken + queue, taken + dq_name(queue))
        held = zip(heartbeats, pipeline.execute(), strict=True)
        return next((round(time.time() - ms / 1000, 3) for (_, ms), has in held if has), 0)

    def _measure_rabbitmq(self, queues: list[str]) -> Iterator[tuple[str, Waiting]]:
        import pika  # here, since only this broker installs it

        channel: Any = None

        def count(name: str) -> int | None:
            nonlocal channel
            channel = channel or connection.channel()
            try:
                return channel.queue_declare(name, passive=True).method.message_count or 0
            except pika.exceptions.ChannelClosedByBroker as error:
                if error.reply_code != 404:
                    raise
                channel = None  # the broker has closed it
                return None

        with closing(pika.BlockingConnection(self._broker.parameters)) as connection:
            for queue in queues:
                if (ready := count(queue)) is None:
                    yield queue, NO_SUCH_QUEUE
                else:
                    yield queue, Waiting(ready, count(dq_name(queue)) or 0)


def _number(data: bytes, option: str) -> float | None:
    value = field(data, option, last=True)
    return value if isinstance(value, int | float) else None


def held_messages(worker: Any) -> dict[str, Waiting]:
    """Count the messages that the process has taken from the broker and not started."""
    jobs: list[tuple[str, str | None, float | None]] = []
    for item in list(worker.work_queue.queue):
        message = item[1] if isinstance(item, tuple) else item.message  # a tuple in Dramatiq 1
        jobs.append((message.queue_name, message.actor_name, due_at(message)))
    for name, consumer in list(worker.consumers.items()):
        jobs += [(q_name(name), None, math.inf)] * len(consumer.delay_queue.queue)
    return waiting_by_queue(jobs)
