"""Writers with settings and clocks of their own, and data as released workers leave it."""

import json
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import histostore
from histostore import settings
from histostore.alerting.notifier import Notifier
from histostore.alerting.targets import AppriseTarget
from histostore.storage.read.store import Store
from histostore.storage.schema.keys import SHARDS, Keys
from histostore.storage.schema.tables import HOURS, JOBS, Table
from histostore.storage.write.batches import Row
from histostore.storage.write.writer import Writer


def job_row(name="job", at=None, runs=1):
    return Row(JOBS, (name, "default"), int((at or time.time()) // 60 * 60), {0: runs})


def write(rows, events=(), *, fold=True, **own_settings):
    """Send as a process of its own does, and return the damage that it met."""
    here, damages = settings.current(), []
    own = settings.load(url=here.url, namespace=here.namespace, **own_settings)
    writer = Writer(own, damages.extend)
    writer.send(writer.seal(list(rows), list(events)), [], is_urgent=True)
    assert not fold or writer.catch_up()
    writer.close()
    return damages


def runs(period="1h", **query):
    return sum(job.executions for job in histostore.Metrics().jobs(period=period, **query).jobs)


def state_keys():
    return [*map(Keys(settings.current().namespace).state, SHARDS)]


def client():
    return Store(settings.current()).client


def age_statements(seconds):
    """Make all that writers have stated so far this much older."""
    redis = client()
    for key in state_keys():
        for field in redis.hkeys(key):
            if field.startswith((b"settings:", b"first_at:")):
                redis.hincrby(key, field, -seconds)


@contextmanager
def as_released_worker(written_at=None):
    """What is folded inside gets no hour rows, and leaves the state as a released worker does."""
    redis = client()
    before = {key: redis.hgetall(key) for key in state_keys()}
    with ExitStack() as stack:
        for table in Table.by_code.values():
            tiers = tuple(tier for tier in table.tiers if tier != HOURS)
            stack.enter_context(mock.patch.object(table, "tiers", tiers))
        yield
    for key, held in before.items():
        for field, value in redis.hgetall(key).items():
            if field.startswith(b"folded_at:"):
                redis.hset(key, field.replace(b"folded", b"written"), written_at or value)
            if field not in held and not field.startswith((b"folded:", b"format", b"written_at:")):
                redis.hdel(key, field)


def read_dump(name):
    return json.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def open_dump(dump, server, monkeypatch):
    """Store its keys, and return a Metrics whose clocks stand at the time of the dump."""
    for key, content in dump["keys"].items():
        if "string" in content:
            server.client.set(key, bytes.fromhex(content["string"]))
        for field, value in content.get("hash", {}).items():
            server.client.hset(key, bytes.fromhex(field), bytes.fromhex(value))
        for member, score in content.get("zset", {}).items():
            server.client.zadd(key, {bytes.fromhex(member): score})
    monkeypatch.setattr(time, "time", lambda: dump["read_at"])
    metrics = histostore.Metrics()
    monkeypatch.setattr(metrics._store.live, "now", lambda: time.time())
    return metrics


def urls_that_are_told(urls, checker, own_settings, now, scope):
    """Offer the checker's incidents to a new notifier for each URL. Nothing is really sent."""
    sent = []
    for url in urls:
        target = AppriseTarget(url, 1, own_settings)
        target.send = lambda messages, url=url: sent.append(url) or True
        notifier = Notifier(
            target, checker.store, is_wanted=bool, scope=scope, every_seconds=0, remind_seconds=60
        )
        notifier.offer(checker.state, now)
        notifier.wait()
    return sent
