"""The schedules of Celery beat, django-celery-beat and RedBeat. Reading them changes nothing."""

import functools
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from celery import schedules

from histostore.integrations.celery.messages import destination_of, usual_name
from histostore.integrations.common import call_around, holding, sending_schedule
from histostore.names import MAX_NAME_LENGTH
from histostore.process.declarer import Declared, every, in_words, start_declaring
from histostore.recording.attempts import Attempts
from histostore.storage.schema.schedules import Definition

_CRONTAB_FIELDS = ("minute", "hour", "day_of_week", "day_of_month", "month_of_year")


class _Entry(NamedTuple):
    name: str
    task: str
    schedule: Any
    args: Any
    kwargs: Any
    options: Any
    starts_at: float | None = None
    ends_at: float | None = None


def follow_beat(scheduler: Any, attempts: Attempts) -> None:
    """Declare a running beat's schedules, and have its messages name their entries."""

    def send_named(send: Any, entry: Any, *args: Any, **kwargs: Any) -> Any:
        with holding(sending_schedule, _name_of(entry)):
            return send(entry, *args, **kwargs)

    call_around(scheduler, "apply_async", send_named)
    packages = {kind.__module__.partition(".")[0] for kind in type(scheduler).__mro__}
    source, entries = "celery", _entries_of_beat
    if "django_celery_beat" in packages:
        source, entries = "django-celery-beat", _entries_in_database
    elif "redbeat" in packages:
        source, entries = "redbeat", _entries_in_redis
    _declare(scheduler.app, attempts, source, lambda: entries(scheduler), of_scheduler=True)


def follow_configuration(app: Any, attempts: Attempts) -> None:
    """Declare ``beat_schedule`` from a worker, so that a beat which never starts is noticed."""

    def entries() -> list[_Entry]:
        return [
            _Entry(name, *map(each.get, ("task", "schedule", "args", "kwargs", "options")))
            for name, each in dict(app.conf.beat_schedule).items()
            if each.get("enabled", True)
        ]

    _declare(app, attempts, "celery", entries, of_scheduler=False)


def _declare(
    app: Any, attempts: Attempts, source: str, entries: Any, *, of_scheduler: bool
) -> None:
    scheduler = f"celery-beat:{app.main}"

    def read() -> dict[str, list[Declared]]:
        if (found := entries()) is None:
            return {}
        return {scheduler: [_declared(each, app, attempts, source) for each in found]}

    start_declaring(scheduler, read, attempts.is_ignored, of_scheduler=of_scheduler)


def _entries_of_beat(scheduler: Any) -> list[_Entry] | None:
    """Take the copy from its last tick: its own schedule is a file that threads cannot share."""
    copied = scheduler.old_schedulers
    return None if copied is None else [_plain(each) for each in list(copied.values())]


def _entries_in_database(scheduler: Any) -> list[_Entry] | None:
    """Its own schedule leaves out what is not due soon, and reading that can commit."""
    from django.db import connections

    rows = scheduler.Model.objects.enabled().select_related(
        "interval", "crontab", "solar", "clocked"
    )
    try:
        return [
            _Entry(
                row.name,
                row.task,
                row.schedule,
                json.loads(row.args or "[]"),
                json.loads(row.kwargs or "{}"),
                {"queue": row.queue},
                row.start_time and row.start_time.timestamp(),
                row.expires and row.expires.timestamp(),
            )
            for row in rows
            # Beat disables one of these only at its next due time.
            if not (row.one_off and row.total_run_count)
        ]
    finally:
        connections[rows.db].close()  # this thread's own; nothing else would ever close it


def _entries_in_redis(scheduler: Any) -> list[_Entry] | None:
    """Its own schedule holds only the entries that are due, and the next."""
    from redbeat.schedulers import get_redis

    app, entries = scheduler.app, []
    for key in get_redis(app).zrange(app.redbeat_conf.schedule_key, 0, -1):
        with suppress(KeyError):  # deleted meanwhile
            entries.append(scheduler.Entry.from_key(key, app=app))
    return [_plain(each) for each in entries if each.enabled]


def _plain(entry: Any) -> _Entry:
    return _Entry(entry.name, entry.task, entry.schedule, entry.args, entry.kwargs, entry.options)


def _name_of(entry: Any) -> str:
    """``add_periodic_task`` names an entry after its call, whose arguments we must not store."""
    name = str(entry.name)
    if name.startswith(f"{entry.task}(") and name != f"{entry.task}()":
        name = f"{entry.task} {zlib.crc32(name.encode(errors='replace')):08x}"
    return name[:MAX_NAME_LENGTH]


def _declared(entry: _Entry, app: Any, attempts: Attempts, source: str) -> Declared:
    schedule = entry.schedule
    if not isinstance(schedule, schedules.BaseSchedule):
        schedule = schedules.maybe_schedule(schedule, app=app)
    # copy.copy() would go through __reduce__, which some of them do not implement in full.
    copy = object.__new__(type(schedule))
    vars(copy).update(vars(schedule), _app=app)
    interval_seconds, zone, text = None, None, repr(schedule).strip("<>")
    if isinstance(schedule, schedules.crontab):
        text = in_words({name: getattr(schedule, f"_orig_{name}") for name in _CRONTAB_FIELDS})
        zone = _zone_of(copy)
    elif type(schedule) is schedules.schedule:
        interval_seconds = schedule.seconds
        text = every(interval_seconds)
    elif " object at 0x" in text:
        text = type(schedule).__name__
    args, kwargs, options = entry.args or (), entry.kwargs or {}, entry.options or {}
    signature = {"task": entry.task, "args": args, "kwargs": kwargs, "options": options}
    definition = Definition(
        _name_of(entry),
        attempts.name_of(usual_name(entry.task, options.get("shadow"), attempts), (args, kwargs)),
        destination_of(signature, app),
        source,
        text,
        zone and str(zone),
        interval_seconds=interval_seconds,
        starts_at=entry.starts_at,
        ends_at=entry.ends_at,
    )
    if interval_seconds:
        return Declared(definition)
    delay_seconds = options.get("countdown") or 0
    due_after = functools.partial(_due_after, copy, zone, delay_seconds)
    return Declared(definition, due_after, delay_seconds)


def _zone_of(crontab: Any) -> Any:
    """Before Celery 5.7 a crontab with a ``nowfun`` goes by the zone of that clock."""
    zone = crontab.remaining_delta(crontab.now())[0].tzinfo
    return ZoneInfo(zone.zone) if getattr(zone, "zone", None) else zone  # pytz's has one offset


def _due_after(copy: Any, zone: Any, delay_seconds: float, at: float) -> Iterator[float]:
    """Ask a copy of the schedule, whose clock stands at the last time of sending."""
    at -= delay_seconds
    while True:
        last = datetime.fromtimestamp(at, zone or copy.tz)
        copy.nowfun = functools.partial(last.astimezone, last.tzinfo)
        remaining = copy.remaining_estimate(last)
        if remaining is None or round(at + remaining.total_seconds()) <= at:
            return
        at = round(at + remaining.total_seconds())
        yield at + delay_seconds
