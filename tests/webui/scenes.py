"""Data for the pages to show, and ways to read a page."""

import html
import json
import random
import re
import time

import histostore
from histostore import settings
from histostore.process.runtime import runtime
from histostore.storage.connection import Connection
from histostore.storage.schema.fleet_tables import FLEET, RestartEvent, Usage, usage_rows
from histostore.storage.schema.live import Waiting, WorkerStatus
from histostore.storage.write.live import LiveCommands

DEPLOY = "d0f12ab3 Add foo to bar"
MARKUP_NAMES = (
    "<img src=x onerror=alert(1)>",
    '</script><b>bold</b> & "quoted"',
    "<a href='/elsewhere'>%{y}</a>",
    "App::Job a|b {x} a/b?c=d#e",
    "Задача 🎉",
)


counted_from = None


def minutes_ago(minutes):
    """The middle of that minute."""
    return (counted_from or time.time()) // 60 * 60 - minutes * 60 + 30


def raised(kind, *arguments):
    try:
        raise kind(*arguments)
    except kind as error:
        return error


def flush():
    assert histostore.flush(timeout=60)


def record_classes(names):
    """Each takes longer than the one before it."""
    for place, name in enumerate(names):
        histostore.record(name, 1.0 + place, at=minutes_ago(3))
    flush()


def record_a_bad_deploy(label=DEPLOY, slowed="Report", minutes=15, queue="reports"):
    """One class triples its time at the deploy, Mail stays as it is, and Sync fails one in ten."""
    noise = random.Random(1)
    marked_at = minutes_ago(minutes)
    histostore.mark_deploy(label, at=marked_at)
    for minute in range(-10, 11):
        at = marked_at + 60 * minute
        for run in range(20):
            seconds = noise.uniform(0.3, 0.5) * (3 if minute > 0 else 1)
            cost = {"cpu_seconds": 0.1, "peak_memory_bytes": 90_000_000, "heap_growth_bytes": 1000}
            histostore.record(slowed, seconds, queue=queue, wait_seconds=0.5, at=at, **cost)
            histostore.record("Mail", noise.uniform(0.004, 0.006), at=at)
            histostore.record("Sync", 0.1, outcome="success" if run % 10 else "failure", at=at)
    flush()


def record_usage(supervisor, memory_bytes, cores):
    usage = Usage(memory_bytes, cores, supervisor_memory_bytes=30e6, workers=4)
    for at, row in usage_rows(minutes_ago(30), minutes_ago(2), usage):
        runtime().add_row(FLEET, (supervisor,), at, row)
    flush()


def record_restart(reason, *running, supervisor="main", **facts):
    event = RestartEvent(
        at=minutes_ago(3),
        supervisor=supervisor,
        queue_group="reports",
        reason=reason,
        running=running,
        **facts,
    )
    for table, names, row in event.rows():
        runtime().add_row(table, names, event.at, row)
    runtime().add_item(event.to_event())
    flush()


def record_status(worker_name, queue, *, slots, waiting):
    """A live worker with every slot busy, and a queue whose oldest job has waited 13 minutes."""
    where = {"url": settings.current().url, "namespace": settings.current().namespace}
    commands = LiveCommands(settings.load(**where, flush_interval=600))
    busy = {"Report": slots}
    worker = WorkerStatus(worker_name, "host", 7, [queue], "v1", 900, slots, slots, busy, [], 0, {})
    worker.id = worker_name
    status = commands.status(worker, {}, 0, is_new=True)(time.time())
    Connection(settings.current()).fetch(
        [*status, commands.reading(queue, Waiting(waiting, 2, 780))]
    )


def text_of(response, element_id=None):
    """The words of a page, or of one of its elements that holds no other of its tag."""
    markup = response.text
    if element_id:
        markup = re.search(rf'<(\w+) id="{element_id}".*?</\1>', markup, re.DOTALL)[0]
    markup = re.sub(r"<script.*?</script>", "", markup, flags=re.DOTALL)
    markup = re.sub(r"</?(a|code|time)\b[^>]*>", "", markup)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def figures_of(response):
    found = re.findall(r'id="plot-([\w-]+)".*?json">(.*?)</script>', response.text, re.DOTALL)
    return {name: json.loads(figure) for name, figure in found}


def row_names(response):
    return [html.unescape(name) for name in re.findall(r"<a data-row[^>]*>(.*?)<", response.text)]
