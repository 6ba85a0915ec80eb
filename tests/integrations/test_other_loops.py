"""The scripts in docs/other-loops.rst, run as they are written."""

import json
import time

from tests.integrations.figures import MB, Figures, documented, errors_of
from tests.integrations.harness import WorkerCommand


def test_a_script_records_its_one_job_with_its_cost(configure, worker_env):
    configure(insights=True)
    env = worker_env | {"HISTOSTORE_INSIGHTS": "true", "HISTOSTORE_FLUSH_INTERVAL": "1h"}

    with WorkerCommand(["-c", documented("other-loops.rst", "cron")], env) as script:
        assert script.wait() == 0

    export = Figures().jobs(queue="cron")["nightly.export"]
    assert export.successes == 1
    assert export.mean_cpu_seconds > 0
    assert export.peak_memory_bytes > 10 * MB


def test_a_loop_records_wait_retries_and_depth(deployment):
    for order in (7, None):
        message = {"id": f"for {order}", "order": order, "sent_at": time.time() - 60}
        deployment.broker.client.lpush("inbox", json.dumps(message))

    with WorkerCommand(["-c", documented("other-loops.rst", "loop")], deployment.env) as script:
        assert script.wait() == 0

    figures = Figures()
    assert figures.counts(queue="inbox") == {"receipt": (1, 0, 1)}
    assert figures.jobs()["receipt"].mean_wait_seconds > 60
    assert errors_of(figures.metrics) == {("receipt", "LookupError"): (1, "handle", "for None")}
    assert [(each.queue, each.depth) for each in figures.metrics.now().queues] == [("inbox", 0)]
