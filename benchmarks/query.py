"""What it costs to answer /api/jobs for eight hours, from the request to the JSON bytes."""

import json
import os
import subprocess
import sys
import time
import uuid
from collections import Counter
from dataclasses import replace
from itertools import product
from unittest import mock

import redis

import histostore
import webui
from benchmarks import sidekiq, workload
from benchmarks.measuring import Figure, best_seconds
from histostore.alerting.background import BackgroundChecker
from histostore.journal.work import Work, summarise_work
from histostore.settings import Settings
from histostore.storage.connection import Connection
from histostore.storage.schema.job_tables import DETAILS
from histostore.storage.schema.keys import SHARDS, Keys, series_id
from histostore.storage.schema.live import WorkerStatus
from histostore.storage.schema.tables import JOBS
from histostore.storage.schema.work import series_key
from histostore.storage.write.live import LiveCommands
from webui.sharing import MADE_AT_HEADER

RECORDED_CLASSES = 20
ROUTE = "/api/jobs?period=8h"
CLOCKS = {"process CPU": time.process_time, "elapsed": time.perf_counter}


def against_sidekiq(server):
    assert redis.utils.HIREDIS_AVAILABLE, "the baseline is defined with hiredis"
    get = _filled_app(server, 200)
    for runs in workload.busy_minutes(workload.class_names(200), range(480)):
        sidekiq.write(server.client, runs)
    for clock_name, clock in CLOCKS.items():
        ours, theirs = best_seconds(
            get, lambda: sidekiq.fetch_eight_hours(server.client), repeats=7, clock=clock
        )
        work = f"{ROUTE}, 200 classes, against fetching Sidekiq's hashes, {clock_name}"
        yield Figure(work, ours * 1e3, "ms", theirs * 1e3, at_most=0.12)


def ten_times_the_classes(server):
    get_few, get_many = _filled_app(server, 200), _filled_app(server, 2000)
    many, few = best_seconds(get_many, get_few, repeats=5)
    work = f"{ROUTE}, 2,000 classes against 200, process CPU"
    yield Figure(work, many * 1e3, "ms", few * 1e3, at_most=12)
    home, overview = best_seconds(lambda: get_many("/?period=8h"), get_many, repeats=5)
    yield Figure("their home page against their overview", home * 1e3, "ms", overview * 1e3)


def two_weeks(server):
    get = _filled_app(server, 200, hours=14 * 24)
    assert len(get("/api/series?period=14d").json["series"]) > 14 * 24 - 5
    for clock_name, clock in CLOCKS.items():
        long, short = best_seconds(lambda: get("/api/jobs?period=14d"), get, repeats=9, clock=clock)
        work = f"/api/jobs, 200 classes, 14 days against 8 hours, {clock_name}"
        yield Figure(work, long * 1e3, "ms", short * 1e3, at_most=3)


def ten_viewers(server):
    """Each refreshes the home page every 10 s, as its script does, at a moment of its own."""
    _filled_app(server, 200)
    browser = webui.create_app(authorize=lambda: True).test_client()
    megabytes = []
    for viewers in (10, 1):
        shown = [browser.get("/?period=8h") for _ in range(viewers)]
        before = server.client.info("stats")["total_net_output_bytes"]
        for viewer in [*range(viewers)] * 3:
            time.sleep(10 / viewers)
            headers = {MADE_AT_HEADER: shown[viewer].headers[MADE_AT_HEADER]}
            shown[viewer] = browser.get("/?period=8h", headers=headers)
        megabytes.append((server.client.info("stats")["total_net_output_bytes"] - before) / 1e6)
    yield Figure(
        "read from Redis in 30 s, ten viewers against one",
        megabytes[0],
        "MB",
        megabytes[1],
        at_most=1.5,
    )


def now_of_1000_workers(server):
    get = _filled_app(server, 200)
    add_workers(1000, workload.class_names(200), ["default", "mail"])
    assert len(get("/api/now").json["workers"]) == 1000
    now, overview = best_seconds(lambda: get("/api/now"), get, repeats=7)
    work = f"/api/now, 1,000 workers, against {ROUTE}, process CPU"
    yield Figure(work, now * 1e3, "ms", overview * 1e3, at_most=1.5)


