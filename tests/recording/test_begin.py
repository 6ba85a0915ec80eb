"""`begin`, `finish` and `current`, for loops that have hooks and no block around a job."""

import asyncio
import gc
import threading
import weakref

import pytest

import histostore
from histostore import begin, current, track
from tests.recording.test_track import counts


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, (1, 0, 0)),
        ({"outcome": "retry"}, (0, 0, 1)),
        ({"outcome": "failure", "error": KeyError()}, (0, 1, 0)),
        ({"error": KeyError()}, (0, 1, 0)),
    ],
)
def test_a_run_is_recorded_once(recorded, arguments, expected):
    run = begin("job", queue="mail", wait_seconds=2, job_id=7)
    run.finish(**arguments)
    run.finish("failure")
    run.discard()

    job = recorded(queue="mail")["job"]
    assert (counts(job), job.mean_wait_seconds) == (expected, 2)


def test_a_discarded_run_has_ended_and_leaves_nothing(recorded):
    run = begin("job")
    run.discard()
    assert current() is None
    run.finish()
    assert recorded() == {}


def test_a_wrong_argument_raises_and_leaves_the_run_open(recorded):
    with pytest.raises(ValueError, match="job_class"):
        begin(" ")
    run = begin("job")
    with pytest.raises(ValueError, match="outcome"):
        run.finish("failed")
    with pytest.raises(TypeError, match="error must be an exception"):
        run.finish("failure", error="timeout")
    run.finish("retry")
    assert counts(recorded()["job"]) == (0, 0, 1)


def test_runs_may_end_in_any_order_and_on_another_thread(recorded):
    first, second = begin("first"), begin("second")
    thread = threading.Thread(target=first.finish)
    thread.start()
    thread.join()
    second.finish()
    assert current() is None
    assert {name: counts(job) for name, job in recorded().items()} == {
        "first": (1, 0, 0),
        "second": (1, 0, 0),
    }


def test_a_job_that_catches_its_error_sets_its_own_outcome(recorded):
    run = begin("job")
    current().outcome, current().error = "failure", OSError()
    run.finish("success")
    assert counts(recorded()["job"]) == (0, 1, 0)


def test_current_is_the_innermost_run_of_each_thread_and_task(recorded):
    async def job(name):
        with track(name) as outer:
            with track("step") as inner:
                await asyncio.sleep(0)
                assert current() is inner
            assert current() is await asyncio.to_thread(current) is outer
        return current()

    async def main():
        return await asyncio.gather(job("a"), job("b"))

    assert asyncio.run(main()) == [None, None]


def test_an_ended_run_keeps_no_error_alive(configure):
    class Failure(Exception):
        pass

    configure()
    run = begin("job")
    run.error = Failure()
    reference = weakref.ref(run.error)
    run.finish("failure")
    assert histostore.flush(30)
    gc.collect()
    assert reference() is None
