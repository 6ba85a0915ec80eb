"""What Dramatiq's real workers record of their messages."""

import time

import dramatiq
import pytest

from histostore.integrations.dramatiq import instrument
from tests.integrations.dramatiq.conftest import message
from tests.integrations.figures import MB, errors_of
from tests.integrations.workloads import holder_pid, let_go
from tests.support.waiting import wait_until


@pytest.mark.parametrize("insights", ["true", "false"])
def test_every_attempt_is_counted_once_under_its_name_and_queue(insights, send, start, figures):
    for name in ("skip", "stale", "no_such_actor", "fail", "fail_every_time", "give_up", "overrun"):
        send(name)
    send("ask_for_retry", 10)
    send("burn_async", 0)
    send("mail.send", queue_name="mail")
    for _ in range(40):
        send("nap")

    worker = start(processes=2, threads=4, instrument=[{}, {}], INSIGHTS=insights)
    figures.wait_for_executions(51)
    has_insights = insights == "true"
    if has_insights:
        figures.wait_for_fleet()
    assert worker.stop() == 0

    assert figures.counts(queue="mail") == {"mail.send": (1, 0, 0)}
    assert figures.counts(queue="default") == {
        "nap": (40, 0, 0),
        "burn_async": (1, 0, 0),
        "fail": (0, 1, 0),
        "fail_every_time": (0, 1, 2),
        "ask_for_retry": (0, 1, 1),
        "give_up": (0, 1, 0),
        "overrun": (0, 1, 0),
        "no_such_actor": (0, 1, 0),
        "skip": (0, 0, 0),
        "stale": (0, 0, 0),
    }
    assert figures.skipped() == {"skip": 1, "stale": 1}
    assert ("no_such_actor", "histostore.errors.NotRegistered") in errors_of(figures.metrics)
    assert figures.restarts() == []
    assert "histostore's" not in worker.log
    assert ("run_reporter" in worker.log) is has_insights
    assert (figures.jobs()["nap"].mean_cpu_seconds is not None) is has_insights


def test_later_steps_and_locked_out_attempts_are_skipped(producer, send, start, figures):
    for first in ("fail_every_time", "skip", "no_such_actor"):
        steps = [message(first), message("nap"), message("mail.send", queue_name="mail")]
        dramatiq.pipeline(steps, broker=producer).run()
    send("locked_out")

    worker = start()
    figures.wait_for_executions(5)
    worker.stop()

    assert figures.skipped() == {"skip": 1, "nap": 3, "mail.send": 3, "locked_out": 2}
    assert figures.jobs(queue="mail")["mail.send"].skipped == 3
    assert figures.counts()["locked_out"] == (0, 1, 0)  # once it has no retry left


def test_the_name_option_tells_wrapped_jobs_apart(send, start, figures):
    send("nap", 0)
    send("nap", 0.01)
    send("nap")

    start(by_argument=True)
    figures.wait_for_executions(3)

    assert figures.counts() == dict.fromkeys(["nap 0", "nap 0.01", "nap"], (1, 0, 0))


def test_a_track_of_another_name_on_an_actor_stays_a_class_of_its_own(send, start, figures):
    send("tracked")

    start()
    figures.wait_for_executions(2)

    assert figures.counts() == {"tracked": (1, 0, 0), "an earlier name": (1, 0, 0)}


def test_an_exception_is_a_failure_where_nothing_retries(producer, start, figures):
    producer.enqueue(message("fail_every_time"))

    start(without_retries=True)
    figures.wait_for_executions(1)

    assert figures.counts() == {"fail_every_time": (0, 1, 0)}


def test_wait_runs_from_when_a_message_was_due(producer, bare_producer, start, figures):
    sent_at = time.time()
    producer.enqueue(message("nap"))
    bare_producer.enqueue(message("burn", 0))
    # No worker is there to see this one fall due, and its producer has no histostore.
    bare_producer.enqueue(message("leak", 0), delay=100)
    all_due_at = time.time() + 0.1
    wait_until(lambda: time.time() > all_due_at + 3, "the messages to have waited")

    start()
    figures.wait_for_executions(3)

    stored = figures.jobs()
    assert 3 <= stored["nap"].mean_wait_seconds <= time.time() - sent_at
    assert 3 <= stored["leak"].mean_wait_seconds <= time.time() - sent_at
    assert stored["burn"].mean_wait_seconds is None


