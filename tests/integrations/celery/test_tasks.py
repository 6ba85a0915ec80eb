"""What is stored about tasks: counts, names, queues, wait and cost."""

import textwrap
import time
from datetime import datetime, timedelta, timezone

import pytest
import redis
from celery import signals
from click.testing import CliRunner
from kombu import Exchange

from histostore.cli.doctor import doctor
from histostore.integrations.celery.messages import stamp
from histostore.integrations.common import SENT_AT
from histostore.storage.schema.tables import JOBS
from tests.integrations.celery.app import MEGABYTE
from tests.integrations.figures import errors_of
from tests.support.brokers import IS_RABBITMQ, only_on_redis
from tests.support.servers import free_port

POOLS = ["prefork", "threads", "solo", "gevent"]


@pytest.mark.parametrize("pool", POOLS)
def test_every_attempt_is_counted_once_and_sent_at_exit_though_instrumented_twice(site, pool):
    calls = [{"ignore": "sp*"}, {}]
    worker = site.start(pool=pool, size=2, calls=calls, HISTOSTORE_FLUSH_INTERVAL="600")
    site.send("never_registered")
    site.send("ok", expires=datetime.now(timezone.utc) - timedelta(hours=1))
    site.send("ok", times=20)
    site.send("ok", times=3, queue="mail", shadow="a display name")
    site.send("nap", 0.16)
    site.send("fail", times=2)
    site.send("flaky", 2)
    site.send("flaky", 9)
    site.send("skip")
    site.send("reject", True)
    site.send("reject", False)
    site.send("spike", 1)
    site.wait_for_ends(37)
    assert worker.stop() == 0

    assert site.counts("celery") == {
        "ok": (20, 0, 0),
        "nap": (1, 0, 0),
        "fail": (0, 2, 0),
        "flaky": (1, 1, 4),
        "skip": (1, 0, 0),
        "reject": (1, 1, 1),
        "never_registered": (0, 1, 0),
    }
    assert site.counts("mail") == {"a display name": (3, 0, 0)}
    # RabbitMQ drops the expired one itself, unless a worker has room.
    assert (site.job("ok").skipped or 0) in ((0, 1) if IS_RABBITMQ else (1,))
    nap = site.job("nap")
    assert nap.total_seconds >= 0.16
    assert sum(nap.histogram[6:]) == 1
    assert nap.mean_wait_seconds is not None
    assert site.restarts() == []
    assert "histostore" not in worker.log.replace("histostore_sent_at", "")


def test_tasks_routed_through_exchanges_are_filed_under_their_queues(site):
    worker = site.start(pool="solo")
    if not IS_RABBITMQ:
        broker = redis.Redis.from_url(site.broker_url)
        site.wait_for("the broadcast queue", lambda: broker.pubsub_numpat() == 2)
    site.send("ok", exchange="news", routing_key="feed.rss.daily", queue="feeds")
    site.send("ok", queue="video", times=2)
    site.send("ok", queue="everyone", declare=[Exchange("everyone", "fanout")], times=3)
    site.wait_for_ends(6)
    worker.stop()

    queues = {each.queue: each.executions for each in site.metrics.queues().queues}
    assert queues == {"feeds": 1, "video": 2, "everyone": 3}


def test_a_result_that_cannot_be_stored_is_a_failure(site):
    worker = site.start(pool="solo", settings={"result_backend": site.env["EVENTS_URL"]})
    site.send("unstorable")
    site.wait_for_ends(1)
    worker.stop()

    assert site.counts() == {"unstorable": (0, 1, 0)}


def test_a_result_backend_that_is_down_hides_no_error_of_a_tasks_own(site):
    backend = f"redis://127.0.0.1:{free_port()}"
    no_retries = {"retry_policy": {"max_retries": 0}}
    settings = {"result_backend": backend, "result_backend_transport_options": no_retries}
    site.start(settings=settings)
    site.send("ok")
    site.send("fail")
    site.wait_for_executions(2)

    errors = {each.job_class: each.error_type for each in site.metrics.errors().errors}
    assert errors == {"ok": "redis.exceptions.ConnectionError", "fail": "ValueError"}
    assert site.counts() == {"ok": (0, 1, 0), "fail": (0, 1, 0)}


