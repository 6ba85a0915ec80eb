"""Redis's clock says what time it is."""

import struct
import time

import pytest

import histostore
from histostore.storage.schema.keys import Keys
from histostore.storage.write.server_clock import ServerClock
from tests.storage.support import job_row, runs, write
from tests.support.programs import run_program
from tests.webui.scenes import flush

TRUE_TIME = time.time


@pytest.mark.parametrize("ahead_seconds", [86_400, 1860, -7 * 60, -3 * 86_400])
def test_the_runs_of_a_host_with_a_wrong_clock_get_the_true_time(
    ahead_seconds, metrics, worker_env
):
    at = time.time() - 300
    program = f"""
        import time
        time.time = lambda true_time=time.time: true_time() + {ahead_seconds}
        import histostore
        histostore.record("job", 1, at={at + ahead_seconds})
        histostore.record("job", 2, outcome="failure", job_id="a", at={at + ahead_seconds})
    """
    run_program(program, worker_env)

    for period in ("1h", "7d"):
        job, [error] = metrics.job("job", period=period), metrics.errors(period=period).errors
        instants = [job.last_success_at, job.last_failure_at, job.slowest[0].at]
        instants += [error.first_at, error.last_at, error.example.at]
        [run] = metrics.runs(job_id="a", period=period).runs
        assert (run.at.timestamp(), run.seconds) == (pytest.approx(at, abs=0.002), 2)
        assert job.executions == 2
        assert [each.timestamp() for each in instants] == [pytest.approx(at, abs=1)] * 6


def test_a_wrong_clock_costs_no_hour_its_last_depth_or_its_workers_name(metrics, worker_env):
    hour = time.time() // 3600 * 3600 - 3 * 3600
    # By this host's clock, the first reading is late in one hour and the second early in the next.
    program = f"""
        import time
        time.time = lambda true_time=time.time: true_time() + 1800
        import histostore
        from histostore.process.runtime import runtime
        from histostore.storage.schema import live
        for at, depth in ({hour + 1800 + 600}, 9), ({hour + 1800 + 2400}, 4):
            waiting, load = live.Waiting(depth), live.QueueLoad()
            runtime().add_row(live.BACKLOG, ("mail",), at, live.backlog_row(waiting, load))
            runtime().add_row(live.LEVELS, ("mail",), at, live.level_row(waiting, None, at))
        for at in {hour + 3600 + 600}, {hour + 3600 + 2400}:
            histostore.record("job", 1, job_id=at, at=at)
    """
    run_program(program, worker_env)

    assert metrics.backlog(period="7d").queues[0].last_depth == 4
    later = metrics.runs(start=hour + 3600, end=hour + 7200).runs
    assert [run.worker is not None for run in later] == [True]


def test_a_run_from_1970_on_a_fast_host_holds_up_no_other(metrics, worker_env):
    program = """
        import time
        time.time = lambda true_time=time.time: true_time() + 1800
        import histostore
        histostore.record("undated", 1, job_id=1, at=0)
        histostore.record("job", 1)
        assert histostore.flush(20)
    """
    run_program(program, worker_env)
    assert metrics.job("job").executions == 1


def test_a_run_that_is_dated_ahead_does_not_put_off_its_classs_last_success(metrics):
    histostore.record("job", 1, at=time.time() + 3600)
    flush()
    assert metrics.job("job").last_success_at.timestamp() <= time.time()


@pytest.mark.parametrize("ahead_seconds", [1800, -86_400])
def test_a_reader_with_a_wrong_clock_sees_the_same(ahead_seconds, metrics, monkeypatch):
    write(job_row(at=time.time() - 60 * minutes_ago, runs=20) for minutes_ago in range(120))
    monkeypatch.setattr(time, "time", lambda: TRUE_TIME() + ahead_seconds)
    report = metrics.jobs(period="3h")
    assert (report.jobs[0].executions, report.warnings) == (2400, ())
    assert report.end.timestamp() == pytest.approx(TRUE_TIME(), abs=60)


def test_runs_show_after_redis_steps_back_ten_minutes(server, configure, namespace, monkeypatch):
    configure(url=server.url)
    keys, before_the_step = Keys(namespace), time.time() + 600
    with monkeypatch.context() as earlier:
        earlier.setattr(ServerClock, "now", lambda clock: before_the_step)
        write([job_row(at=before_the_step)])
    serial = int(before_the_step * 1e6)
    server.client.setrange(keys.inbox()[0], 0, struct.pack(">2q", serial, serial))

    for _ in range(30):
        write([job_row()], fold=False)
    assert runs() == 31


@pytest.mark.parametrize("ahead_seconds", [1800, 86_400])
def test_a_check_on_a_fast_host_finds_no_healthy_class_stopped(ahead_seconds, metrics, monkeypatch):
    for minutes_ago in range(300):
        for _ in range(10):
            histostore.record("healthy", 1, at=time.time() - 60 * minutes_ago)
    flush()
    monkeypatch.setattr(time, "time", lambda: TRUE_TIME() + ahead_seconds)
    report = metrics.problems()
    assert report.problems == report.notices == ()
