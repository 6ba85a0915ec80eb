"""What 2,000 schedules add to a check of 2,000 classes."""

import time

import histostore
from benchmarks.measuring import Figure, best_seconds
from benchmarks.query import _filled_app
from histostore.cron import due_times
from histostore.recording.schedules import cron_definition, store_cron
from histostore.storage.schema.schedules import ScheduledRun
from histostore.storage.write.schedules import ScheduleWriter
from histostore.storage.write.writer import Writer

_COUNT = 2000


def added_to_a_check(server):
    _filled_app(server, _COUNT)
    metrics, now = histostore.Metrics(), time.time()
    definitions, declared = schedules_with_runs(_COUNT)

    def measure():
        metrics.problems()
        [first] = best_seconds(lambda: histostore.Metrics().problems(), repeats=3)
        [repeated] = best_seconds(metrics.problems, repeats=7)
        return first, repeated

    without = measure()
    store_cron(definitions, declared, now - 40 * 86_400)
    for work, ours, theirs in zip(("a first", "a repeated"), measure(), without, strict=True):
        work = f"{work} check with 2,000 schedules against one without, process CPU"
        yield Figure(work, ours * 1e3, "ms", theirs * 1e3, at_most=1.2)
    [listing] = best_seconds(lambda: metrics.schedules().to_dict(), repeats=2)
    yield Figure("listing them, with 30 due times each", listing * 1e3, "ms")


def schedules_with_runs(count):
    """Half are hourly and half daily, at every minute of the hour. Each has 30 runs behind it."""
    settings, now = histostore.Metrics().settings, time.time()
    writer = Writer(settings, print)
    declared = ScheduleWriter(writer.connection, settings.namespace)
    definitions = [
        cron_definition(
            f"scheduled.{n}", f"{n % 60} {n % 23 if n % 2 else '*'} * * *", "UTC", source="run"
        )
        for n in range(count)
    ]
    for each in definitions:
        dues = list(zip(range(30), due_times(each.cron, "UTC", now, reverse=True), strict=False))
        runs = [
            ScheduledRun(at, 0, f"id-{n}", *end)
            for n, at in dues
            for end in ((None, None), ("success", 0.1))
        ]
        writer.send(writer.seal([], [run.to_event(each.name) for run in runs]), [], is_urgent=True)
        writer.catch_up()
    return definitions, declared
