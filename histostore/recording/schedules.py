"""Declaring a schedule that no integration can read."""

from collections.abc import Collection
from itertools import compress
from operator import not_

from histostore.names import check_name
from histostore.process.runtime import declare, follow_schedule
from histostore.storage.connection import Connection
from histostore.storage.read.live import LiveReader
from histostore.storage.read.schedules import unpack
from histostore.storage.schema.schedules import Definition, StoredSchedule
from histostore.storage.write.schedules import ScheduleWriter

_definitions: dict[str, Definition] = {}


def schedule(job_class: str, cron: str, *, timezone: str = "UTC") -> None:
    """Say when a class is due, so that a run which is missed or fails is a problem.

    ``cron`` is five fields, or a shorthand such as ``@daily``. A second call for a class replaces
    the first. It does not wait for Redis.
    """
    add_schedule(job_class, cron, timezone, source="schedule")


def add_schedule(job_class: str, cron: str, timezone: str, *, source: str) -> None:
    definition = cron_definition(job_class, cron, timezone, source=source)
    _definitions[definition.name] = definition
    follow_schedule(definition.job_class)
    declare(_store_all)


def cron_definition(job_class: str, cron: str, timezone: str, *, source: str) -> Definition:
    # Not at the top: a worker's image that declares no schedule needs no cronsim.
    from histostore.cron import in_words, parse_cron, parse_timezone

    name, fields = check_name(job_class, "job_class"), parse_cron(cron)
    return Definition(name, name, None, source, in_words(fields), parse_timezone(timezone), fields)


def _store_all(connection: Connection, namespace: str, only_missing: bool) -> None:
    writer, own = ScheduleWriter(connection, namespace), _definitions.copy()
    if only_missing:  # or two releases would keep undoing each other's edits
        own = dict(compress(own.items(), map(not_, writer.packed(own))))
    if own:
        store_cron(own.values(), writer, LiveReader(connection, namespace).now())


def store_cron(definitions: Collection[Definition], writer: ScheduleWriter, now: float) -> None:
    """Store those that are new or edited."""
    changed, new = [], []
    for each, packed in zip(definitions, writer.packed([d.name for d in definitions]), strict=True):
        stored = unpack(packed)
        # The words may differ between versions of cronsim.
        if stored is None or stored.definition._replace(text=each.text) != each:
            changed.append(StoredSchedule(each, None, now))
            new += [each.name] * (stored is None)
    writer.save(changed, new)