def test_wait_runs_from_when_a_task_was_due(site):
    sent_at = time.time()
    site.send("ok")
    site.send("skip", eta=datetime.now(timezone.utc) - timedelta(hours=1))
    site.start(size=2)
    site.wait_for_executions(2)
    for name in ("ok", "skip"):
        assert time.time() - sent_at > site.job(name).mean_wait_seconds > 0.2

    sent_at = time.time()
    site.send("nap", 0, countdown=2)
    site.send("flaky", 1, 2)
    site.wait_for_executions(5)
    not_delay_seconds = time.time() - sent_at - 2
    assert 0 <= site.job("nap").mean_wait_seconds <= not_delay_seconds
    assert 0 <= 2 * site.job("flaky").mean_wait_seconds <= not_delay_seconds

    signals.before_task_publish.disconnect(stamp)
    site.send("fail")
    site.send("burn", 0, countdown=0.1)
    site.send("leak", 0, headers={SENT_AT: 1.0})
    site.wait_for_executions(8)
    assert {site.job(name).mean_wait_seconds for name in ("fail", "burn", "leak")} == {None}
    assert "missing from runs of burn, fail," in CliRunner().invoke(doctor).output.replace(
        "fail, burn", "burn, fail"
    )


@pytest.mark.parametrize("name", ["nap", "late_nap"])
def test_tasks_that_were_prefetched_keep_their_wait_over_a_restart(site, name):
    worker = site.start()
    site.begin("gated")
    site.send(name, 0, times=2)
    worker.wait_for_log(f"Task {name}[", count=2)
    sent_by = time.time()
    worker.process.terminate()
    worker.wait_for_log("Warm shutdown")
    site.events.rpush("gate", 1)
    worker.wait()
    restarted_at = time.time()
    site.start()
    site.wait_for_executions(3)

    assert site.job(name).successes == 2
    assert site.job(name).mean_wait_seconds >= restarted_at - sent_by


def test_a_task_that_is_put_back_has_only_its_first_wait(site):
    site.start()
    site.send("reject", True)
    site.wait_for_executions(2)

    [(_, totals)] = site.metrics._store.snapshot().totals(JOBS)
    assert totals["wait_count"] == 1
    assert "Queue wait" not in CliRunner().invoke(doctor).output


def test_a_shadow_and_the_name_option_name_a_task_however_it_ends(site):
    naming = (
        "instrument(app, name=lambda usual, args, _: f'nap {args[0]}' if usual == 'nap' else None)"
    )
    worker = site.start(calls=[{"ignore": "fail"}], EXTRA_CODE=naming)
    site.send("segfault", shadow="import.csv")
    site.send("nap", 600, time_limit=0.5)
    site.send("fail", shadow="still ignored")
    site.send("nap", 0)
    site.wait_for_executions(3)
    site.wait_for_restarts(2)
    worker.stop()

    assert site.counts() == {"import.csv": (0, 1, 0), "nap 600": (0, 1, 0), "nap 0": (1, 0, 0)}
    assert {each[:2] for each in site.restarts()} == {
        ("crashed", "import.csv"),
        ("timeout", "nap 600"),
    }


def test_a_task_that_is_run_with_a_blank_request_is_not_filed_under_default(site):
    # As celery-batches does it, which does not install beside every Celery.
    batching = textwrap.dedent("""
        from types import SimpleNamespace
        from celery.app.task import Context

        @signals.task_received.connect
        def run_batches(request, **_):
            for args in ([[SimpleNamespace(request_dict=request.request_dict)]], []):
                task = app.tasks["nap"]
                task.request_stack.push(Context())
                signals.task_prerun.send(task, task=task, args=args)
                signals.task_postrun.send(task, task=task, state="SUCCESS", retval=None)
                task.request_stack.pop()
    """)
    site.start(pool="solo", EXTRA_CODE=batching)
    site.send("ok", queue="mail")
    site.wait_for_executions(3)

    assert site.counts("mail") == {"ok": (1, 0, 0), "nap": (1, 0, 0)}
    assert site.counts("(unknown)") == {"nap": (1, 0, 0)}
    assert site.job("nap").mean_wait_seconds is not None


