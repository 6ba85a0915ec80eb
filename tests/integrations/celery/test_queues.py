"""Celery's waiting tasks that are easy to miss, and why they wait."""

import os
import signal
import time

import pytest
import redis
from celery import signature

from histostore.integrations.celery.broker import CeleryBroker
from histostore.process.queue_sampler import QueueSampler
from histostore.process.runtime import runtime
from tests.integrations.celery.app import create_app
from tests.support.brokers import IS_RABBITMQ, only_on_rabbitmq, only_on_redis
from tests.support.now import now_when, queue_in
from tests.support.servers import free_port


def problem_of(site, kind):
    def found():
        return next((p for p in site.metrics.problems().problems if p.kind == kind), None)

    return site.wait_for(kind, found)


@pytest.fixture
def impatient(site, configure):
    configure(alerts="backlog=2s, no_workers:mial=1s")
    site.metrics = type(site.metrics)()


def sampler_of(app):
    return QueueSampler(runtime().settings, CeleryBroker(app), runtime().add_row)


@only_on_redis
def test_a_queue_that_only_a_caller_names_is_found_and_celerys_own_are_not(site, impatient):
    site.start("--task-events")
    site.producer.control.ping(timeout=0.1)
    broker = redis.Redis.from_url(site.broker_url)
    for exchange, queue in (("reply.celery.pidbox", "a.reply.celery.pidbox"), ("celeryev", "ev")):
        broker.sadd(f"_kombu.binding.{exchange}", f"key\x06\x16\x06\x16{queue}")
        broker.lpush(queue, "{}")
    broker.sadd("_kombu.binding.former", "former\x06\x16\x06\x16former")
    site.send("ok", times=30, queue="mial")

    report = now_when(lambda now: queue_in(now, "mial").depth == 30, "the misspelt queue")
    served = {"celery", "everyone", "feeds", "mail", "video"}
    assert {queue.queue for queue in report.queues} == {"mial", *served}
    assert problem_of(site, "no_workers").subject == "mial"
    broker.delete("mial")
    now_when(lambda now: queue_in(now, "mial").depth == 0, "the purge")


def test_a_killed_workers_tasks_are_stranded_until_the_broker_hands_them_out(site, impatient):
    worker = site.start("--prefetch-multiplier=40")
    site.begin("gated")
    site.send("ok", times=24)
    for count in range(25, 31):
        site.send("ok", countdown=900)
        worker.wait_for_log("Task ok[", count)

    def has_told_of_all():
        # Its own status, since a queue's figures do not tell which delayed tasks a worker holds.
        statuses = site.metrics._store.live.workers(silent_from=0)
        return [each.held.get("celery", [])[:2] for each in statuses] == [[24, 6]]

    site.wait_for("the prefetch", has_told_of_all)
    name = now_when(lambda now: queue_in(now, "celery").stranded == 0, "a reading").workers[0].name
    os.killpg(worker.pid, signal.SIGKILL)
    report = now_when(lambda now: now.workers[0].state == "silent", "silence")
    assert queue_in(report, "celery").stranded == (0 if IS_RABBITMQ else 30)
    if IS_RABBITMQ:
        return

    site.start()
    now_when(lambda now: queue_in(now, "celery").depth == 0, "a new reading")
    found = problem_of(site, "backlog")
    assert "30 jobs are stranded" in found.text and found.evidence.worker == name

    with site.producer.connection() as connection:
        channel = connection.default_channel
        for tag in channel.client.zrange(channel.unacked_index_key, 0, -1):
            channel.qos.restore_by_tag(tag)  # as at the end of the visibility timeout
    now_when(lambda now: queue_in(now, "celery").stranded == 0, "their return")


def test_a_backlog_behind_a_rate_limit_names_it(site, impatient):
    site.start(settings={"task_annotations": {"nap": {"rate_limit": "1/h"}}})
    site.send("nap", 0, times=6)
    site.send("ok", times=3)

    text = problem_of(site, "backlog").text
    assert text.endswith("slots are free, but the rate limit on nap (1/h) holds back 4")


def test_a_backlog_in_a_hung_workers_prefetch_names_that_worker(site, impatient):
    site.start("--prefetch-multiplier=8")
    site.begin("gated")
    site.send("ok", times=8)
    hung = now_when(lambda now: queue_in(now, "celery").holders[0].jobs == 8, "them").workers[0]
    site.start(size=2)
    site.begin("nap", 600)
    now_when(lambda now: queue_in(now, "celery").busy == 2, "both workers")

    found = problem_of(site, "backlog")
    assert f"; {hung.name} has prefetched 8, and has been running gated for" in found.text
    assert found.evidence.worker == hung.name


