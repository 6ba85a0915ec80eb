"""Huey's periodic tasks. Each has a predicate of the minute, and no text."""

import functools
import time
from datetime import datetime, timezone
from typing import Any

from histostore.process.declarer import Declared, minutes_where, start_declaring
from histostore.recording.attempts import Attempts
from histostore.storage.schema.schedules import Definition

# The id of a task that the scheduler sends ends with this. Nothing else in a message outlasts a
# delayed retry.
ID_ENDING = "5c4ed01e"


def as_scheduled(task: Any) -> Any:
    return type(task)(id=task.id[: -len(ID_ENDING)] + ID_ENDING)


def follow_consumer(consumer: Any, attempts: Attempts) -> None:
    huey, scheduler = consumer.huey, f"huey-scheduler:{consumer.huey.name}"
    zone = "UTC" if huey.utc else time.tzname[0]

    def is_due(task: Any, at: float) -> bool:
        moment = datetime.fromtimestamp(at, timezone.utc if huey.utc else None)
        return bool(task.validate_datetime(moment.replace(tzinfo=None)))

    def declared(task: Any) -> Declared:
        job_class = attempts.name_of(_name(task), task.data)
        definition = Definition(_name(task), job_class, huey.name, "huey", None, zone)
        return Declared(definition, minutes_where(functools.partial(is_due, task)))

    def is_wanted(task: Any) -> bool:
        return not (attempts.is_ignored(_name(task)) or huey.is_revoked(task, peek=True))

    def read() -> dict[str, list[Declared]]:
        tasks = [each for each in huey._registry.periodic_tasks if is_wanted(each)]
        return {scheduler: [*map(declared, tasks)]}

    start_declaring(scheduler, read, of_scheduler=bool(consumer.periodic))


def _name(task: Any) -> str:
    return f"{type(task).__module__}.{task.name}"