# On RabbitMQ the solo pool reads messages in bulk between tasks, which counts as their growth.
@pytest.mark.parametrize("pool", ["prefork", pytest.param("solo", marks=only_on_redis)])
def test_cost_is_measured_for_each_task_but_the_first(site, pool):
    tracer = textwrap.dedent("""
        spans = []

        @signals.worker_process_init.connect
        def start_tracing(**_):
            signals.task_prerun.connect(lambda **_: spans.append(bytes(100_000)), weak=False)
            signals.task_postrun.connect(lambda **_: spans.clear(), weak=False)
    """)
    worker = site.start(pool=pool, EXTRA_CODE=tracer, HISTOSTORE_HEAP_SAMPLING="0.5")
    site.send("spike", 1)
    site.send("outer")
    site.send("burn", 0.2)
    site.send("nap", 0.2)
    for name, argument in [("leak", 10_000), ("big_result", 5000), ("flaky", 0)]:
        site.send(name, argument, times=100)
    site.send("skip", times=5)
    site.wait_for_ends(310)
    worker.stop()

    assert site.job("spike").mean_cpu_seconds is None
    assert 0.19 <= site.job("burn").mean_cpu_seconds < 0.3
    assert site.job("nap").cpu_share < 0.2
    # The eager task and the track inside `outer` neither reset its peak nor inflate the next one.
    spike_bytes = site.job("outer").peak_memory_bytes - site.job("burn").peak_memory_bytes
    assert spike_bytes == pytest.approx(100 * MEGABYTE, rel=0.15)
    assert "ok" not in site.counts()
    assert site.counts()["part"] == (1, 0, 0)
    assert site.job("leak").heap_growth_bytes == pytest.approx(100 * 10_000, rel=0.35)
    assert site.job("big_result").heap_growth_bytes < 100 * (1000 if pool == "prefork" else 3000)
    assert site.job("flaky").heap_growth_bytes < 100 * 1000
    assert (site.job("skip").heap_growth_bytes or 0) < 200_000  # one traceback is twice that


def test_threads_have_their_own_cpu_and_memory_only_when_alone(site):
    worker = site.start(pool="threads", size=2, HISTOSTORE_SKIP_FIRST_JOB="false")
    site.send("meet", times=2)
    site.wait_for_executions(2)
    site.send("ok")
    site.wait_for_ends(3)
    worker.stop()

    together = site.job("meet")
    assert 0.045 <= together.mean_cpu_seconds < 0.09
    assert (together.peak_memory_bytes, together.heap_growth_bytes) == (None, None)
    assert site.job("ok").peak_memory_bytes > 10 * MEGABYTE


def test_gevent_has_no_cpu_and_its_time_limit_is_one_failure(site):
    worker = site.start(pool="gevent", size=4, HISTOSTORE_SKIP_FIRST_JOB="false")
    site.send("burn", 0.05)
    site.wait_for_executions(1)
    site.send("nap", 600, time_limit=0.3)
    site.wait_for_executions(2)
    worker.stop()

    assert site.counts() == {"burn": (1, 0, 0), "nap": (0, 1, 0)}
    assert site.job("burn").mean_cpu_seconds is None
    assert site.job("burn").peak_memory_bytes > 10 * MEGABYTE
    assert site.restarts() == []


def test_a_retry_that_does_not_raise_is_a_retry(site):
    site.start()
    site.send("retry_quietly")
    site.wait_for_executions(2)

    assert site.counts() == {"retry_quietly": (0, 1, 1)}


def test_a_track_of_another_name_on_a_task_stays_a_class_of_its_own(site):
    site.start(pool="solo")
    site.send("tracked")
    site.wait_for_executions(2)

    assert site.counts("celery") == {"tracked": (1, 0, 0), "an earlier name": (1, 0, 0)}


def test_a_nested_header_as_sentry_adds_does_not_hide_the_wait(site):
    site.start()
    site.send("ok", headers={"headers": {"sentry-trace": "1"}})
    site.wait_for_executions(1)

    assert site.job("ok").mean_wait_seconds is not None


def test_message_protocol_1_has_a_wait_too(site):
    site.producer.conf.task_protocol = 1
    site.start(pool="solo")
    site.send("ok")
    site.wait_for_executions(1)

    assert site.job("ok").mean_wait_seconds is not None


def test_errors_are_the_tasks_own_with_their_ids(site):
    worker = site.start()
    ids = {"segfault": site.send("segfault"), "stuck": site.send("stuck", time_limit=1)}
    ids |= {name: site.send(name) for name in ("fail", "retry_quietly", "retry_loudly")}
    site.wait_for_executions(7)
    worker.stop()

    assert errors_of(site.metrics) == {
        ("fail", "ValueError"): (1, "fail", ids["fail"]),
        ("retry_quietly", "ConnectionRefusedError"): (2, "retry_quietly", ids["retry_quietly"]),
        ("retry_loudly", "KeyError"): (2, "retry_loudly", ids["retry_loudly"]),
        ("segfault", "histostore.errors.WorkerLost"): (1, None, ids["segfault"]),
        ("stuck", "histostore.errors.TimeLimitExceeded"): (1, None, ids["stuck"]),
    }
    assert site.job("fail").slowest[0].worker.startswith(worker.log.split(" ready.")[0].split()[-1])