def test_measuring_follows_a_failover_list(site):
    site.send("ok", times=3)
    scheme = site.broker_url.partition(":")[0]
    app = create_app(f"{scheme}://127.0.0.1:{free_port()};{site.broker_url}")
    assert CeleryBroker(app).measure(["celery"])["celery"].depth == 3


@only_on_redis
@pytest.mark.parametrize("protocol", [1, 2])
def test_tasks_that_are_due_later_are_not_waiting(site, protocol):
    app = create_app(site.broker_url)
    app.conf.task_protocol = protocol
    for countdown in (3600, 3600, 3600, None):
        app.send_task("ok", kwargs={"task": "other", "eta": None}, countdown=countdown)

    waiting = CeleryBroker(app).measure(["celery"])["celery"]
    assert (waiting.depth, waiting.scheduled, waiting.classes) == (1, 3, {"ok": 1})


@only_on_redis
def test_measuring_large_tasks_moves_few_bytes(site):
    site.send("ok", "x" * 3_000_000, times=5)
    broker = redis.Redis.from_url(site.broker_url)
    before = broker.info("stats")["total_net_output_bytes"]

    waiting = CeleryBroker(site.producer).measure(["celery"])["celery"]
    assert broker.info("stats")["total_net_output_bytes"] - before < 50_000
    assert (waiting.depth, [*waiting.classes]) == (5, ["ok"]) and waiting.oldest_age_seconds > 0


@only_on_rabbitmq
def test_a_missing_queue_is_asked_for_rarely_by_all_workers_together(site, configure, monkeypatch):
    configure(sample_interval=0.1)
    asked, measure = [], CeleryBroker.measure
    monkeypatch.setattr(CeleryBroker, "measure", lambda b, q: asked.extend(q) or measure(b, q))
    site.send("ok", queue="mail")

    def measure_anew():
        sampler_of(site.producer).sample()
        return asked.count("mail") >= 3

    site.wait_for("three readings", measure_anew)
    assert asked.count("video") == 1 and queue_in(site.metrics.now(), "video").depth == 0


@only_on_redis
def test_one_queue_name_under_two_key_prefixes_is_a_warning(site):
    for prefix in ("shop:", "blog:"):
        assert site.metrics.now().warnings == ()
        app = create_app(site.broker_url)
        app.conf.broker_transport_options = {"global_keyprefix": prefix}
        sampler_of(app).sample()

    warning = site.metrics.now().warnings[0]
    assert "global_keyprefix 'blog:' and Celery with global_keyprefix 'shop:'" in warning


def test_sending_to_a_queue_does_not_make_a_worker_its_consumer(site):
    code = "@app.task(name='forward')\ndef forward(): app.send_task('ok', queue='nowhere')"
    site.send("ok", queue="nowhere")  # or RabbitMQ may be asked just before the queue exists
    site.start(pool="threads", EXTRA_CODE=code)
    site.send("forward")
    site.wait_for_executions(1)
    sent_at = time.time()

    def is_current(now):
        return now.workers[0].seen_at.timestamp() > sent_at and queue_in(now, "nowhere").depth

    assert queue_in(now_when(is_current, "the queue"), "nowhere").workers == 0


@pytest.mark.parametrize(
    ("options", "pool", "slots"), [([], "gevent", 50), (["--autoscale=4,0"], "prefork", 4)]
)
def test_slots_are_what_a_pool_can_grow_to(site, options, pool, slots):
    site.start(*options, pool=pool, size=50)
    assert now_when(lambda now: now.workers, "the worker").workers[0].slots == slots


def test_an_error_handler_has_its_own_time_and_its_own_error(site):
    site.start()
    site.send("fail", link_error=signature("report_failure"))
    site.wait_for_executions(1)  # the task has ended, while its handler waits at the gate
    site.events.rpush("gate", 1)
    site.wait_for_executions(2)

    errors = {each.job_class: each.error_type for each in site.metrics.errors().errors}
    assert errors == {"fail": "ValueError", "report_failure": "ConnectionError"}
    assert site.counts() == {"fail": (0, 1, 0), "report_failure": (0, 1, 0)}
    assert site.job("report_failure").failed_seconds >= 0.1
