"""Fifteen days of a whole application, at the usual size or a multiple of it."""

import json
import random
import time
import uuid
from collections import defaultdict
from dataclasses import replace

import histostore
from benchmarks import workload
from benchmarks.query import add_workers
from benchmarks.schedules import schedules_with_runs
from histostore.detect.deploys import saved
from histostore.detect.deploys.marks import as_deploy
from histostore.process.runtime import runtime
from histostore.query.incidents import Evidence, Incident
from histostore.query.results import instant
from histostore.recording.schedules import store_cron
from histostore.storage.read.store import Store
from histostore.storage.schema.fleet_tables import FLEET, Usage, usage_rows
from histostore.storage.schema.keys import Keys, identify, series_id
from histostore.storage.schema.live import BACKLOG, QueueLoad, Waiting, backlog_row
from histostore.storage.write.marks import add_mark

DAYS, CLASSES, QUEUES, WORKERS, DEPLOYS_A_DAY, INCIDENTS_A_DAY, SCHEDULES = 15, 50, 4, 10, 10, 2, 20
_RECORDED_CLASSES = 8
_SECONDS = DAYS * 86_400


def namespace(scale):
    return f"times{scale}"


def fill(server, scale):
    workload.configure(server, insights=True, namespace=namespace(scale))
    names, now = workload.class_names(CLASSES * scale), time.time()
    queues = [f"queue{number}" for number in range(QUEUES * scale)]
    series = [(name, queues[place % len(queues)]) for place, name in enumerate(names)]
    _record(series[:_RECORDED_CLASSES], queues[:QUEUES], now)
    store = Store(histostore.Metrics().settings)
    store.snapshot()
    originals = {each: series[n % _RECORDED_CLASSES] for n, each in enumerate(series)}
    originals |= {(each,): (queues[n % QUEUES],) for n, each in enumerate(queues)}
    _copy(server.client, namespace(scale), originals)
    assert len(histostore.Metrics().jobs(period="8h").jobs) == len(names)
    _add_deploys(store, DEPLOYS_A_DAY * scale, now)
    _add_incidents(store, series, INCIDENTS_A_DAY * scale, now)
    store_cron(*schedules_with_runs(SCHEDULES * scale), now - _SECONDS)
    add_workers(WORKERS * scale, names, queues)
    histostore.report_exit("shutdown")


def _record(series, queues, now):
    """The first class is five times as slow for the last 40 minutes. Every second one fails too."""
    chance = random.Random(0)
    for age in (*range(_SECONDS, 30_000, -600), *range(30_000, 0, -60)):
        at = now - age
        for place, (name, queue) in enumerate(series):
            for outcome in ["success"] * (8 if age < 7200 else 2) + ["failure"] * (place % 2):
                seconds = chance.lognormvariate(-1, 0.5) * (5 if age < 2400 and not place else 1)
                histostore.record(
                    name,
                    seconds,
                    queue=queue,
                    outcome=outcome,
                    error=None if outcome == "success" else chance.choice(workload.ERRORS),
                    wait_seconds=0.25,
                    cpu_seconds=seconds / 2,
                    peak_memory_bytes=180_000_000,
                    heap_growth_bytes=4096,
                    job_id=uuid.uuid4(),
                    tenant=int(chance.paretovariate(0.5)),
                    at=at,
                )
        for queue in queues:
            runtime().add_row(BACKLOG, (queue,), at, backlog_row(Waiting(3, 0, 1), QueueLoad()))
            for minute, row in usage_rows(at, at + 60, Usage(9e8, 1.5, 9e7, 8)):
                runtime().add_row(FLEET, (queue,), minute, row)
        if age % 86_400 == 0:
            workload.flush()
    workload.flush()


def _copy(client, prefix, originals):
    """Copy every key of a recorded series to those that repeat it: recording all takes minutes."""
    copies, keys_by_digest = defaultdict(list), defaultdict(list)
    for copy, original in originals.items():
        copies[original] += [copy] * (copy != original)
    keys = [key.decode() for key in client.scan_iter(f"{prefix}:*", 10_000)]
    for key in keys:
        for part in key.split(":"):
            keys_by_digest[part].append(key)
    pipeline, copied = client.pipeline(transaction=False), set()
    for key in keys:
        kind = key.partition("}:")[2]
        if not kind.startswith(("index:", "last_")):
            continue
        for entry, at in client.zrange(key, 0, -1, withscores=True):
            names, old = tuple(json.loads(entry)), identify(entry.decode())
            for copy in copies[names[:2]]:
                new = series_id((*copy, *names[2:]))
                start = f"{prefix}:{{{series_id(copy).shard}}}:"
                pipeline.zadd(start + kind, {new.index_entry: at})
                for own in keys_by_digest.get(old.digest, ()):
                    rest = own.partition("}:")[2].replace(old.digest, new.digest)
                    if start + rest not in copied:
                        copied.add(start + rest)
                        pipeline.copy(own, start + rest)
    pipeline.execute()


def _add_deploys(store, a_day, now):
    """A store that is in use has its verdicts saved. One stands in for all but the latest."""
    ages = range(2400, _SECONDS, 86_400 // a_day)
    snapshot = replace(store.snapshot(), saves_judgements=True)
    for age in ages:
        label = f"{age * 2_654_435_761 % 16**8:08x} Retry the invoice when its address is missing"
        add_mark(snapshot.connection, Keys(snapshot.settings.namespace), label, now - age)
    *marks, _ = snapshot.deploys(0, now)
    report = saved.in_brief(histostore.Metrics().compare(marks[-2][1]), now)
    for mark in marks:
        own = replace(report, deploy=as_deploy(mark), jobs=(), together_with=())
        saved.save(snapshot, "verdict", mark, saved.Saved(own, now))


def _add_incidents(store, series, a_day, now):
    incidents = []
    for number, age in enumerate(range(3000, _SECONDS, 86_400 // a_day)):
        name, queue = series[number % len(series)]
        incident = Incident(
            id=str(number),
            kind="failing",
            subject=name,
            queues=(queue,),
            job_classes=(name,),
            text="30% of its runs fail",
            evidence=Evidence(),
            began_at=instant(now - age),
            ended_at=instant(now - age + 900),
            ending="recovered",
        )
        incidents.append((incident.id, now - age + 900, incident.to_dict()))
    with store.checks.lock("state") as token:
        assert store.checks.save_check(token, {}, incidents, None, now)
