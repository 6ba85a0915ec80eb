"""What the brokers of RQ, Dramatiq, Huey and taskiq count as waiting."""

import asyncio
import time

import dramatiq
import huey
import pytest
import rq
from dramatiq.brokers.redis import RedisBroker
from huey import serializer
from taskiq.kicker import AsyncKicker
from taskiq_redis import ListQueueBroker, RedisStreamBroker

from histostore.integrations.dramatiq.broker import DramatiqBroker
from histostore.integrations.huey import instrument as instrument_huey
from histostore.integrations.huey.broker import HueyBroker
from histostore.integrations.rq.broker import RqBroker
from histostore.integrations.taskiq.broker import TaskiqBroker
from tests.support.brokers import contents_of
from tests.support.waiting import wait_until

LARGE = "x" * 3_000_000
loaded = []


def note_loading():
    loaded.append(True)


class Argument:
    def __reduce__(self):
        return note_loading, ()


def measure(server, broker, queue):
    """Return a reading, after checking that it changed nothing and moved few bytes."""
    before, sent = contents_of(server.client), server.client.info("stats")["total_net_output_bytes"]
    waiting = broker.measure([queue])[queue]
    assert server.client.info("stats")["total_net_output_bytes"] - sent < 50_000
    assert contents_of(server.client) == before and not loaded
    return waiting


@pytest.mark.skipif(not hasattr(rq, "RateLimit"), reason="new in RQ 3.1")
def test_rq_counts_the_jobs_behind_a_rate_limit(server):
    queue = rq.Queue(connection=server.client)
    for _ in range(50):
        queue.enqueue("shop.sync", rate_limit=rq.RateLimit("customer 7", 2))

    waiting = measure(server, RqBroker(server.client), "default")
    assert (waiting.depth, waiting.limits) == (50, {"shop.sync (RateLimit)": 48})


def test_rq_follows_a_queue_class_with_its_own_prefix(server):
    class Queue(rq.Queue):
        redis_queue_namespace_prefix = "shop:queue:"

    Queue("mail", connection=server.client).enqueue("shop.send", LARGE)
    rq.Queue("other", connection=server.client).enqueue("shop.send")
    broker = RqBroker(server.client, queue_class=Queue)
    assert broker.find_queues() == ["mail"] and measure(server, broker, "mail").depth == 1


def test_rq_gives_no_age_for_an_id_that_is_enqueued_again_and_again(server):
    queue = rq.Queue(connection=server.client)
    job = queue.enqueue("shop.poll")
    for _ in range(4):
        queue.push_job_id(job.id)

    waiting = measure(server, RqBroker(server.client), "default")
    assert (waiting.depth, waiting.oldest_age_seconds) == (5, None)


def test_rq_leaves_out_a_job_whose_ttl_has_passed(server):
    queue = rq.Queue(connection=server.client)
    expired, _ = queue.enqueue("shop.send", ttl=60), queue.enqueue("shop.send")
    server.client.pexpire(expired.key, 0)
    assert measure(server, RqBroker(server.client), "default").depth == 1


def test_dramatiq_finds_a_queue_and_counts_an_overdue_retry(server):
    broker = RedisBroker(url=server.url, middleware=[])
    for delay_ms in (1, 3_600_000):
        broker.enqueue(dramatiq.Message("mial", "send", ("x" * 100_000,), {}, {}), delay=delay_ms)
    measuring = DramatiqBroker(RedisBroker(url=server.url, middleware=[]))

    waiting = measure(server, measuring, "mial")
    assert (waiting.depth, waiting.scheduled, waiting.classes) == (1, 1, {"send": 1})
    assert measuring.find_queues() == {"mial"} and waiting.taken_seconds == 0

    next(broker.consume("mial.DQ"))
    wait_until(lambda: measuring.measure(["mial"])["mial"].taken_seconds > 0, "a taken message")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (huey.RedisHuey, {}),
        (huey.PriorityRedisHuey, {}),
        (huey.RedisHuey, {"compression": True}),
        (huey.RedisHuey, {"serializer": serializer.SignedSerializer("secret")}),
    ],
)
def test_huey_reads_names_and_times_without_loading_arguments(server, kind, options):
    instance = kind("shop", url=server.url, **options)
    instrument_huey(instance)
    task = instance.task(name="send")(note_loading)
    task(Argument())
    task.schedule((Argument(),), delay=3600)
    task(Argument(), LARGE)

    waiting = measure(server, HueyBroker(instance), "shop")
    assert (waiting.depth, waiting.scheduled, waiting.classes) == (2, 1, {f"{__name__}.send": 2})
    assert 0 <= waiting.oldest_age_seconds < 60


def test_huey_reads_at_most_one_large_message_from_another_storage(tmp_path, monkeypatch):
    instance = huey.SqliteHuey("shop", filename=str(tmp_path / "huey.db"))
    task = instance.task(name="send")(note_loading)
    for argument in ("small", "small", LARGE, LARGE, LARGE):
        task(argument)
    read, moved = instance.storage.enqueued_items, []
    monkeypatch.setattr(
        instance.storage, "enqueued_items", lambda n: moved.extend(read(n)) or read(n)
    )

    waiting = HueyBroker(instance).measure(["shop"])["shop"]
    assert (waiting.depth, waiting.classes) == (5, {f"{__name__}.send": 3})
    assert sum(map(len, moved)) < 2 * len(LARGE)


@pytest.mark.parametrize("kind", [ListQueueBroker, RedisStreamBroker])
def test_taskiq_reads_only_the_ends_of_large_messages(server, kind):
    broker = kind(server.url, queue_name="shop")

    async def send():
        await broker.startup()
        for _ in range(3):
            labels = {"histostore_sent_at": f"{time.time():.6f}"}
            await AsyncKicker("send", broker, labels).kiq(LARGE)
        await broker.shutdown()

    asyncio.run(send())
    waiting = measure(server, TaskiqBroker(broker), "shop")
    assert (waiting.depth, [*waiting.classes]) == (3, ["send"]) and waiting.oldest_age_seconds > 0
