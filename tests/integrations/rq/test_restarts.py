"""How RQ's workers and horses end, and which ends are restarts."""

import contextlib
import os
import signal
import subprocess
from functools import partial

import psutil
import pytest
import rq
from rq.command import send_stop_job_command

from tests.integrations.figures import MB
from tests.integrations.rq import jobs
from tests.integrations.rq.conftest import JOBS
from tests.integrations.workloads import holder_pid, let_go
from tests.support.waiting import wait_until

every_worker = pytest.mark.parametrize("kind", ["Worker", "SimpleWorker", "SpawnWorker"])


@pytest.mark.parametrize("kind", ["Worker", "SpawnWorker"])
def test_a_killed_horse_is_one_crash_and_one_failure(kind, queue, start, figures, tmp_path):
    queue.enqueue(jobs.hold, str(tmp_path))
    queue.enqueue(jobs.nap)
    worker = start(kind, "--burst")

    os.kill(holder_pid(tmp_path), signal.SIGKILL)

    assert worker.wait() == 0
    assert figures.counts() == {"hold": (0, 1, 0), "nap": (1, 0, 0)}
    assert figures.restarts() == [("crashed", "hold", "SIGKILL")]
    (restart,) = figures.metrics.restarts().recent
    assert (restart.supervisor, restart.queue_group) == ("rq:default", "default")
    assert 10 * MB < restart.memory_bytes < 500 * MB


def test_a_segfault_and_a_silent_exit_are_crashes_too(queue, work_off, figures):
    queue.enqueue(jobs.die, signal.SIGSEGV)
    queue.enqueue(jobs.vanish)

    work_off()

    assert figures.counts() == {"die": (0, 1, 0), "vanish": (0, 1, 0)}
    assert figures.restarts() == [("crashed", "die", "SIGSEGV"), ("crashed", "vanish", None)]


def test_a_killed_job_that_rq_runs_again_is_a_retry(queue, work_off, figures):
    queue.enqueue(jobs.die, signal.SIGKILL, retry=rq.Retry(max=1))

    work_off()

    assert figures.counts() == {"die": (0, 1, 1)}
    assert figures.restarts() == [("crashed", "die", "SIGKILL")] * 2


def test_a_horse_that_rq_kills_for_its_timeout_is_a_timeout(queue, work_off, figures, tmp_path):
    # RQ allows a minute past the timeout, so this one is up after three seconds.
    queue.enqueue(jobs.hold_through_timeout, str(tmp_path), job_timeout=-57)

    work_off("Worker", "--job-monitoring-interval", "1")

    assert figures.counts() == {"hold_through_timeout": (0, 1, 0)}
    assert figures.restarts() == [("timeout", "hold_through_timeout", "SIGKILL")]


def test_a_job_stopped_by_command_is_a_failure_and_no_restart(queue, start, figures, tmp_path):
    job = queue.enqueue(jobs.hold, str(tmp_path), retry=rq.Retry(max=1))
    worker = start("Worker", "--burst", "--job-monitoring-interval", "1")
    holder_pid(tmp_path)
    # A worker that has yet to note its horse's pid would kill itself.
    heartbeat = partial(queue.connection.hget, job.key, "last_heartbeat")
    first = heartbeat()
    wait_until(lambda: heartbeat() != first, "the worker to watch its horse")

    send_stop_job_command(queue.connection, job.id)

    assert worker.wait() == 0
    assert figures.counts() == {"hold": (0, 1, 0)}
    assert figures.restarts() == []


@every_worker
def test_a_warm_shutdown_loses_nothing_and_is_no_restart(
    kind, queue, start, figures, tmp_path, worker_env
):
    queue.enqueue(jobs.hold, str(tmp_path))
    worker = start(kind, "--max-jobs", "1", FLUSH_INTERVAL="1h")
    holder_pid(tmp_path)

    worker.process.terminate()
    worker.wait_for_log("warm shut down")
    let_go(tmp_path)

    assert worker.wait() == 0
    assert figures.counts() == {"hold": (1, 0, 0)}
    assert figures.restarts() == []
    assert os.listdir(worker_env["TMPDIR"]) == []


@every_worker
def test_a_cold_shutdown_fails_the_job_and_is_no_restart(kind, queue, start, figures, tmp_path):
    queue.enqueue(jobs.hold, str(tmp_path))
    worker = start(kind, FLUSH_INTERVAL="1h")
    holder_pid(tmp_path)

    def has_gone_cold():  # RQ ignores a second signal within a second of the first
        if "cold shut down" in worker.log.lower():
            return True
        worker.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(1.5)

    wait_until(has_gone_cold, "a cold shutdown")

    worker.wait()
    assert figures.counts() == {"hold": (0, 1, 0)}
    assert figures.restarts() == []


