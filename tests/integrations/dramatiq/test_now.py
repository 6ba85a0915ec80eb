"""A Dramatiq worker's status, and the backlog of its queues."""

import json

import pytest

from tests.integrations.dramatiq.conftest import message
from tests.integrations.harness import WorkerCommand
from tests.integrations.workloads import holder_pid, let_go
from tests.support.now import functions_of, now_when, queue_in


def test_a_hung_actor_shows_its_line_and_those_that_wait(producer, send, start, figures, tmp_path):
    # First, since RabbitMQ is rarely asked about a queue that was missing.
    send("mail.send", queue_name="mail")
    worker = start("--queues", "default", INSIGHTS="false")
    held = send("hold", str(tmp_path))
    pid = holder_pid(tmp_path)
    for _ in range(9):
        send("nap")
    producer.enqueue(message("nap"), delay=900_000)

    def shows_all(now):
        default = queue_in(now, "default")
        counts = default.depth, default.scheduled, queue_in(now, "mail").depth
        return "hold" in functions_of(now.running[0]) and counts == (9, 1, 1)

    report = now_when(shows_all, "the backlog")
    [run], [listed] = report.running, report.workers
    assert (run.job_id, run.pid) == (held.message_id, pid)
    assert (listed.pid, listed.queues, listed.slots) == (worker.pid, ("default",), 1)
    assert list(queue_in(report, "default").waiting_classes) == ["nap"]
    assert queue_in(report, "mail").workers == 0


@pytest.mark.parametrize("arguments", [[], ["--use-spawn"]])
def test_the_processes_of_one_command_are_one_worker_until_the_last_has_drained(
    arguments, send, start, figures, tmp_path
):
    worker = start(*arguments, processes=3, threads=2, INSIGHTS="false")
    send("hold", str(tmp_path))
    report = now_when(lambda now: now.workers[0].slots == 6 and now.running[0].stack, "the worker")
    assert [(each.pid, each.busy) for each in report.workers] == [(worker.pid, 1)]

    worker.process.terminate()
    now_when(lambda now: now.workers[0].slots == 2 and now.running, "the others to leave")
    let_go(tmp_path)
    assert worker.wait() == 0
    assert figures.metrics.now().workers == ()


def test_the_probe_measures_a_broker(send, broker_url, figures, worker_env):
    send("nap")
    env = {**worker_env, "TEST_OPTIONS": json.dumps({"broker": broker_url})}
    target = "tests.integrations.dramatiq.app:broker"

    with WorkerCommand(["-m", "histostore", "probe", target], env):
        report = now_when(lambda now: queue_in(now, "default").depth == 1, "the depth")

    assert (report.workers, queue_in(report, "mail").depth) == ((), 0)
