"""A taskiq message's queue, and when it was due."""

from __future__ import annotations

import time
from contextvars import ContextVar
from typing import Any

# A label, in epoch seconds. It is text, since some brokers make headers of labels.
SENT_AT = "histostore_sent_at"
SCHEDULE = "histostore_schedule"

# The name of the schedule whose task the scheduler is sending.
sending_schedule: ContextVar[str | None] = ContextVar("histostore_schedule", default=None)


def stamp(message: Any) -> None:
    message.labels[SENT_AT] = f"{time.time():.6f}"
    if schedule := sending_schedule.get():
        message.labels[SCHEDULE] = schedule


def due_at(broker: Any, message: Any) -> float | None:
    try:
        sent_at, delay = float(message.labels[SENT_AT]), message.labels.get("delay")
        # The retry middleware asks every broker for a delay, and those on Redis do not heed it.
        return sent_at + float(delay) if delay and not _is_on_redis(broker) else sent_at
    except (KeyError, TypeError, ValueError):
        return None


def queue_of(broker: Any, labels: dict[str, Any]) -> str | None:
    queue = labels.get("queue_name") or getattr(broker, "queue_name", None)
    return queue if isinstance(queue, str) else None


def served_queues(broker: Any) -> list[str]:
    own = queue_of(broker, {})
    return [own, *getattr(broker, "additional_streams", ())] if own else []


def _is_on_redis(broker: Any) -> bool:
    return any(kind.__module__.startswith("taskiq_redis.") for kind in type(broker).__mro__)
