"""A Celery worker's status, and the backlog of its queues."""

import os
import signal
import textwrap

import pytest
import redis
from kombu import Exchange, Queue

from tests.integrations.celery.conftest import APP_MODULE
from tests.integrations.harness import WorkerCommand
from tests.support.brokers import IS_RABBITMQ, contents_of, only_on_rabbitmq, only_on_redis
from tests.support.now import functions_of, now_when, queue_in


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])
def test_a_hung_task_shows_its_line_and_those_that_wait_behind_it(site, pool):
    worker = site.start(pool=pool, HISTOSTORE_INSIGHTS="false", HISTOSTORE_RELEASE="v7")
    task_id, pid = site.begin("gated")
    site.send("ok", times=46)
    # Up to four prefetched messages lie unread in the socket of a consumer that is blocked.
    least = 42 if IS_RABBITMQ and pool in ("solo", "gevent") else 46

    report = now_when(
        lambda now: (
            "gated" in functions_of(now.running[0])
            and (queue_in(now, "celery").depth or 0) in range(least, 47)
        ),
        "the backlog",
    )
    [run], [listed], queue = report.running, report.workers, queue_in(report, "celery")
    assert (run.job_class, run.queue, run.job_id, run.pid) == ("gated", "celery", task_id, pid)
    assert run.location.function == "gated" and run.age_seconds > 0.2
    assert (listed.pid, listed.slots, listed.busy, listed.release) == (worker.pid, 1, 1, "v7")
    assert listed.name == run.worker
    assert listed.queues == ("celery", "everyone", "feeds", "mail", "video")
    assert (queue.workers, queue.busy_classes, queue.drain_seconds) == (1, {"gated": 1}, None)
    if not IS_RABBITMQ:
        assert list(queue.waiting_classes) == ["ok"] and queue.oldest_age_seconds is not None

    site.events.rpush("gate", 1)
    site.wait_for_ends(47)
    now_when(lambda now: not now.running and queue_in(now, "celery").depth == 0, "an empty queue")
    assert worker.stop() == 0
    assert site.metrics.now().workers == ()
    assert site.counts() == {"gated": (1, 0, 0), "ok": (46, 0, 0)}
    [backlog] = site.metrics.backlog(queue="celery").queues
    assert max(point.depth for point in backlog.points) >= least
    assert max(point.busy_share or 0 for point in backlog.points) > 0


def test_a_task_that_holds_the_gil_is_listed_and_its_worker_is_alive(site):
    site.start()
    task_id, _ = site.begin("runaway")

    report = now_when(
        lambda now: now.running[0].age_seconds > 3 and now.workers[0].state == "alive", "the run"
    )
    assert [(run.job_id, run.stack) for run in report.running] == [(task_id, None)]


def test_delayed_tasks_are_scheduled_and_rate_limited_ones_wait(site):
    site.start(settings={"task_annotations": {"nap": {"rate_limit": "1/h"}}})
    site.send("ok", times=3, countdown=900)
    site.send("nap", 0, times=3)

    def has_both(now):
        queue = queue_in(now, "celery")
        return (queue.depth, queue.scheduled, [*queue.waiting_classes]) == (2, 3, ["nap"])

    now_when(has_both, "the counts")


def test_a_queue_that_only_a_route_names_and_nobody_consumes_is_measured(site):
    routes = {"reports.*": {"queue": "reports"}, "fax": "unused"}
    for priority in (0, 4, 9):  # first, since RabbitMQ is rarely asked about a missing queue
        site.send("reports.export", queue="reports", priority=priority)
    site.start("-Q", "mail", settings={"task_routes": routes})

    def shows_all(now):
        queues = [queue_in(now, name) for name in ("reports", "unused", "mail")]
        return [(queue.depth, queue.workers) for queue in queues] == [(3, 0), (0, 0), (0, 1)]

    now_when(shows_all, "each queue's depth and workers")


@only_on_redis
def test_measuring_under_a_key_prefix_changes_nothing_in_the_broker(site):
    options = {"global_keyprefix": "shop:", "polling_interval": 0.05}
    site.producer.conf.broker_transport_options = options
    site.send("ok", times=30, queue="mail")
    broker = redis.Redis.from_url(site.broker_url)
    before = contents_of(broker)
    env = {
        **site.env,
        "APP_SETTINGS": '{"broker_transport_options": {"global_keyprefix": "shop:"}}',
    }

    with WorkerCommand(["-m", "histostore", "probe", f"{APP_MODULE}:app"], env) as probe:
        report = now_when(lambda now: queue_in(now, "mail").depth == 30, "the depth")
        assert probe.stop() == 0

    assert report.workers == () and queue_in(report, "mail").waiting_classes == {"ok": 20}
    assert contents_of(broker) == before


@only_on_rabbitmq
def test_measuring_creates_no_queue(site, rabbitmq):
    site.send("ok", times=3, queue="mail")
    before = rabbitmq.queue_names(site.broker_url)

    with WorkerCommand(["-m", "histostore", "probe", f"{APP_MODULE}:app"], site.env):
        report = now_when(lambda now: queue_in(now, "mail").depth == 3, "the depth")

    assert queue_in(report, "mail").oldest_age_seconds is None
    assert rabbitmq.queue_names(site.broker_url) == before == {"mail"}


@only_on_rabbitmq
def test_a_countdown_on_a_quorum_queue_is_filed_under_that_queue(site):
    quorum = textwrap.dedent("""
        arguments = {"x-queue-type": "quorum"}
        mail = Queue("mail", Exchange("post", type="topic"), "mail", queue_arguments=arguments)
        app.conf.update(task_queues=[mail], task_default_queue="mail")
        app.conf.broker_transport_options = {"confirm_publish": True}
    """)
    site.start(EXTRA_CODE=quorum)
    exec(quorum, {"app": site.producer, "Queue": Queue, "Exchange": Exchange})
    for countdown in (1, 2):
        site.send("ok", countdown=countdown, queue="mail")
    site.wait_for_executions(2)

    assert [queue.queue for queue in site.metrics.queues().queues] == ["mail"]


def test_a_killed_worker_goes_silent_with_its_task_and_has_vanished(site):
    worker = site.start()
    task_id, _ = site.begin("gated")
    now_when(lambda now: now.running, "the run")
    os.killpg(worker.pid, signal.SIGKILL)

    report = now_when(lambda now: now.workers[0].state == "silent", "silence")
    assert report.running == () and queue_in(report, "celery").workers == 0
    [vanished] = site.wait_for("it to vanish", lambda: site.metrics.restarts().vanished)
    assert [(run.job_class, run.job_id) for run in vanished.last_running] == [("gated", task_id)]
    assert (site.counts(), site.restarts()) == ({}, [])

    site.start()
    site.wait_for_restarts(1)
    site.wait_for("the crash to explain it", lambda: not site.metrics.restarts().vanished)


def test_an_ignored_task_holds_a_slot_and_is_not_listed(site):
    site.start(size=2, calls=[{"ignore": "gated"}])
    site.begin("gated")
    site.begin("nap", 600)

    def shows_both(now):  # a first stack may be from before the task's own code
        return now.workers[0].busy == 2 and functions_of(now.running[0])[-1:] == ["nap"]

    assert [run.job_class for run in now_when(shows_both, "both").running] == ["nap"]