def test_a_horse_stopped_along_with_its_worker_is_no_restart(queue, start, figures, tmp_path):
    queue.enqueue(jobs.hold, str(tmp_path))
    worker = start()
    horse_pid = holder_pid(tmp_path)

    worker.process.terminate()
    worker.wait_for_log("warm shut down")
    os.kill(horse_pid, signal.SIGTERM)

    assert worker.wait() == 0
    assert figures.counts() == {"hold": (0, 1, 0)}
    assert figures.restarts() == []


@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker"])
def test_reaching_max_jobs_is_one_restart(kind, queue, start, figures):
    for _ in range(3):
        queue.enqueue(jobs.nap)

    assert start(kind, "--max-jobs", "2").wait() == 0

    assert figures.counts() == {"nap": (2, 0, 0)}
    assert figures.restarts() == [("max_jobs", None, None)]


@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker"])
def test_quitting_without_a_broker_is_a_lost_connection(
    kind, broker, queue, start, figures, tmp_path
):
    queue.enqueue(jobs.hold, str(tmp_path))
    worker = start(kind)
    holder_pid(tmp_path)

    broker.stop()
    let_go(tmp_path)

    worker.wait()
    assert figures.counts() == {"hold": (0, 1, 0)}  # RQ could not store its result
    assert figures.restarts() == [("lost_connection", None, None)]


def test_a_horse_that_outlives_its_worker_records_its_own_job(queue, start, figures, tmp_path):
    queue.enqueue(jobs.hold, str(tmp_path))
    worker = start()
    holder_pid(tmp_path)

    worker.stop(signal.SIGKILL)
    let_go(tmp_path)

    figures.wait_for_executions(1)
    assert figures.counts() == {"hold": (1, 0, 0)}


def test_the_fleet_has_the_worker_and_its_horse(queue, start, figures, tmp_path):
    queue.enqueue(jobs.burn, 1)
    queue.enqueue(jobs.hold, str(tmp_path))
    worker = start("Worker", "mail", "default")
    holder_pid(tmp_path)
    worker_bytes = psutil.Process(worker.pid).memory_info().rss

    def has_counted_the_horse():
        points = figures.fleet().get("rq:default,mail", [])
        return any(point.memory_bytes > 1.3 * worker_bytes for point in points)

    wait_until(has_counted_the_horse, "the horse's memory")

    assert max(point.cpu_cores for point in figures.fleet()["rq:default,mail"]) > 0.02


def test_a_pool_counts_every_job_and_its_shutdown_is_no_restart(queue, start, figures):
    for _ in range(10):
        queue.enqueue(jobs.nap)
    pool = start("Worker", "-n", "2", command="worker-pool", FLUSH_INTERVAL="1h")
    pool.wait_for_log("Listening on", count=2)
    pool.wait_for_log("Job OK", count=10)

    assert pool.stop() == 0

    assert figures.counts() == {"nap": (10, 0, 0)}
    assert figures.restarts() == []


def test_a_killed_pool_member_is_one_crash_that_names_its_job(queue, start, figures, tmp_path):
    pool = start("SimpleWorker", "-n", "2", command="worker-pool")
    pool.wait_for_log("Listening on", count=2)
    queue.enqueue(jobs.hold, str(tmp_path))

    os.kill(holder_pid(tmp_path), signal.SIGKILL)
    pool.wait_for_log("Listening on", count=3)
    figures.wait_for_executions(1)

    assert figures.counts() == {"hold": (0, 1, 0)}
    assert figures.restarts() == [("crashed", "hold", None)]


def test_a_new_release_and_a_rollback_are_marked_and_a_restart_is_not(work_off, figures):
    for release in ("v1", "v1", "v2", "v1"):
        work_off(RELEASE=release)

    assert figures.deploys() == ["v1", "v2", "v1"]


@pytest.mark.parametrize("kind", ["IgnoresHold", "SimpleIgnoresHold"])
def test_an_ignored_job_that_kills_its_process_is_a_crash_and_no_failure(
    kind, queue, start, figures, tmp_path
):
    queue.enqueue(jobs.hold, str(tmp_path))
    worker = start(JOBS + kind, "--burst")

    os.kill(holder_pid(tmp_path), signal.SIGKILL)
    worker.wait()
    assert start(JOBS + kind, "--burst").wait() == 0

    assert figures.counts() == {}
    assert [restart[:2] for restart in figures.restarts()] == [("crashed", "hold")]


def test_a_shutdown_does_not_wait_out_the_pubsub_threads_minute(start):
    worker = start(JOBS + "SlowToUnsubscribe")
    worker.wait_for_signal_handlers()
    worker.process.terminate()

    assert worker.process.wait(45) == 0
