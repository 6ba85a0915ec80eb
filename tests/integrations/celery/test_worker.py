"""The worker as a whole: its fleet figures, its ends, its release, and faults in our own code."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from celery import Celery

import histostore
from histostore.integrations.celery import instrument
from tests.conftest import PROJECT_ROOT
from tests.faults.test_outages import out_of_memory
from tests.integrations.celery.app import MEGABYTE
from tests.integrations.figures import documented
from tests.support.now import now_when, queue_in

ENDS = {
    "cold": lambda site, worker: worker.process.send_signal(signal.SIGQUIT),
    "whole group": lambda site, worker: os.killpg(worker.pid, signal.SIGTERM),
}


@pytest.mark.parametrize("task", ["nap", "late_nap"])
@pytest.mark.parametrize("end", ENDS)
def test_a_shutdown_that_cuts_a_task_off_is_one_failure_no_restart_and_loses_nothing(
    site, end, task
):
    worker = site.start(size=2, HISTOSTORE_FLUSH_INTERVAL="600")
    site.send("ok", times=10)
    site.wait_for_ends(10)
    site.begin(task, 600)
    site.wait_for("the task to be active", lambda: any(active_tasks(site)))
    ENDS[end](site, worker)
    worker.wait()

    assert site.counts() == {"ok": (10, 0, 0), task: (0, 1, 0)}
    assert site.restarts() == []
    assert list(Path(site.env["TMPDIR"]).glob("histostore*")) == []


def active_tasks(site):
    return (site.producer.control.inspect(limit=1).active() or {}).values()


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_task_that_ends_during_a_warm_shutdown_is_counted(site, pool):
    worker = site.start(pool=pool, HISTOSTORE_FLUSH_INTERVAL="600")
    site.begin("gated")
    site.control().shutdown()
    worker.wait_for_log("Got shutdown from remote")
    site.events.rpush("gate", 1)
    worker.wait()

    assert site.counts() == {"gated": (1, 0, 0)}
    assert site.restarts() == []


@pytest.mark.parametrize(("pool", "end"), [("solo", signal.SIGHUP), ("threads", signal.SIGQUIT)])
def test_the_main_process_sends_its_runs_however_it_is_asked_to_end(site, pool, end):
    worker = site.start(pool=pool, HISTOSTORE_FLUSH_INTERVAL="600")
    site.send("ok", times=3)
    site.wait_for_ends(3)
    worker.process.send_signal(end)
    site.wait_for_executions(3)

    assert site.counts() == {"ok": (3, 0, 0)}
    assert site.restarts() == []


@pytest.mark.parametrize(("pool", "processes"), [("prefork", 2), ("threads", 1), ("gevent", 1)])
def test_an_idle_worker_reports_its_processes(site, pool, processes):
    worker = site.start(pool=pool, size=2, calls=[{"supervisor": "shop"}])
    point = site.wait_for("a sample", site.fleet_points)["shop"]

    assert round(point.workers) == processes
    assert point.memory_bytes > processes * 20 * MEGABYTE
    assert point.cpu_cores is not None
    if pool == "prefork":
        children_bytes = sum(child.memory_info().rss for child in worker.children())
        assert point.memory_bytes == pytest.approx(children_bytes, rel=0.3)
        assert point.supervisor_memory_bytes > 20 * MEGABYTE


def test_the_default_name_holds_nothing_of_the_host_or_the_node(site):
    site.start(pool="solo", settings={"worker_direct": True})

    assert list(site.wait_for("a sample", site.fleet_points)) == [
        "celery:celery,everyone,feeds,mail,video"
    ]


def test_a_release_is_marked_once_and_not_by_a_worker_that_restarts(site):
    for release in ("v1", "v1", "v2"):
        worker = site.start(HISTOSTORE_RELEASE=release)
        site.begin("ok")
        worker.stop()

    assert [deploy.label for deploy in site.metrics.deploys().deploys] == ["v1", "v2"]


def test_spawned_children_are_instrumented_too(site):
    # What the setting does in Celery 5.7, for the versions that lack it.
    spawn = textwrap.dedent("""
        import billiard
        billiard.set_start_method("spawn", force=True)
        os.environ["FORKED_BY_MULTIPROCESSING"] = "1"
    """)
    worker = site.start(
        "--max-tasks-per-child=1",
        calls=[{"ignore": "skip"}],
        settings={"worker_pool_start_method": "spawn"},
        EXTRA_CODE=spawn,
    )
    site.send("skip")
    site.send("burn", 0.05)
    site.wait_for_restarts(2)
    worker.stop()

    assert site.counts() == {"burn": (1, 0, 0)}
    assert site.job("burn").mean_cpu_seconds >= 0.045
    assert site.restarts() == [("max_jobs", None, None)] * 2


def test_a_fault_in_a_hook_is_logged_once_and_the_tasks_go_on(site):
    fault = "from histostore.integrations.celery import tasks; tasks.facts_of = None"
    worker = site.start(EXTRA_CODE=fault)
    site.send("ok", times=5)
    worker.wait_for_log("succeeded", count=5)

    assert worker.stop() == 0
    assert worker.log.count("figures may be missing") == 1
    assert "Signal handler" not in worker.log


def test_a_missing_private_attribute_costs_only_its_own_figure(site):
    hide_reaper = textwrap.dedent("""
        from billiard.pool import Pool
        reap = Pool._join_exited_workers
        def only_for_billiard(pool):
            if "histostore" in sys._getframe(1).f_globals["__name__"]:
                raise AttributeError("_join_exited_workers")
            return reap.__get__(pool)
        Pool._join_exited_workers = property(only_for_billiard)
    """)
    worker = site.start("--max-tasks-per-child=2", EXTRA_CODE=hide_reaper)
    site.send("segfault")
    site.send("ok", times=2)
    site.wait_for_ends(2)
    site.wait_for("a sample", site.fleet_points)
    worker.stop()

    assert worker.log.count("does not support celery") == 1
    assert site.counts() == {"segfault": (0, 1, 0), "ok": (2, 0, 0)}
    assert site.restarts()[0] == ("crashed", "segfault", None)


@pytest.mark.parametrize("outlasts_worker", [False, True])
def test_children_that_are_recycled_while_the_store_refuses_lose_nothing(
    site, server, namespace, outlasts_worker
):
    metrics = histostore.Metrics(server.url, namespace=namespace)
    with out_of_memory(server, None):
        worker = site.start("--max-tasks-per-child=2", HISTOSTORE_URL=server.url)
        site.send("ok", times=10)
        worker.wait_for_log("succeeded", count=10)
        if outlasts_worker:
            assert worker.stop() == 0
    if outlasts_worker:
        worker = site.start(HISTOSTORE_URL=server.url)
    site.wait_for("the runs", lambda: metrics.job("ok").successes >= 10)
    assert worker.stop() == 0

    assert (metrics.job("ok").successes, metrics.jobs().warnings) == (10, ())
    assert "may be lost" not in worker.log
    assert list(Path(site.env["TMPDIR"]).glob("histostore*")) == []


@pytest.mark.parametrize(
    "switch",
    [
        {"HISTOSTORE_ENABLED": "false"},
        {"calls": [], "EXTRA_CODE": "instrument(Celery('other', set_as_current=False))"},
    ],
    ids=["disabled", "another app"],
)
def test_a_worker_that_is_not_to_record_stores_nothing(site, switch):
    worker = site.start(HISTOSTORE_RELEASE="v1", **switch)
    site.send("sets_outcome")
    worker.wait_for_log("succeeded")
    worker.stop()

    assert (site.counts(), site.fleet_points(), site.metrics.deploys().deploys) == ({}, {}, ())


def test_a_producer_starts_no_thread_and_imports_nothing_heavy(site):
    script = textwrap.dedent("""
        import sys, threading
        from tests.integrations.celery.app import app, instrument, ok
        instrument(app)
        ok.delay()
        ok.apply()
        print(threading.active_count(), *{"numpy", "flask", "plotly", "rich"} & set(sys.modules))
    """)
    assert subprocess.check_output([sys.executable, "-c", script], env=site.env).split() == [b"1"]
    with site.producer.connection() as connection:
        assert "histostore_sent_at" in connection.default_channel.basic_get("celery").headers
    assert site.counts() == {}


def test_wrong_arguments_are_refused_at_the_call():
    app = Celery(set_as_current=False)
    with pytest.raises(TypeError, match="Celery app"):
        instrument("shop.celery")
    with pytest.raises(ValueError, match="supervisor"):
        instrument(app, supervisor="")
    with pytest.raises(TypeError, match="name patterns"):
        instrument(app, ignore=[print])


@pytest.mark.parametrize("app", ["shop", "recorded"])
def test_the_examples_in_the_docs_run(site, tmp_path, app):
    page = (PROJECT_ROOT / "docs" / "celery.rst").read_text()
    example = re.search(r"code-block:: python\n\n((?:   .*\n|\n)+)", page)[1]
    example = example if app == "shop" else example.replace("   instrument(app)\n", "")
    (tmp_path / "shop.py").write_text(textwrap.dedent(example))
    (tmp_path / "recorded.py").write_text(documented("celery.rst", "celery-wrapper"))
    path = os.pathsep.join([str(tmp_path), site.env["PYTHONPATH"]])
    site.start(app=app, PYTHONPATH=path, CELERY_BROKER_URL=site.broker_url)
    site.send("shop.send_receipt", 7)
    site.wait_for_executions(1)

    assert site.counts() == {"shop.send_receipt": (1, 0, 0)}


def test_declared_errors_and_retries_that_no_error_caused_are_expected(site):
    site.start(pool="solo")
    for name, *arguments in ("declined",), ("fail",), ("flaky", 1), ("retry_loudly",):
        site.send(name, *arguments)
    site.wait_for_executions(6)

    jobs = site.metrics.jobs().jobs
    expected = {job.job_class: (job.expected_failures, job.expected_retries) for job in jobs}
    assert expected == {"declined": (1, 0), "fail": (0, 0), "flaky": (0, 1), "retry_loudly": (0, 0)}


def test_children_with_no_journal_are_not_taken_for_idle_and_their_tasks_count(site):
    no_room = "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    site.start(size=2, EXTRA_CODE=no_room, HISTOSTORE_INSIGHTS="false")
    site.send("segfault")
    site.wait_for_restarts(1)
    site.begin("gated")
    now = now_when(lambda now: now.workers[0].busy is None, "the worker to admit it")
    assert queue_in(now, "celery").busy is None and "not known" in now.warnings[0]
    site.events.rpush("gate", 1)
    site.wait_for_executions(2)

    assert site.counts() == {"segfault": (0, 1, 0), "gated": (1, 0, 0)}
