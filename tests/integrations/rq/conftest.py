import contextlib

import pytest
import rq

from tests.integrations.figures import Figures
from tests.integrations.harness import WorkerCommand
from tests.support.servers import RedisServer

JOBS = "tests.integrations.rq.jobs."


@pytest.fixture
def broker():
    """RQ's own Redis, apart from the one with the figures."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def queue(broker):
    return rq.Queue(connection=broker.client)


@pytest.fixture
def figures(configure):
    configure(insights=True)
    return Figures(JOBS)


@pytest.fixture
def start(broker, worker_env):
    """Start ``rq worker``, with insights on. Upper-case keywords set HISTOSTORE_ variables."""
    with contextlib.ExitStack() as commands:

        def start_worker(kind="Worker", *arguments, command="worker", **settings):
            worker_class = kind if "." in kind else f"histostore.integrations.rq.{kind}"
            settings = {f"HISTOSTORE_{k}": v for k, v in {"INSIGHTS": "true", **settings}.items()}
            line = ["-m", "rq.cli", command, "--url", broker.url, "-w", worker_class, *arguments]
            return commands.enter_context(WorkerCommand(line, {**worker_env, **settings}))

        yield start_worker


@pytest.fixture
def work_off(start):
    """Run a worker until the queue is empty. It flushes only as it exits."""

    def run_in_burst(kind="Worker", *arguments, **settings):
        worker = start(kind, "--burst", *arguments, **{"FLUSH_INTERVAL": "1h", **settings})
        assert worker.process.wait(240) == 0  # SpawnWorker starts an interpreter for each job
        return worker

    return run_in_burst
