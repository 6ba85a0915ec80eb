import logging
import os
import threading

import pytest

import histostore
from histostore.fleet import Reporter
from histostore.process.runtime import runtime
from tests.fleet.conftest import IDLE, in_job
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until


def test_with_insights_off_nothing_is_sampled_or_recorded(supervisor, watch, stored, configure):
    configure(insights=False)
    threads = set(threading.enumerate())
    reporter = watch()
    supervisor.spawn("histostore.report_exit('memory')", IDLE)
    supervisor.wait_for_ready_workers(1)
    reporter.worker_ended("crashed")

    assert set(threading.enumerate()) <= threads
    assert supervisor.files() == []
    reporter.stop()
    assert (stored.points(), stored.reasons()) == ([], {})


def test_a_second_reporter_for_one_process_is_refused_until_the_first_stops(supervisor, watch):
    first = watch()
    first.start()
    with pytest.raises(ValueError, match="has a reporter already"):
        watch()
    rival = supervisor.spawn(
        "from histostore.fleet import Reporter\n"
        "try: Reporter('rival', pid=os.getppid()).start()\n"
        "except ValueError as error: say(str(error))"
    )
    assert "has a reporter already" in supervisor.word_from(rival)
    first.stop()
    watch()
    assert len(supervisor.files("reporter")) == 1


def test_a_reporter_inside_the_supervisor_is_not_run_again_by_its_forks(supervisor, stored):
    supervisor.run_here("from histostore.fleet import Reporter; r = Reporter('inside'); r.start()")
    supervisor.spawn("r.worker_ended('timeout'); r.stop(); histostore.report_exit('memory')", IDLE)
    supervisor.wait_for_ready_workers(1)

    restart = stored.only_restart()
    assert (restart.supervisor, restart.queue_group) == ("inside", "default")
    assert restart.reason == "memory"
    assert len(supervisor.files("reporter")) == 1


def test_a_reporter_among_the_children_does_not_count_itself(supervisor, stored):
    supervisor.spawn_ready()
    supervisor.spawn_ready(
        "from histostore.fleet import Reporter\n"
        "Reporter('beside', pid=os.getppid()).start(); idle()"
    )
    assert wait_until(stored.points, "a sample")[0].workers == 1


def test_a_restart_during_an_outage_arrives_once_when_redis_is_back(supervisor, configure):
    with RedisServer() as server:
        configure(url=server.url, insights=True, sample_interval=0.1, flush_interval=0.1)
        server.stop()
        with Reporter("pool", pid=supervisor.pid):
            supervisor.spawn(in_job("fatal", "os._exit(1)"), IDLE)
            supervisor.wait_for_ready_workers(1)
        server.start()
        wait_until(histostore.flush, "the backlog to be written")
        assert [each.count for each in histostore.Metrics().restarts().counts] == [1]


def test_a_fault_in_the_list_of_workers_is_logged_once_and_passes(watch, stored, caplog):
    faults = [RuntimeError("the pool is not ready")] * 3

    def workers():
        if faults:
            raise faults.pop()
        return []

    with caplog.at_level(logging.WARNING, "histostore"):
        watch(workers=workers)
        wait_until(stored.points, "a sample")
    logged = [record.message for record in caplog.records if record.module == "reporter"]
    assert logged == ["the reporter of pool missed a reading"]


def test_a_long_list_of_queues_is_cut_to_a_name(watch, stored):
    watch(queues=[f"queue-{number}" for number in range(500)]).worker_ended("timeout")
    assert len(stored.only_restart().queue_group) == 512


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"supervisor": " "}, ValueError, "supervisor must not be empty"),
        ({"pid": 2**31 - 1}, ValueError, "no process 2147483647"),
        ({"pid": 2**70}, ValueError, "no process"),
        ({"pid": 0}, ValueError, "no process 0"),
        ({"pid": str(os.getpid())}, TypeError, "pid must be an integer"),
        ({"queues": [b"mail"]}, TypeError, "queue must be a string"),
        ({"workers": "all"}, ValueError, "workers must be"),
        ({"crashes": True}, ValueError, "crashes must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        Reporter(**{"supervisor": "pool", **options})


def test_an_unknown_reason_is_refused():
    with pytest.raises(ValueError, match=r"one of memory, .* not 'oom'"):
        Reporter("pool").worker_ended("oom")


@pytest.mark.parametrize("count_failures", [True, False])
def test_count_failures_holds_for_a_worker_that_is_its_own_reporter(
    supervisor, stored, count_failures
):
    reporting = (
        "from histostore.fleet import Reporter\n"
        f"Reporter('solo', workers='self', count_failures={count_failures}).start()\n"
    )
    supervisor.spawn(reporting + in_job("fatal", "os._exit(1)"), reporting + IDLE)

    assert stored.only_restart().job_class == "fatal"
    if count_failures:
        wait_until(stored.failures, "the failure")
    assert stored.failures() == ({"fatal": 1} if count_failures else {})


def test_samples_wait_for_the_flush_interval(supervisor, server, configure):
    configure(url=server.url, insights=True, sample_interval=0.01, flush_interval="1h")
    histostore.record("job", 1)
    with Reporter("pool", pid=supervisor.pid):
        wait_until(lambda: len(runtime().journal.items) > 20, "ten samples")
        assert server.client.keys() == []
    assert histostore.flush(30)
    assert histostore.Metrics().fleet().supervisors
