"""The example at the top of a framework's page, run as it is written."""

from tests.integrations.figures import Figures, documented
from tests.support.now import now_when, queue_in
from tests.support.servers import RedisServer


def check_example(deployment, framework, *, module, send, probe, job, queue):
    """``module`` stands for the command's program, and ``send`` is an expression in the app."""
    (deployment.folder / "shop.py").write_text(documented(f"{framework}.rst", f"{framework}-app"))
    with RedisServer() as store:
        connections = store.client.info("stats")["total_connections_received"]
        deployment.producer("shop", HISTOSTORE_URL=store.url)(send)
        assert store.client.info("stats")["total_connections_received"] == connections

    with deployment.worker(f"-m histostore probe shop:{probe}"):
        now = now_when(lambda now: queue_in(now, queue).oldest_age_seconds, "the probe's reading")
    assert (queue_in(now, queue).depth, queue_in(now, queue).waiting_classes) == (1, {job: 1})
    assert not now.workers

    arguments = documented(f"{framework}.rst", f"{framework}-command").partition(" ")[2]
    deployment.worker(f"-m {module} {arguments}")
    figures = Figures()
    figures.wait_for_executions(1)
    assert list(figures.wait_for_fleet()) == [f"{framework}:{queue}"]
    assert figures.counts(queue=queue) == {job: (1, 0, 0)}
    assert figures.jobs()[job].mean_wait_seconds > 0
