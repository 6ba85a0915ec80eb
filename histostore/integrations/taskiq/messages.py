"""A taskiq message's queue, and when it was due."""

import time
from typing import Any

from histostore.integrations.common import SCHEDULE, SENT_AT, sending_schedule
from histostore.recording.attempts import Facts


def stamp(message: Any) -> None:
    # As text, since some brokers make headers of labels.
    message.labels[SENT_AT] = f"{time.time():.6f}"
    if schedule := sending_schedule.get():
        message.labels[SCHEDULE] = schedule


def facts_of(broker: Any, message: Any) -> Facts:
    labels, arguments = message.labels, (message.args, message.kwargs)
    try:
        sent_at, delay = float(labels[SENT_AT]), labels.get("delay")
        # The retry middleware asks every broker for a delay, and those on Redis do not heed it.
        due_at = sent_at + float(delay) if delay and not _is_on_redis(broker) else sent_at
    except (KeyError, TypeError, ValueError):
        due_at = None
    queue = queue_of(broker, labels)
    return message.task_name, queue, message.task_id, due_at, labels.get(SCHEDULE), arguments


def queue_of(broker: Any, labels: dict[str, Any]) -> str | None:
    queue = labels.get("queue_name") or getattr(broker, "queue_name", None)
    return queue if isinstance(queue, str) else None


def served_queues(broker: Any) -> list[str]:
    own = queue_of(broker, {})
    return [own, *getattr(broker, "additional_streams", ())] if own else []


def _is_on_redis(broker: Any) -> bool:
    return any(kind.__module__.startswith("taskiq_redis.") for kind in type(broker).__mro__)
