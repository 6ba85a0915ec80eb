import asyncio
from importlib.metadata import version

import pytest
from taskiq import InMemoryBroker

import histostore
from histostore.integrations.taskiq import instrument
from histostore.integrations.taskiq.tasks import TaskHooks
from histostore.recording.attempts import Attempts
from tests.integrations.examples import check_example
from tests.integrations.figures import Figures, errors_of
from tests.support.now import now_when, queue_in
from tests.support.waiting import wait_until

APP = "tests.integrations.taskiq.app"
WORKER = f"-m taskiq worker {APP}:broker --workers 1"


@pytest.fixture
def figures(deployment):
    return Figures()


def test_the_example(deployment):
    check_example(
        deployment,
        "taskiq",
        module="taskiq",
        send="send_receipt.kiq(7)",
        probe="broker",
        job="shop:send_receipt",
        queue="taskiq",
    )


def test_each_end_counts_as_its_author_meant(deployment, figures):
    send = deployment.producer(APP)
    send("send('scheduled', 'rejected', 'silent', 'slow', 'slow_thread', 'dependent')")
    send("send('dropped', gate='drop')")
    send("send('refused', gate='break')")
    send("send('requeued', sent_ago=5000)")
    send("send('absurd', sent_ago=400 * 86_400)")
    send("send('garbled', stamp='yesterday')")
    deployment.broker.client.lpush("shop", "no JSON")
    deployment.worker(WORKER)
    figures.wait_for_executions(12)

    failures = "rejected", "slow", "slow_thread", "dependent", "refused", "(unknown)"
    assert figures.counts(queue="shop") == {
        **dict.fromkeys(("silent", "absurd", "garbled"), (1, 0, 0)),
        **dict.fromkeys(failures, (0, 1, 0)),
        **{"scheduled": (0, 0, 1), "requeued": (1, 0, 1), "dropped": (0, 0, 0)},
    }
    jobs, errors = figures.jobs(), errors_of(figures.metrics)
    assert jobs["dropped"].skipped == 1
    assert jobs["requeued"].mean_wait_seconds == pytest.approx(2500, abs=200)
    assert jobs["absurd"].mean_wait_seconds is jobs["garbled"].mean_wait_seconds is None
    assert errors["scheduled", "KeyError"][:2] == (1, "scheduled")
    assert errors["dependent", "OSError"][:2] == (1, "no_database")
    now_when(lambda now: now.workers[0].busy == 0, "no run to be left")


@pytest.mark.parametrize("order", ["before", "after"])
def test_sentry_and_opentelemetry_change_nothing(deployment, figures, order):
    deployment.env["OTHER_TOOLS"] = order
    deployment.producer(APP)("send('succeed', 'fail')")
    deployment.worker(WORKER)
    figures.wait_for_executions(2)
    assert figures.counts() == {"succeed": (1, 0, 0), "fail": (0, 1, 0)}
    assert all(job.mean_wait_seconds for job in figures.jobs().values())


@pytest.mark.parametrize("env", [{}, {"ON_STREAM": "true"}], ids=["list", "stream"])
def test_depth_counts_what_waits_in_the_broker_in_the_process_and_for_a_thread(deployment, env):
    deployment.env |= env
    send = deployment.producer(APP)
    send("send('succeed')")
    send("send(*['hold_thread'] * 8, args=['held'])")
    limits = "--max-threadpool-threads 1 --max-async-tasks 3 --max-prefetch 2"
    worker = deployment.worker(f"{WORKER} {limits}")
    wait_until((deployment.folder / "held").exists, "a task to start", 90)
    send("send('succeed', 'succeed')")

    def is_full(now):
        queue = queue_in(now, "shop")
        return (queue.busy, queue.depth, queue.waiting_classes["succeed"]) == (1, 9, 2)

    queue = queue_in(now_when(is_full, "the backlog"), "shop")
    assert queue.oldest_age_seconds > 0
    # From another thread that can crash a free-threaded Python.
    assert worker.log.count("looked into from") == worker.log.count("looked into from MainThread")
    assert ("looked into" in worker.log) == bool(env)


