"""An RQ worker's status, and the backlog of its queues."""

from datetime import timedelta

import pytest
import rq

from tests.integrations.harness import WorkerCommand
from tests.integrations.rq import jobs
from tests.integrations.workloads import holder_pid, let_go
from tests.support.brokers import contents_of
from tests.support.now import functions_of, now_when, queue_in


@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker", "SpawnWorker"])
def test_a_hung_job_shows_its_line_and_those_that_wait(kind, queue, start, figures, tmp_path):
    if kind == "SpawnWorker" and rq.VERSION.startswith("2."):
        pytest.skip("that horse runs none of our code")
    job = queue.enqueue(jobs.hold, str(tmp_path))
    for _ in range(3):
        queue.enqueue(jobs.nap, 0.001)
    queue.enqueue_in(timedelta(hours=1), jobs.nap)
    rq.Queue("unserved", connection=queue.connection).enqueue(jobs.nap, description="for Ann")
    worker = start(kind, "--burst", INSIGHTS="false")
    pid = holder_pid(tmp_path)

    def shows_all(now):
        depths = queue_in(now, "default").depth, queue_in(now, "unserved").depth
        return "hold" in functions_of(now.running[0]) and depths == (3, 1)

    report = now_when(shows_all, "the backlog")
    [run], [listed], default = report.running, report.workers, queue_in(report, "default")
    assert (run.job_id, run.pid, run.worker) == (job.id, pid, listed.name)
    assert (listed.pid, listed.queues, listed.slots, listed.busy) == (
        worker.pid,
        ("default",),
        1,
        1,
    )
    assert default.scheduled == 1 and default.oldest_age_seconds > 0
    assert default.waiting_classes == {"tests.integrations.rq.jobs.nap": 3}
    unserved = queue_in(report, "unserved")
    assert (unserved.workers, unserved.waiting_classes) == (0, {})

    let_go(tmp_path)
    assert worker.wait() == 0
    assert figures.metrics.now().workers == ()


def test_the_probe_counts_a_job_that_no_scheduler_has_moved(
    queue, broker, figures, worker_env, tmp_path
):
    queue.enqueue_in(timedelta(minutes=-10), jobs.nap)
    before = contents_of(broker.client)
    (tmp_path / "shop.py").write_text(f"import redis\nconnection = redis.from_url({broker.url!r})")

    with WorkerCommand(["-m", "histostore", "probe", "shop:connection"], worker_env, tmp_path):
        report = now_when(lambda now: queue_in(now, "default").depth == 1, "the depth")

    assert queue_in(report, "default").oldest_age_seconds >= 599
    assert contents_of(broker.client) == before
