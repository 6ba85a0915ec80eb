"""Counts the messages that wait: in Dramatiq's broker, and in this process's memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from dramatiq import Message
from dramatiq.common import dq_name, q_name

from histostore.integrations.common import HEAD_LENGTH
from histostore.process.live import waiting_of
from histostore.storage.schema.live import Waiting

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

    def queue_names(self) -> list[str]:
        return list(self._broker.get_declared_queues())

    def measure(self, queues: list[str]) -> dict[str, Waiting]:
        kinds = {kind.__name__ for kind in type(self._broker).__mro__}
        if "RedisBroker" in kinds:
            return {queue: self._measure_list(queue) for queue in queues}
        return dict(self._measure_rabbitmq(queues)) if "RabbitmqBroker" in kinds else {}

    def _measure_list(self, queue: str) -> Waiting:
        client, prefix = self._broker.client, f"{self._broker.namespace}:"
        pipeline = client.pipeline(transaction=False).llen(prefix + queue)
        pipeline.lrange(prefix + queue, 0, HEAD_LENGTH - 1).llen(prefix + dq_name(queue))
        length, message_ids, delayed = pipeline.execute()
        head = []
        for data in client.hmget(f"{prefix}{queue}.msgs", message_ids) if message_ids else ():
            with suppress(Exception):  # the encoder is the application's, and the message anyone's
                message = Message.decode(data)
                head.append((message.actor_name, due_at(message)))
        return waiting_of(head, unread=length - len(head))._replace(scheduled=delayed)

    def _measure_rabbitmq(self, queues: list[str]) -> Iterator[tuple[str, Waiting]]:
        import pika  # here, since only this broker installs it

        def count(name: str) -> int:
            try:
                with connection.channel() as channel:
                    return channel.queue_declare(name, passive=True).method.message_count or 0
            except pika.exceptions.ChannelClosedByBroker as error:
                if error.reply_code != 404:
                    raise
                return 0

        with closing(pika.BlockingConnection(self._broker.parameters)) as connection:
            for queue in queues:
                yield queue, Waiting(count(queue), count(dq_name(queue)))


def held_messages(worker: Any) -> dict[str, Waiting]:
    """Count the messages that the process has taken from the broker and not started."""
    jobs: dict[str, list[tuple[str | None, float | None]]] = defaultdict(list)
    for item in list(worker.work_queue.queue):
        message = item[1] if isinstance(item, tuple) else item.message  # a tuple in Dramatiq 1
        jobs[message.queue_name].append((message.actor_name, due_at(message)))
    for name, consumer in list(worker.consumers.items()):
        jobs[q_name(name)] += [(None, float("inf"))] * len(consumer.delay_queue.queue)
    return {queue: waiting_of(each) for queue, each in jobs.items() if each}
