"""Why prefork children end, and what becomes of their tasks."""

import signal
import textwrap

import redis

from histostore.storage.schema.tables import JOBS
from tests.integrations.celery.app import MEGABYTE
from tests.support.brokers import only_on_redis

LIMIT_MEGABYTES = 200
MEMORY_LIMIT = f"--max-memory-per-child={LIMIT_MEGABYTES * 1024}"


def test_the_memory_limit_still_fires_and_is_told_from_the_task_limit(site):
    worker = site.start(MEMORY_LIMIT, "--max-tasks-per-child=3", "--queues=mail,celery")
    site.send("ok")
    site.send("spike", LIMIT_MEGABYTES)
    site.send("ok", times=4)
    site.wait_for_ends(6)
    site.wait_for_restarts(2)
    worker.stop()

    assert site.restarts() == [("memory", "spike", None), ("max_jobs", None, None)]
    assert site.counts() == {"ok": (5, 0, 0), "spike": (1, 0, 0)}
    assert site.job("spike").peak_memory_bytes > LIMIT_MEGABYTES * MEGABYTE
    labels = {(each.supervisor, each.queue_group) for each in site.metrics.restarts().counts}
    assert labels == {("celery:celery,mail", "celery,mail")}


def test_a_peak_from_before_a_task_still_trips_the_memory_limit(site):
    spike_at_start = textwrap.dedent(f"""
        @signals.worker_process_init.connect
        def warm_up(**_):
            hold_memory({LIMIT_MEGABYTES})
    """)
    worker = site.start(MEMORY_LIMIT, EXTRA_CODE=spike_at_start, HISTOSTORE_SKIP_FIRST_JOB="false")
    site.send("ok")
    site.wait_for_restarts(1)
    worker.stop()

    assert site.restarts() == [("memory", None, None)]


def test_one_task_per_child_keeps_cost_and_the_last_child_is_no_restart(site):
    worker = site.start("--max-tasks-per-child=1", HISTOSTORE_FLUSH_INTERVAL="600")
    site.send("burn", 0.05, times=2)
    site.wait_for_ends(2)
    site.begin("gated")
    worker.process.terminate()
    worker.wait_for_log("Warm shutdown")
    site.wait_for("the worker to stop consuming", lambda: not site.producer.control.ping(timeout=1))
    site.events.rpush("gate", 1)
    worker.wait()

    assert site.counts() == {"burn": (2, 0, 0), "gated": (1, 0, 0)}
    assert site.job("burn").mean_cpu_seconds >= 0.045
    assert site.job("burn").peak_memory_bytes > 10 * MEGABYTE
    assert site.restarts() == [("max_jobs", None, None)] * 2


def test_a_hard_time_limit_is_one_failure_and_a_timeout_and_a_soft_one_no_restart(site):
    worker = site.start()
    site.send("nap", 600, time_limit=1)
    site.wait_for_restarts(1)
    site.send("stuck", time_limit=1, queue="mail")
    site.wait_for_restarts(2)
    site.send("burn", 600, soft_time_limit=0.5)
    site.wait_for_executions(3)
    worker.stop()

    assert site.counts("celery") == {"nap": (0, 1, 0), "burn": (0, 1, 0)}
    assert site.counts("mail") == {"stuck": (0, 1, 0)}
    assert site.job("stuck").mean_wait_seconds is not None
    assert site.restarts() == [("timeout", "nap", None), ("timeout", "stuck", None)]


def test_a_child_that_dies_is_a_crash_with_its_task_and_one_failure(site):
    worker = site.start(calls=[{"ignore": ["vanish"]}])
    for crashes, signal_number in enumerate([signal.SIGKILL, signal.SIGTERM], start=1):
        _, pid = site.begin("nap", 600)
        site.kill(worker, pid, signal_number)
        site.wait_for_restarts(crashes)
    for crashes, name in enumerate(["segfault", "vanish", "leave"], start=3):
        site.send(name)
        site.wait_for_restarts(crashes)
    _, pid = site.begin("ok")
    worker.wait_for_log("succeeded")
    site.wait_for_executions(5)
    site.kill(worker, pid, signal.SIGKILL)
    site.wait_for_restarts(6)
    worker.stop()

    assert site.restarts() == [
        ("crashed", "nap", "SIGKILL"),
        ("crashed", "nap", "SIGTERM"),
        ("crashed", "segfault", "SIGSEGV"),
        ("crashed", "vanish", None),
        ("crashed", "leave", None),
        ("crashed", None, "SIGKILL"),
    ]
    assert site.counts() == {
        "nap": (0, 2, 0),
        "segfault": (0, 1, 0),
        "leave": (0, 1, 0),
        "ok": (1, 0, 0),
    }
    assert site.metrics.restarts().recent[-1].memory_bytes > 10 * MEGABYTE


