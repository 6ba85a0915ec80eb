"""The example in docs/dramatiq.rst, run as it is written."""

import shlex

from tests.integrations.figures import documented
from tests.integrations.harness import WorkerCommand
from tests.support.brokers import only_on_redis
from tests.support.servers import RedisServer


@only_on_redis
def test_the_example_records_a_job_and_its_producer_opens_no_connection(
    broker_url, worker_env, figures, tmp_path
):
    (tmp_path / "shop.py").write_text(documented("dramatiq.rst", "dramatiq-app"))
    env = worker_env | {"BROKER_URL": broker_url}
    with RedisServer() as store:
        connections = store.client.info("stats")["total_connections_received"]
        send = ["-c", "import shop; shop.send_receipt.send(7)"]
        with WorkerCommand(send, env | {"HISTOSTORE_URL": store.url}, cwd=tmp_path) as producer:
            assert producer.wait() == 0
        assert store.client.info("stats")["total_connections_received"] == connections

    command = shlex.split(documented("dramatiq.rst", "dramatiq-command"))
    with WorkerCommand(["-m", *command], env, cwd=tmp_path):
        figures.wait_for_executions(1)
        assert list(figures.wait_for_fleet()) == ["dramatiq:mail"]

    assert figures.counts(queue="mail") == {"send_receipt": (1, 0, 0)}
    assert figures.jobs()["send_receipt"].mean_wait_seconds > 0
