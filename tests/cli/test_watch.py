import os
import subprocess
import sys

import pytest
import redis

import histostore
from tests.cli.support import error_line
from tests.integrations.harness import WorkerCommand
from tests.support.waiting import wait_until

WORKER = """
import time, histostore
ballast = b"x" * 60_000_000
with histostore.track("endless", queue="a"):
    print("working")
    time.sleep(600)
"""
SUPERVISOR = f"""
import subprocess, sys
while True:
    subprocess.run([sys.executable, "-c", {WORKER!r}])
"""


def watch(pid, env):
    arguments = ["--pid", pid, "--supervisor", "custom", "--queues", "a, b"]
    return WorkerCommand(["-m", "histostore", "watch", *arguments], env)


@pytest.fixture
def insights_env(worker_env):
    return worker_env | {"HISTOSTORE_INSIGHTS": "true"}


def test_it_reports_the_memory_and_the_restarts_of_another_process(configure, insights_env):
    configure(insights=True)
    metrics = histostore.Metrics()
    with (
        WorkerCommand(["-c", SUPERVISOR], insights_env) as supervisor,
        watch(supervisor.pid, insights_env) as watcher,
    ):
        supervisor.wait_for_log("working")
        wait_until(
            lambda: any((p.memory_bytes or 0) > 60e6 for p in metrics.fleet(period="5m").points),
            "the worker's memory",
            timeout=90,
        )
        supervisor.children()[0].kill()
        (restart,) = wait_until(lambda: metrics.restarts().recent, "the restart", timeout=90)
        assert watcher.stop() == 0
    assert (restart.supervisor, restart.queue_group) == ("custom", "a,b")
    assert (restart.reason, restart.job_class) == ("crashed", "endless")


def test_it_ends_with_the_supervisor(insights_env):
    with (
        WorkerCommand(["-c", "import time; time.sleep(600)"], insights_env) as supervisor,
        watch(supervisor.pid, insights_env) as watcher,
    ):
        watcher.wait_for_log("Watching")
        supervisor.process.kill()
        assert watcher.wait() == 0
        assert "has ended" in watcher.log


def test_with_insights_off_it_says_so_and_writes_nothing(worker_env, redis_url, namespace):
    with watch(os.getpid(), worker_env) as watcher:
        watcher.wait_for_log("Watching")
        assert "HISTOSTORE_INSIGHTS=true" in watcher.log
        assert watcher.stop() == 0
    with redis.Redis.from_url(redis_url) as client:
        assert client.keys(f"{namespace}*") == []


def test_a_pid_that_is_not_there_is_one_line(cli):
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        pass
    assert f"no process {gone.pid}" in error_line(cli("watch", "--pid", gone.pid, "--supervisor=x"))
