import contextlib
import json
import os
import sys

import dramatiq
import pytest

from histostore.integrations.dramatiq import instrument
from tests.integrations.dramatiq.brokers import make_broker
from tests.integrations.figures import Figures
from tests.integrations.harness import WorkerCommand
from tests.support.servers import free_port


def message(actor_name, *args, queue_name="default"):
    return dramatiq.Message(queue_name, actor_name, args, {}, {})


@pytest.fixture
def bare_producer(broker_url):
    with contextlib.closing(make_broker(broker_url, middleware=[])) as broker:
        yield broker


@pytest.fixture
def producer(broker_url):
    with contextlib.closing(make_broker(broker_url, middleware=[])) as broker:
        instrument(broker)
        yield broker


@pytest.fixture
def send(producer):
    return lambda *args, **kwargs: producer.enqueue(message(*args, **kwargs))


@pytest.fixture
def figures(configure):
    configure(insights=True)
    return Figures()


@pytest.fixture
def worker_env(worker_env, tmp_path_factory):
    # Dramatiq 1 has a Prometheus exporter on by default, at a fixed port on every interface.
    return worker_env | {
        "dramatiq_prom_host": "127.0.0.1",
        "dramatiq_prom_port": str(free_port()),
        "dramatiq_prom_db": str(tmp_path_factory.mktemp("prometheus")),
        "HISTOSTORE_INSIGHTS": "true",
        # A reload runs the "python" that it finds on the path.
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), worker_env["PATH"]]),
    }


@pytest.fixture
def start(broker_url, worker_env):
    """Start ``dramatiq``. Upper-case keywords set HISTOSTORE_ variables; others go to app.py."""
    with contextlib.ExitStack() as commands:

        def start_worker(*arguments, processes=1, threads=1, wait=True, **options):
            settings = {f"HISTOSTORE_{k}": options.pop(k) for k in list(options) if k.isupper()}
            settings["TEST_OPTIONS"] = json.dumps({"broker": broker_url, **options})
            line = ["-m", "dramatiq", "tests.integrations.dramatiq.app"]
            line += ["-p", processes, "-t", threads, *arguments]
            worker = commands.enter_context(WorkerCommand(line, worker_env | settings))
            if wait:
                worker.wait_for_log("Worker process is ready", count=processes)
            return worker

        yield start_worker
