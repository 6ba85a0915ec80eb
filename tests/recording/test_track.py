"""`track` as a with-block and as a decorator: names, outcomes and times."""

import asyncio
import functools
import inspect
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import histostore
from histostore import track
from histostore.process.runtime import runtime


def counts(job):
    return job.successes, job.failures, job.retries


def test_a_block_is_timed_under_its_name_and_queue(recorded):
    started = time.perf_counter()
    with track("App::Export", queue="slow", wait_seconds=1.5):
        time.sleep(0.05)
    elapsed = time.perf_counter() - started

    job = recorded(queue="slow")["App::Export"]
    assert counts(job) == (1, 0, 0)
    assert 0.05 <= job.total_seconds <= elapsed
    assert job.mean_wait_seconds == 1.5
    assert recorded(queue="default") == {}


@pytest.mark.parametrize("error", [ValueError("no"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_an_exception_is_an_untimed_failure_and_passes_through(recorded, error):
    with pytest.raises(type(error)) as caught, track("job", wait_seconds=-2) as run:
        raise error

    job = recorded()["job"]
    assert caught.value is error
    assert run.outcome == "failure"
    assert (counts(job), job.mean_seconds, job.mean_wait_seconds) == ((0, 1, 0), None, 0)


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize(
    ("outcome", "expected"), [("success", (1, 0, 0)), ("failure", (0, 1, 0)), ("retry", (0, 0, 1))]
)
def test_an_outcome_that_is_set_holds_however_the_block_ends(recorded, outcome, expected, raises):
    try:
        with track("job") as run:
            run.outcome = outcome
            if raises:
                raise LookupError
    except LookupError:
        pass

    assert counts(recorded()["job"]) == expected


def test_a_block_that_is_entered_again_is_a_new_run(recorded):
    block = track("job", wait_seconds=2)
    for raises in (False, True, False):
        with suppress(LookupError), block:
            if raises:
                raise LookupError

    job = recorded()["job"]
    assert (counts(job), job.mean_wait_seconds) == ((2, 1, 0), 2)


def test_what_one_entry_sets_does_not_reach_the_next(recorded, metrics):
    block = track("job", tenant="usual")
    with track("outer", queue="mail"), block as run:
        run.tenant, run.outcome = "first", "retry"
    with block:
        pass

    assert counts(recorded(queue="mail")["job"]) == (0, 0, 1)
    assert counts(recorded(queue="default")["job"]) == (1, 0, 0)
    assert {each.tenant for each in metrics.tenants("job").tenants} == {"first", "usual"}


def test_threads_that_share_a_block_each_have_a_run_of_their_own(recorded):
    block, together = track("job"), threading.Barrier(3)

    def job(outcome):
        for _ in range(50):
            with block as run:
                run.outcome = outcome
                together.wait(30)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(job, ["success", "success", "retry"]))

    assert counts(recorded()["job"]) == (100, 0, 50)
    assert not runtime().journal.running


def test_tasks_that_share_a_block_may_nest_it_and_leave_in_any_order(recorded):
    block = track("job")

    async def job(turns):
        async with block:
            with suppress(LookupError), block:
                for _ in range(turns):
                    await asyncio.sleep(0)
                raise LookupError

    async def main():
        await asyncio.gather(job(2), job(1), job(3))

    asyncio.run(main())

    assert counts(recorded()["job"]) == (3, 3, 0)
    assert not runtime().journal.running


def test_a_discarded_run_leaves_nothing(recorded):
    with pytest.raises(LookupError), track("job", wait_seconds=1) as run:
        run.discard()
        run.outcome = "retry"
        raise LookupError

    assert recorded() == {}


def test_a_misspelt_outcome_or_attribute_raises_where_it_is_set(recorded):
    with track("job") as run:
        with pytest.raises(ValueError, match="success, failure, retry"):
            run.outcome = "failed"
        with pytest.raises(AttributeError):
            run.outcom = "failure"

    assert counts(recorded()["job"]) == (1, 0, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"job_class": ""}, ValueError, "job_class"),
        ({"job_class": "x" * 513}, ValueError, "512"),
        ({"job_class": 7}, TypeError, "job_class"),
        ({"job_class": ["job"]}, TypeError, "job_class"),
        ({"job_class": "job", "queue": ""}, ValueError, "queue"),
        ({"job_class": "job", "queue": 7}, TypeError, "queue"),
        ({"job_class": "job", "wait_seconds": math.nan}, ValueError, "wait_seconds"),
        ({"job_class": "job", "wait_seconds": "3"}, TypeError, "wait_seconds"),
    ],
)
def test_a_wrong_argument_raises_at_the_call(recorded, arguments, error, cause):
    with pytest.raises(error, match=cause):
        track(**arguments)

    assert recorded() == {}