def test_a_delay_a_backoff_and_an_earlier_step_are_not_wait(producer, start, figures):
    start(threads=4)
    sent_at = time.time()
    producer.enqueue(message("burn", 0), delay=3000)
    producer.enqueue(message("ask_for_retry", 3000))
    steps = [message("nap", 3), message("mail.send", queue_name="mail")]
    steps[0].options["pipe_ignore"] = steps[1].options["pipe_ignore"] = True
    dramatiq.pipeline(steps, broker=producer).run()

    figures.wait_for_executions(5)

    stored, other_seconds = figures.jobs(), time.time() - sent_at - 3
    assert set(stored) == {"burn", "ask_for_retry", "nap", "mail.send"}
    assert all(job.mean_wait_seconds * job.executions < other_seconds for job in stored.values())
    assert stored["nap"].total_seconds >= 3


def test_cpu_is_right_with_eight_threads_and_memory_is_left_out(send, start, figures, tmp_path):
    start(threads=8, instrument=[{"ignore": "hold"}])
    send("hold", str(tmp_path))  # so that everything else overlaps with something
    holder_pid(tmp_path)
    for _ in range(8):
        send("burn", 0.1)
        send("nap", 0.5)
    send("burn_async", 0.1)

    figures.wait_for_executions(17)
    let_go(tmp_path)

    stored = figures.jobs()
    assert stored["burn"].mean_cpu_seconds == pytest.approx(0.1, abs=0.02)
    assert stored["nap"].mean_cpu_seconds < 0.02
    assert stored["burn_async"].mean_cpu_seconds is None
    memory = {(job.peak_memory_bytes, job.heap_growth_bytes) for job in stored.values()}
    assert memory == {(None, None)}


@pytest.mark.parametrize("threads", [1, 8])
def test_memory_figures_appear_where_jobs_do_not_overlap(threads, send, start, figures):
    start(threads=threads, HEAP_SAMPLING="1", FLUSH_INTERVAL="0.05")

    # A sample is complete once two more jobs have started.
    jobs = [
        ("nap",),
        ("spike", 150),
        *[("burn", 0)] * 2,
        *[("leak", 1000)] * 10,
        *[("burn", 0)] * 4,
    ]
    for count, job in enumerate(jobs, 1):
        send(*job)
        figures.wait_for_executions(count)

    stored = figures.jobs()
    extra_bytes = stored["spike"].peak_memory_bytes - stored["burn"].peak_memory_bytes
    assert extra_bytes == pytest.approx(150 * MB, rel=0.1)
    assert stored["leak"].heap_growth_bytes == pytest.approx(10 * 1000 * 1024, rel=0.35)
    assert stored["nap"].peak_memory_bytes is None  # the worker's first job


def test_options_of_two_calls_add_up(send, start, figures):
    send("nap")
    send("burn", 0)

    start(instrument=[{"supervisor": "billing"}, {"ignore": ["n?p"]}])
    figures.wait_for_executions(1)

    assert list(figures.wait_for_fleet()) == ["billing"]
    assert figures.counts() == {"burn": (1, 0, 0)}


def test_a_fault_in_the_integration_is_logged_once_and_jobs_go_on(send, start, tmp_path):
    for name in "abc":
        send("touch", str(tmp_path / name))

    worker = start(faulty=True)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 3, "the jobs", timeout=90)

    assert worker.stop() == 0
    assert worker.log.count("jobs go on") == 1


def test_bad_arguments_are_refused_and_leave_the_broker_alone(bare_producer):
    with pytest.raises(TypeError, match="takes a Dramatiq broker"):
        instrument("redis://localhost")
    with pytest.raises(ValueError, match="supervisor"):
        instrument(bare_producer, supervisor="")
    with pytest.raises(TypeError, match="name patterns"):
        instrument(bare_producer, ignore=[3])
    assert bare_producer.middleware == []


def test_errors_are_the_actors_own_with_their_ids(send, start, figures):
    failing, overrunning = send("fail_every_time").message_id, send("overrun").message_id

    start()
    figures.wait_for_executions(4)

    time_limit = "dramatiq.middleware.time_limit.TimeLimitExceeded"
    assert errors_of(figures.metrics) == {
        ("fail_every_time", "RuntimeError"): (3, "fail_every_time", failing),
        ("overrun", time_limit): (1, "overrun", overrunning),
    }


def test_an_error_that_the_actor_declares_is_expected(send, start, figures):
    send("give_up")
    send("fail")

    start()
    figures.wait_for_executions(2)

    found = {each.job_class: each.expected for each in figures.metrics.errors().errors}
    assert found == {"give_up": True, "fail": False}
