"""The schedules of ``taskiq scheduler``, as it last read them from its sources."""

import functools
from collections import Counter
from datetime import datetime, timedelta, timezone
from typing import Any

from taskiq import TaskiqScheduler
from taskiq.cli.scheduler.run import CronValueError, is_cron_task_now

from histostore.integrations.common import call_around, holding, sending_schedule
from histostore.integrations.taskiq.messages import queue_of
from histostore.names import MAX_NAME_LENGTH
from histostore.process.declarer import Declared, every, minutes_where, start_declaring
from histostore.recording.attempts import Attempts
from histostore.storage.schema.schedules import Definition


class Schedules:
    def __init__(self, scheduler: TaskiqScheduler, attempts: Attempts) -> None:
        self._scheduler, self._attempts = scheduler, attempts
        self._by_source: dict[int, list[Any]] = {}
        self._timings: Counter[str] = Counter()

    def follow(self) -> None:
        scheduler = self._scheduler
        call_around(scheduler, "on_ready", self._send_named)
        for place, source in enumerate(scheduler.sources):
            call_around(source, "get_schedules", functools.partial(self._note, place))
        self._role = f"taskiq-scheduler:{queue_of(scheduler.broker, {})}"
        start_declaring(self._role, self._read, self._attempts.is_ignored, of_scheduler=True)

    async def _send_named(self, send: Any, source: Any, task: Any) -> None:
        with holding(sending_schedule, self._name(task) if _text(task) else None):
            await send(source, task)

    async def _note(self, place: int, get_schedules: Any) -> Any:
        """taskiq takes a source that fails for empty. We keep what it last gave."""
        tasks = await get_schedules()
        self._by_source[place] = [each for each in tasks if _text(each)]
        timings = {(each.task_name, _text(each)) for each in self._tasks()}
        self._timings = Counter(task_name for task_name, _ in timings)
        return tasks

    def _tasks(self) -> list[Any]:
        return [task for tasks in list(self._by_source.values()) for task in tasks]

    def _name(self, task: Any) -> str:
        """Its id will not do, since a schedule in a label gets a new one at each start."""
        is_shared = self._timings[task.task_name] > 1
        name = f"{task.task_name} ({_text(task)})" if is_shared else str(task.task_name)
        return name[:MAX_NAME_LENGTH]

    def _read(self) -> dict[str, list[Declared]]:
        if len(self._by_source) < len(self._scheduler.sources):
            return {}
        return {self._role: [self._declared(each) for each in self._tasks()]}

    def _declared(self, task: Any) -> Declared:
        definition = Definition(
            self._name(task),
            self._attempts.name_of(task.task_name, (task.args, task.kwargs)),
            queue_of(self._scheduler.broker, task.labels),
            "taskiq",
            _text(task),
            str(task.cron_offset or "UTC") if task.cron else None,
            interval_seconds=None if task.cron else _interval_seconds(task),
        )
        if not task.cron:
            return Declared(definition)
        return Declared(definition, minutes_where(functools.partial(_is_due, task)))


def _is_due(task: Any, at: float) -> bool:
    try:
        return is_cron_task_now(
            task.cron, datetime.fromtimestamp(at, timezone.utc), task.cron_offset
        )
    except CronValueError:
        return True  # it is never sent, so it should be missed


def _interval_seconds(task: Any) -> float | None:
    interval = task.interval
    return interval.total_seconds() if isinstance(interval, timedelta) else interval


def _text(task: Any) -> str | None:
    """None for a task that runs only once."""
    seconds = _interval_seconds(task)
    return task.cron or (seconds and every(seconds)) or None
