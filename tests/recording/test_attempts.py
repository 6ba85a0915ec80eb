"""The policy that all integrations share."""

import asyncio
import functools
import math
import time

import pytest

import histostore
from histostore.recording.attempts import Attempts


@pytest.fixture
def attempts():
    return Attempts()


def counts(metrics):
    assert histostore.flush(60)
    return {
        job.job_class: (job.successes, job.failures, job.retries) for job in metrics.jobs().jobs
    }


def test_a_track_on_the_jobs_function_counts_once_by_any_name(attempts, metrics):
    @histostore.track("step")
    def step():
        pass

    @histostore.track("my own name", queue="elsewhere")
    def tracked():
        step()

    @functools.wraps(tracked)
    def job():
        tracked()

    run = attempts.begin("shop.job", "mail", 1, None, function=job)
    job()
    assert histostore.current() is run
    run.finish()
    job()

    assert counts(metrics) == {"shop.job": (1, 0, 0), "step": (2, 0, 0), "my own name": (1, 0, 0)}


def test_a_block_with_the_jobs_name_yields_the_jobs_run(attempts, metrics):
    async def job():
        with histostore.track("job") as block:
            block.outcome = "retry"
        await histostore.track("shop.job")(asyncio.sleep)(0)

    async def work():
        run = attempts.begin("shop.job", "mail", 1, None, function=job)
        await run.drive(job())
        run.finish()

    asyncio.run(work())

    assert counts(metrics) == {"shop.job": (0, 0, 1)}


def test_an_ignored_job_may_track_itself(attempts, metrics):
    attempts.set_options(None, "job")
    run = attempts.begin("job", "mail", 1, None)
    with histostore.track("job"):
        pass
    run.finish("failure")

    assert counts(metrics) == {"job": (1, 0, 0)}


@pytest.mark.parametrize("due_at", [0.0, 1e18, -1e18, math.nan, math.inf])
def test_an_absurd_stamp_costs_only_the_wait(attempts, metrics, due_at):
    attempts.begin("job", "mail", 1, due_at).finish()
    attempts.record_unregistered("job", "mail", 2, due_at)

    assert counts(metrics) == {"job": (1, 1, 0)}
    assert metrics.job("job").mean_wait_seconds is None


def test_a_run_with_no_queue_is_not_filed_under_default(attempts, metrics):
    attempts.begin("job", None, 1, time.time()).finish()
    attempts.record_unregistered(None, "", 2)

    assert counts(metrics) == {"job": (1, 0, 0), "(unknown)": (0, 1, 0)}
    assert [each.queue for each in metrics.queues().queues] == ["(unknown)"]


def test_the_name_option_cannot_take_a_jobs_arguments(attempts):
    attempts.set_options(None, None, lambda usual, args, kwargs: kwargs.pop("target", None))
    kwargs = {"target": "x" * 600}

    assert attempts.name_of("wrapper", (None, kwargs)) == "x" * 512
    assert attempts.name_of("wrapper", ([1], None)) == "wrapper"
    assert "target" in kwargs


@pytest.mark.parametrize("name", [lambda *_: 1 / 0, lambda *_: 7, lambda *_: " ", lambda: "x"])
def test_a_faulty_name_option_leaves_the_usual_name_and_warns_once(attempts, caplog, name):
    attempts.set_options(None, None, name)

    assert [attempts.name_of("job", ((), {})) for _ in range(2)] == ["job", "job"]
    assert caplog.text.count("name option failed") == 1


def test_a_name_option_that_is_no_function_is_refused(attempts):
    with pytest.raises(TypeError, match="name takes a function"):
        attempts.set_options(None, None, "shop")
