"""How Dramatiq's processes end, and what the reporter in its fork records."""

import os
import signal

import psutil
import pytest

from tests.integrations.figures import MB
from tests.integrations.workloads import holder_pid, let_go
from tests.support.brokers import only_on_redis
from tests.support.waiting import wait_until


def with_siblings(*values):
    """RabbitMQ hands a dead process's message to a sibling at once, which makes a second run."""
    return pytest.param(*values, marks=only_on_redis)


@pytest.mark.parametrize(
    ("processes", "arguments"), [(1, []), with_siblings(3, []), with_siblings(2, ["--use-spawn"])]
)
def test_a_killed_worker_is_one_crash_and_its_siblings_none(
    processes, arguments, send, start, figures, tmp_path, worker_env
):
    worker = start(*arguments, processes=processes)
    figures.wait_for_fleet()
    send("hold", str(tmp_path))

    os.kill(holder_pid(tmp_path), signal.SIGKILL)

    assert worker.wait() != 0
    assert figures.counts() == {"hold": (0, 1, 0)}
    (restart,) = figures.metrics.restarts().recent
    assert (restart.reason, restart.job_class) == ("crashed", "hold")
    assert (restart.supervisor, restart.queue_group) == ("dramatiq:default,mail", "default,mail")
    assert restart.signal in ("SIGKILL", None)  # Linux tells a sibling only from 6.15 on
    assert 10 * MB < restart.memory_bytes < 500 * MB
    assert [name for name in os.listdir(worker_env["TMPDIR"]) if "histostore" in name] == []


@pytest.mark.parametrize(
    ("processes", "arguments"), [(1, []), with_siblings(2, []), (1, ["--use-spawn"])]
)
def test_a_crash_on_the_very_first_message_counts(processes, arguments, send, start, figures):
    send("die")

    assert start(*arguments, processes=processes, wait=False).wait() != 0

    assert figures.counts() == {"die": (0, 1, 0)}
    assert [restart[:2] for restart in figures.restarts()] == [("crashed", "die")]


def test_a_warm_shutdown_loses_nothing_and_is_no_restart(send, start, figures, tmp_path):
    send("hold", str(tmp_path))
    worker = start(processes=2)
    holder_pid(tmp_path)
    figures.wait_for_fleet()

    worker.process.terminate()
    worker.wait_for_log("Worker has been shut down")

    def is_sampled_while_draining():
        points = figures.fleet()["dramatiq:default,mail"]
        return points[-1].workers < 1.9

    wait_until(is_sampled_while_draining, "a sample of the one worker that is left")
    let_go(tmp_path)

    assert worker.wait() == 0
    assert figures.counts() == {"hold": (1, 0, 0)}
    assert figures.restarts() == []


def test_a_cold_shutdown_fails_the_job_and_is_no_restart(send, start, figures, tmp_path):
    send("touch", str(tmp_path / "done"))
    worker = start(without_asyncio=True)  # whose thread outlasts the signal
    wait_until((tmp_path / "done").exists, "the first job")
    send("hold", str(tmp_path))
    holder_pid(tmp_path)
    figures.wait_for_fleet()

    worker.process.terminate()
    worker.wait_for_log("Shutting down...")
    worker.stop()

    assert figures.counts() == {"touch": (1, 0, 0), "hold": (0, 1, 0)}
    assert figures.restarts() == []


def test_a_reload_is_no_restart_and_has_a_reporter_again(
    send, start, figures, tmp_path, worker_env
):
    worker = start(processes=2)
    figures.wait_for_fleet()

    worker.process.send_signal(signal.SIGHUP)
    worker.wait_for_log("run_reporter' is ready", count=2)
    wait_until(lambda: _has_reporter(worker, worker_env), "the second reporter")
    assert figures.restarts() == []
    send("hold", str(tmp_path))
    os.kill(holder_pid(tmp_path), signal.SIGKILL)

    worker.wait()
    assert [restart[:2] for restart in figures.restarts()] == [("crashed", "hold")]


def _has_reporter(worker, worker_env):
    folder = worker_env["TMPDIR"]
    return any(name.endswith(f"reporter-{worker.pid}") for name in os.listdir(folder))


def test_the_fleet_has_the_workers_and_the_main_process_apart(send, start, figures, tmp_path):
    worker = start("--queues", "default", processes=2)
    send("hold", str(tmp_path))
    worker_bytes = psutil.Process(holder_pid(tmp_path)).memory_info().rss

    point = figures.wait_for_fleet()["dramatiq:default"][0]

    assert point.workers == pytest.approx(2)
    assert point.memory_bytes == pytest.approx(2 * worker_bytes, rel=0.15)
    main_bytes = psutil.Process(worker.pid).memory_info().rss
    assert point.supervisor_memory_bytes == pytest.approx(main_bytes, rel=0.15)


def test_the_reporter_follows_settings_made_in_code(send, start, figures, namespace):
    send("nap")

    start(NAMESPACE="unused", INSIGHTS="no", configure={"namespace": namespace, "insights": True})

    figures.wait_for_executions(1)
    assert list(figures.wait_for_fleet()) == ["dramatiq:default,mail"]


def test_the_reporter_ends_with_a_main_process_that_is_killed(start, figures, worker_env):
    worker = start()
    figures.wait_for_fleet()
    assert _has_reporter(worker, worker_env)

    worker.stop(signal.SIGKILL)

    wait_until(lambda: not _has_reporter(worker, worker_env), "the reporter to stop")
    assert figures.restarts() == []


def test_several_processes_mark_a_release_once(start, figures):
    for release in ("v1", "v1", "v2"):
        assert start(processes=2, RELEASE=release, INSIGHTS="no").stop() == 0

    assert figures.deploys() == ["v1", "v2"]


def test_an_ignored_actor_that_kills_its_worker_is_a_crash_and_no_failure(send, start, figures):
    send("die")

    assert start(instrument=[{"ignore": "die"}], wait=False).wait() != 0

    assert figures.counts() == {}
    assert [restart[:2] for restart in figures.restarts()] == [("crashed", "die")]
