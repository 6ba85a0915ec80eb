import contextlib
import json
import os
import uuid

import pytest
import redis
from celery import signals

import histostore
from histostore.integrations.celery import instrument
from histostore.integrations.celery.messages import stamp
from tests.integrations.celery.app import create_app
from tests.integrations.harness import DEADLINE_SECONDS, WorkerCommand
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

APP_MODULE = "tests.integrations.celery.app"
QUIET = ["--without-mingle", "--without-gossip", "--without-heartbeat", "--loglevel=INFO"]


class Site:
    """A broker, a producer and the workers that a test starts."""

    def __init__(self, broker_url, events_url, env, workers):
        self.env = {**env, "BROKER_URL": broker_url, "EVENTS_URL": events_url}
        self.broker_url = broker_url
        self.events = redis.Redis.from_url(events_url)
        self.producer = create_app(broker_url)
        self.metrics = histostore.Metrics()
        self._workers = workers
        instrument(self.producer)

    def start(
        self, *options, pool="prefork", size=1, calls=({},), settings=None, app=APP_MODULE, **env
    ):
        node = f"--hostname={uuid.uuid4().hex}@%h"
        command = ["-m", "celery", "-A", app, "worker", f"--pool={pool}", f"--concurrency={size}"]
        env = {
            **self.env,
            "HISTOSTORE_INSIGHTS": "true",
            "INSTRUMENT_CALLS": json.dumps(calls),
            "APP_SETTINGS": json.dumps(settings or {}),
            **env,
        }
        worker = self._workers.enter_context(WorkerCommand([*command, node, *QUIET, *options], env))
        worker.wait_for_log(" ready.")
        return worker

    def send(self, name, *arguments, times=1, **options):
        for _ in range(times):
            result = self.producer.send_task(name, arguments, **options)
        return result.id

    def wait_for(self, what, predicate):
        return wait_until(predicate, what, timeout=DEADLINE_SECONDS)

    def control(self):
        """A worker says that it is ready, and may start a task, before it listens for commands."""
        self.wait_for("a worker to take commands", lambda: self.producer.control.ping(limit=1))
        return self.producer.control

    def wait_for_ends(self, count):
        """Wait on the app's own word that tasks have ended, which needs no flush."""
        self.wait_for(f"{count} tasks to end", lambda: self.events.llen("ended") >= count)

    def begin(self, name, *arguments, **options):
        """Send a task, and return its id and the pid that has started it."""
        before = self.events.llen("started")
        task_id = self.send(name, *arguments, **options)
        pid = self.wait_for(f"{name} to start", lambda: self.events.lindex("started", before))
        return task_id, int(pid)

    def kill(self, worker, pid, signal_number):
        assert pid in [child.pid for child in worker.children()]
        os.kill(pid, signal_number)

    def job(self, name):
        return self.metrics.job(name)

    def counts(self, queue=None):
        """Successes, failures and retries of each task."""
        jobs = self.metrics.jobs(queue=queue).jobs
        return {job.job_class: (job.successes, job.failures, job.retries) for job in jobs}

    def wait_for_executions(self, count):
        self.wait_for(f"{count} executions", lambda: sum(map(sum, self.counts().values())) >= count)

    def restarts(self):
        """Reason, task and signal of each restart, oldest first."""
        recent = self.metrics.restarts().recent
        return [(each.reason, each.job_class, each.signal) for each in reversed(recent)]

    def wait_for_restarts(self, count):
        self.wait_for(f"{count} restarts", lambda: len(self.restarts()) >= count)

    def fleet_points(self):
        """The newest sampled point of each supervisor."""
        return {
            each.supervisor: point
            for each in self.metrics.fleet(period="10m").supervisors
            for point in each.points
            if point.memory_bytes is not None
        }


@pytest.fixture
def site(configure, worker_env, broker_url):
    configure(insights=True)
    with RedisServer() as events, contextlib.ExitStack() as workers:
        site = Site(broker_url, events.url, worker_env, workers)
        yield site
        site.producer.close()
        site.events.close()
    signals.before_task_publish.disconnect(stamp)