def test_a_shutdown_fails_the_tasks_that_it_stops_waiting_for(deployment, figures):
    deployment.producer(APP)("send('hold', args=['held'])")
    worker = deployment.worker(f"{WORKER} --wait-tasks-timeout 0.1")
    wait_until((deployment.folder / "held").exists, "the task to start", 90)
    worker.stop()
    figures.wait_for_executions(1)
    assert figures.counts() == {"hold": (0, 1, 0)}
    assert figures.restarts() == []


def test_a_process_that_has_done_its_tasks_is_a_restart(deployment, figures):
    deployment.producer(APP)("send('succeed', 'succeed')")
    deployment.worker(f"{WORKER} --max-tasks-per-child 2")
    wait_until(lambda: figures.metrics.restarts().recent, "the restart", 90)
    now_when(lambda now: now.workers, "the next process")
    assert figures.restarts() == [("max_jobs", None, None)]


def test_a_task_that_dies_with_its_process_is_a_failure_without_insights(deployment, figures):
    task_id = deployment.producer(APP)("send('die')")
    deployment.worker(WORKER, HISTOSTORE_INSIGHTS="false")
    figures.wait_for_executions(1)
    assert errors_of(figures.metrics) == {
        ("die", "histostore.errors.WorkerLost"): (1, None, task_id)
    }


@pytest.mark.skipif(version("taskiq") == "0.12.0", reason="its process pool runs no task")
def test_a_process_pool_counts_each_run_once_and_claims_no_cost(deployment, figures):
    deployment.producer(APP)("send(*['tracked', 'plain'] * 3)")
    worker = deployment.worker(f"{WORKER} --use-process-pool --max-process-pool-processes 1")
    figures.wait_for_executions(6)
    worker.stop()
    assert figures.counts() == {"tracked": (3, 0, 0), "plain": (3, 0, 0)}
    plain = figures.jobs()["plain"]
    assert plain.mean_cpu_seconds is plain.peak_memory_bytes is None


def test_the_broker_for_tests_records_nothing(metrics):
    broker = InMemoryBroker(await_inplace=True)
    instrument(broker)
    instrument(broker)

    async def run():
        await broker.startup()
        task = await broker.register_task(lambda: 7, "job").kiq()
        await broker.shutdown()
        return await task.get_result()

    assert asyncio.run(run()).return_value == 7
    assert histostore.flush(60)
    assert len(broker.middlewares) == 1
    assert not metrics.jobs().jobs
    with pytest.raises(TypeError, match="takes a taskiq broker, not str"):
        instrument("redis://")


EMBEDDED = f"""
import asyncio
from taskiq.api import run_receiver_task
from {APP} import broker

@broker.task("closing")
async def closing():
    broker.middlewares[0].shutdown()  # as broker.shutdown() would, but the connections stay

asyncio.run(run_receiver_task(broker))
"""


def test_a_receiver_inside_an_application_is_a_worker(deployment, figures):
    (deployment.folder / "web.py").write_text(EMBEDDED)
    deployment.producer(APP)("AsyncKicker('closing', broker, {}).kiq()")
    web = deployment.worker("web.py")
    figures.wait_for_executions(1)
    assert figures.counts() == {"closing": (1, 0, 0)}
    now_when(lambda now: (now.workers[0].pid, now.workers[0].slots) == (web.pid, 100), "the worker")


def test_the_name_option_sees_a_plain_functions_arguments_as_they_were_sent(metrics):
    broker, attempts = InMemoryBroker(await_inplace=True), Attempts()
    attempts.set_options(None, None, lambda usual, args, kwargs: repr((args, kwargs)))
    TaskHooks(broker.receiver, attempts)

    @broker.task
    def converted(first: int, second: int):
        assert (first, second) == (1, 2)

    asyncio.run(converted.kiq("1", second="2"))

    assert histostore.flush(60)
    [job] = metrics.jobs().jobs
    assert (job.job_class, job.successes) == ("(('1',), {'second': '2'})", 1)