def test_with_insights_off_a_killed_task_that_is_put_back_is_one_failure_and_a_crash(site):
    worker = site.start(HISTOSTORE_INSIGHTS="false")
    site.send("die_once")
    site.wait_for_executions(2)
    site.send("cancelled")
    site.wait_for_executions(3)
    worker.stop()

    assert site.counts() == {"die_once": (1, 1, 0), "cancelled": (0, 1, 0)}
    totals = dict(site.metrics._store.snapshot().totals(JOBS))
    assert totals["die_once", "celery"]["wait_count"] == 1  # none for the second delivery
    assert site.job("die_once").mean_cpu_seconds is None
    assert site.restarts()[0] == ("crashed", "die_once", "SIGKILL")
    assert site.fleet_points() == {}


def test_children_that_are_killed_again_and_again_lose_no_finished_task(site):
    worker = site.start(size=4, HISTOSTORE_INSIGHTS="false", HISTOSTORE_FLUSH_INTERVAL="5")
    for _ in range(10):
        site.send("ok", times=99)
        site.send("segfault")
    site.wait_for_executions(1000)
    site.wait_for_restarts(10)
    worker.stop()

    assert site.counts() == {"ok": (990, 0, 0), "segfault": (0, 10, 0)}
    assert site.restarts() == [("crashed", "segfault", "SIGSEGV")] * 10
    texts = {each.kind: each.text for each in site.metrics.problems().problems}
    assert texts["crashing"].endswith("segfault")


@only_on_redis
def test_crashes_are_still_seen_after_the_broker_has_reconnected(site):
    worker = site.start()
    broker = redis.Redis.from_url(site.broker_url)

    def cut_until_it_notices():
        # A connection that is cut between two commands is replaced without Celery's knowing.
        if "Connection to broker lost" in worker.log:
            return True
        for client in broker.client_list():
            if client["cmd"] == "brpop":
                broker.client_kill_filter(_id=client["id"])

    site.wait_for("the worker to lose its connection", cut_until_it_notices)
    worker.wait_for_log("Connected to redis", count=2)
    site.send("segfault")
    site.wait_for_restarts(1)

    assert site.restarts() == [("crashed", "segfault", "SIGSEGV")]


def test_scaling_down_revoking_and_restarting_the_pool_are_no_restarts(site):
    worker = site.start(size=2)
    site.control().pool_shrink(1)
    site.wait_for("one child to go", lambda: len(worker.children()) == 1)

    task_id, revoked_pid = site.begin("nap", 600)
    site.control().revoke(task_id, terminate=True)
    site.wait_for_executions(1)
    _, restarted_pid = site.begin("ok")
    site.control().pool_restart()
    old_pids = {revoked_pid, restarted_pid}
    site.wait_for("a new child", lambda: {child.pid for child in worker.children()} - old_pids)
    worker.stop()

    assert site.counts() == {"nap": (0, 1, 0), "ok": (1, 0, 0)}
    assert site.restarts() == []


@only_on_redis  # RabbitMQ gets the solo pool's ack only after the task, and so delivers it again
def test_a_killed_solo_worker_is_recorded_by_its_replacement(site):
    worker = site.start(pool="solo")
    site.begin("nap", 600)
    worker.stop(signal.SIGKILL)
    site.start(pool="solo").stop()

    assert [restart[:2] for restart in site.restarts()] == [("crashed", "nap")]
    assert site.counts() == {"nap": (0, 1, 0)}
