import os
import time
import uuid
from pathlib import Path

import pytest

import histostore
from histostore import settings
from histostore.process import declarer, runtime
from tests.support.servers import RedisServer
from tests.support.topologies import TOPOLOGIES

PROJECT_ROOT = Path(__file__).parent.parent

# The developer's own settings must not point a test at the developer's own Redis.
for variable in [name for name in os.environ if name.startswith(("HISTOSTORE_", "REDIS_URL"))]:
    del os.environ[variable]


@pytest.fixture(autouse=True)
def own_host_folder(tmp_path_factory, monkeypatch):
    """Status files and unsent batches of the test's own process stay out of /dev/shm."""
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("host")))


@pytest.fixture(autouse=True)
def away_from_the_end_of_a_minute():
    """A short test may then take it that runs which it records in a row share their step."""
    if (seconds_left := -time.time() % 60) < 2:
        time.sleep(seconds_left)


@pytest.fixture(scope="session")
def redis_url():
    with TOPOLOGIES[os.environ.get("TEST_TOPOLOGY", "single")]() as servers:
        yield servers.url


@pytest.fixture
def server():
    """A server of the test's own, to inspect or to break."""
    with RedisServer() as own:
        yield own


@pytest.fixture
def namespace():
    return f"test:{uuid.uuid4().hex[:12]}"


@pytest.fixture
def configure(redis_url, namespace):
    def configure_for_test(**overrides):
        where = {} if "client" in overrides else {"url": redis_url}
        histostore.configure(**{**where, "namespace": namespace, **overrides})

    yield configure_for_test
    # A worker that died of an error inside the test's own process was never stopped.
    declarer.stop_declaring()
    runtime.restart(worker=None)
    settings.set_current(None)


@pytest.fixture
def metrics(configure):
    configure()
    return histostore.Metrics()


@pytest.fixture
def worker_env(redis_url, namespace, tmp_path_factory):
    return {
        **os.environ,
        "HISTOSTORE_URL": redis_url,
        "HISTOSTORE_NAMESPACE": namespace,
        "HISTOSTORE_FLUSH_INTERVAL": "0.2",
        "HISTOSTORE_SAMPLE_INTERVAL": "0.2",
        "PYTHONPATH": str(PROJECT_ROOT),
        "TMPDIR": str(tmp_path_factory.mktemp("worker")),
    }


@pytest.fixture
def metrics_with(configure):
    """Configure with the given settings, and return a Metrics that follows them."""

    def build(**settings):
        configure(**settings)
        return histostore.Metrics()

    return build


@pytest.fixture(autouse=True)
def checkers_end_with_their_test(monkeypatch):
    """An application's checker would otherwise go on into later tests, until it is collected."""
    from histostore.alerting.background import BackgroundChecker

    started, start = set(), BackgroundChecker.start
    monkeypatch.setattr(
        BackgroundChecker, "start", lambda own, **k: started.add(own) or start(own, **k)
    )
    yield
    for each in started:
        each.stop()