def add_workers(count, names, queues):
    """Each has eight slots, all held, and stacks of 30 frames for two of its runs."""
    commands = LiveCommands(replace(histostore.Metrics().settings, flush_interval=3600))
    connection = Connection(histostore.Metrics().settings)
    frame = ("shop/billing/invoices.py", 120, "render_invoice")
    stacks = dict.fromkeys(("0", "1"), ([frame] * 30, frame, 0))
    work = Work()
    for name in names:
        work.add(series_key(name, queues[0]), time.time(), [0.5] * 10, 1, 0, 1)
    summary = summarise_work([work.dump()])._asdict()
    for number in range(count):
        running = [
            (
                names[(number + n) % len(names)],
                queues[number % len(queues)],
                str(uuid.uuid4()),
                n,
                90 - n,
                str(n) if n < 2 else None,
            )
            for n in range(8)
        ]
        classes = Counter(run[0] for run in running)
        place = f"celery@worker-{number}", f"worker-{number}", 7, queues, "v1", 60
        status = WorkerStatus(*place, 8, 8, classes, running, 0, {}, work=summary, id=str(number))
        connection.fetch(commands.status(status, stacks, 0, is_new=False)(time.time()))


def at_the_series_limit(server):
    """Twenty processes put ids in their job names. Every route and command must stay usable."""
    for process in range(20):
        workload.configure(server, insights=True)
        names = [f"mail.send.{process}{number:04}" for number in range(1000)]
        for runs in workload.busy_minutes(names, [3, 1]):
            workload.record_with_cost(runs)
        workload.flush()
    histostore.mark_deploy("v2", at=time.time() - 120)
    with mock.patch.object(BackgroundChecker, "start", lambda self: None):
        browser = webui.create_app(authorize=lambda: True).test_client()
    for path in (
        "/",
        "/errors",
        "/queues",
        "/deploys",
        "/fleet",
        "/api/jobs",
        "/api/errors",
        "/metrics",
    ):
        started = time.process_time()
        assert browser.get(path).status_code == 200
        yield Figure(path, time.process_time() - started, "s", at_most=3)
    for command in ("top", "errors", "compare", "doctor"):
        started = sum(os.times()[2:4])
        arguments = [sys.executable, "-m", "histostore", command, "--url", server.url]
        assert subprocess.run(arguments, capture_output=True, check=False).stdout
        yield Figure(f"histostore {command}", sum(os.times()[2:4]) - started, "s", at_most=3)


def _filled_app(server, class_count, hours=8):
    """Fill the hours in a namespace of their own, and return a function that gets a page."""
    namespace = f"classes{class_count}"
    workload.configure(server, insights=True, namespace=namespace)
    names = workload.class_names(class_count)
    for runs in workload.busy_minutes(names[:RECORDED_CLASSES], range(479, -1, -1)):
        workload.record_with_cost(runs)
    for runs in workload.busy_steps(names[:RECORDED_CLASSES], 60, hours * 60, 600):
        workload.record_with_cost(runs)
    workload.flush()
    _copy_classes(server.client, Keys(namespace), names)
    workload.check_stored((class_count + class_count // 2) * 480, "9h")
    browser = webui.create_app(authorize=lambda: True).test_client()

    def get(path=ROUTE):
        response = browser.get(path)
        assert response.status_code == 200, response.text
        return response

    document = get().json
    assert (len(document["jobs"]), document["step_seconds"]) == (class_count, 60)
    return get


def _copy_classes(client, keys, names):
    """Copy the recorded classes' blocks to the rest: recording a million rows takes minutes."""
    now = int(time.time())
    pipeline = client.pipeline(transaction=False)
    copies = {
        name: names[place + RECORDED_CLASSES :: RECORDED_CLASSES]
        for place, name in enumerate(names[:RECORDED_CLASSES])
    }
    for table, shard in product((JOBS, *DETAILS), SHARDS):
        for entry, last_at in client.zrange(keys.index(table, shard), 0, -1, withscores=True):
            name, *rest = json.loads(entry)
            source = series_id((name, *rest))._replace(shard=shard)
            for copy in copies[name]:
                series = series_id((copy, *rest))._replace(shard=series_id((copy, "default")).shard)
                pipeline.zadd(keys.index(table, series.shard), {series.index_entry: last_at})
                for tier in table.tiers:
                    for number in tier.blocks(0, now, Settings(), now):
                        pipeline.copy(
                            *(keys.block(table, tier, each, number) for each in (source, series))
                        )
    pipeline.execute()