def test_a_block_without_a_name_is_refused_before_it_runs(metrics):
    with pytest.raises(TypeError, match="needs a name"), track():
        pytest.fail("the block ran")


@pytest.mark.parametrize("decorator", [track, track(), track(queue="mail")])
def test_a_decorated_function_keeps_its_face_and_is_named_after_itself(recorded, decorator):
    def add(left, *, right=1):
        """Add."""
        return left + right

    tracked = decorator(add)

    assert (tracked(1), tracked(1, right=5)) == (2, 6)
    assert (tracked.__name__, tracked.__doc__) == ("add", "Add.")
    assert inspect.signature(tracked) == inspect.signature(add)
    assert counts(recorded()[f"{__name__}.{add.__qualname__}"]) == (2, 0, 0)


def test_each_level_of_a_recursion_is_a_run(recorded):
    @track("countdown")
    def countdown(steps):
        return steps and countdown(steps - 1)

    countdown(4)

    assert counts(recorded()["countdown"]) == (5, 0, 0)


class Mailer:
    @track
    def send(self):
        return self

    @track
    @classmethod
    def build(cls):
        return cls

    @track
    @staticmethod
    def ping():
        return "pong"

    async def __call__(self, seconds):
        await asyncio.sleep(seconds)


def test_methods_partials_and_callable_objects_can_be_decorated(recorded):
    mailer = Mailer()

    assert (mailer.send(), mailer.build(), mailer.ping()) == (mailer, Mailer, "pong")
    asyncio.run(track(functools.partial(mailer, 0.03))())

    jobs = {name.removeprefix(f"{__name__}."): job for name, job in recorded().items()}
    assert set(jobs) == {"Mailer.send", "Mailer.build", "Mailer.ping", "Mailer"}
    assert jobs["Mailer"].total_seconds >= 0.03


def test_a_generator_is_refused_since_its_call_does_no_work():
    def rows():
        yield

    async def async_rows():
        yield

    for generator in (rows, async_rows):
        with pytest.raises(TypeError, match="generator"):
            track(generator)


def test_coroutines_and_async_blocks_are_timed_to_their_end(recorded):
    @track("decorated")
    async def answer():
        await asyncio.sleep(0.03)
        return 42

    async def main():
        async with track("block"):
            return await answer()

    assert inspect.iscoroutinefunction(answer)
    assert asyncio.run(main()) == 42
    jobs = recorded()
    assert 0.03 <= jobs["decorated"].total_seconds <= jobs["block"].total_seconds


def test_a_cancellation_reaches_the_coroutine_and_is_a_failure_unless_it_is_handled(recorded):
    @track("cancelled")
    async def wait():
        await asyncio.Event().wait()

    @track("recovers")
    async def recover():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            return "recovered"

    async def main():
        tasks = [asyncio.create_task(job()) for job in (wait, recover)]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    cancelled, recovered = asyncio.run(main())

    jobs = recorded()
    assert (type(cancelled), recovered) == (asyncio.CancelledError, "recovered")
    assert (counts(jobs["cancelled"]), counts(jobs["recovers"])) == ((0, 1, 0), (1, 0, 0))


def test_a_run_stopped_early_keeps_that_time_and_takes_a_later_outcome(recorded):
    started = time.perf_counter()
    with track("job") as run:
        run.stop_clock()
        elapsed = time.perf_counter() - started
        time.sleep(0.05)
        run.outcome = "success"

    assert recorded()["job"].total_seconds <= elapsed


def test_runs_beyond_the_rings_size_are_all_counted(recorded):
    for number in range(3000):
        with track("job") as run:
            run.outcome = ("success", "failure", "retry")[number % 3]

    assert counts(recorded()["job"]) == (1000, 1000, 1000)


def test_with_recording_off_the_job_runs_and_nothing_is_stored(configure):
    configure(enabled=False, insights=True)

    assert track("job")(lambda: 7)() == 7

    configure()
    assert histostore.Metrics().jobs().jobs == ()
