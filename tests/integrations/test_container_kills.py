"""A worker is killed with all its processes, and the next starts in a new pid namespace."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import dramatiq.brokers.redis
import psutil
import pytest
import rq
from celery import Celery

import histostore
from tests.support.now import now_when
from tests.support.programs import run_program
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

APP = """
import os, time, redis, celery, dramatiq, dramatiq.brokers.redis
from histostore.integrations.celery import instrument
from histostore.integrations.dramatiq import instrument as instrument_broker

URL = os.environ["BROKER_URL"]

def hog():
    redis.Redis.from_url(URL).incr("started")
    time.sleep(600)

app = celery.Celery(broker=URL)
app.task(name="jobs.hog")(hog)
instrument(app)
broker = dramatiq.brokers.redis.RedisBroker(url=URL)
instrument_broker(broker)
dramatiq.actor(hog, actor_name="jobs.hog", broker=broker)
"""
COMMANDS = {
    "celery": "celery -A jobs worker -c2 --prefetch-multiplier=1 --without-mingle",
    "rq": "rq.cli worker -w histostore.integrations.rq.Worker --url {url}",
    "dramatiq": "dramatiq jobs:broker --processes 1 --threads 2",
}
JOBS_AT_ONCE = {"celery": 2, "rq": 1, "dramatiq": 2}


def send(framework, broker):
    if framework == "celery":
        with Celery(broker=broker.url, set_as_current=False) as app:
            app.send_task("jobs.hog")
    elif framework == "rq":
        rq.Queue(connection=broker.client).enqueue("jobs.hog")
    else:
        message = dramatiq.Message("default", "jobs.hog", (), {}, {})
        dramatiq.brokers.redis.RedisBroker(url=broker.url).enqueue(message)


@contextmanager
def container(command, env, folder):
    """Leaving the block kills process 1 of the namespace, and so the kernel kills the rest."""
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    with subprocess.Popen([*unshare, sys.executable, "-m", *command], env=env, cwd=folder) as outer:
        [first] = wait_until(psutil.Process(outer.pid).children, "the namespace's first process")
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.kill(first.pid, signal.SIGKILL)


@pytest.mark.parametrize("framework", COMMANDS)
def test_the_next_container_records_one_crash_and_a_failure_for_each_job(
    framework, worker_env, configure, tmp_path
):
    configure(insights=True)
    metrics, jobs = histostore.Metrics(), JOBS_AT_ONCE[framework]
    (tmp_path / "jobs.py").write_text(APP)
    shared = Path(worker_env["TMPDIR"])

    def journals():
        return {path for path in shared.iterdir() if "-journal-" in path.name}

    def wait_for_flushes(worker_count):
        """Wait until that many workers have sent all that they hold now."""
        since = metrics.now().at
        now_when(lambda now: sum(w.seen_at > since for w in now.workers) == worker_count, "flushes")

    with RedisServer() as broker:
        command = COMMANDS[framework].format(url=broker.url).split()
        env = worker_env | {"BROKER_URL": broker.url}
        env |= {"HISTOSTORE_INSIGHTS": "true", "C_FORCE_ROOT": "1"}
        # Dramatiq 1 has a Prometheus exporter on by default, at a fixed port on every interface.
        env |= {"dramatiq_prom_host": "127.0.0.1", "dramatiq_prom_port": "0"}
        with container(command, env, tmp_path):
            for _ in range(jobs):
                send(framework, broker)
            wait_until(lambda: broker.client.get("started") == b"%d" % jobs, "jobs", timeout=120)
            wait_for_flushes(1)
            killed = journals()
            # A process of another pid namespace must not take it for dead.
            run_program("import histostore; assert histostore.flush(30)", env)
            assert killed <= journals()
        with container(command, env, tmp_path), container(command, env, tmp_path):
            wait_for_flushes(2)
            wait_until(lambda: not killed & journals(), "the journals to be collected", timeout=120)
            wait_for_flushes(2)
            histostore.record("so that the flush folds the inbox", 0)
            assert histostore.flush(60)
            # Read here, since either of these two would record the other's end.
            crashes, failures = metrics.restarts().recent, metrics.job("jobs.hog").failures

    assert [(crash.reason, crash.job_class) for crash in crashes] == [("crashed", "jobs.hog")]
    assert failures == jobs
