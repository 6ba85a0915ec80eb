import os
from contextlib import suppress
from uuid import UUID

import histostore
from histostore.recording.attempts import Attempts
from tests.support.now import now_when
from tests.support.programs import run_program


class Declined(LookupError):
    pass


def test_errors_match_by_their_name_or_a_base_s_and_a_bare_retry_is_expected(metrics_with):
    metrics = metrics_with(expected_errors="LookupError, *.Nothing")
    histostore.record("job", 1, error=Declined())
    histostore.record("job", 1, outcome="retry", error=KeyError())
    histostore.record("job", 1, outcome="retry")
    histostore.record("job", 1, outcome="retry", error=OSError())
    histostore.record("job", 1, outcome="failure")
    assert histostore.flush(30)

    job = metrics.job("job")
    assert (job.failures, job.retries, job.expected_failures, job.expected_retries) == (2, 3, 1, 2)


def test_a_step_takes_its_job_s_queue_and_its_time_counts_once(metrics):
    with histostore.track("job", queue="mail"):
        for name in ("read", "write"):
            with histostore.track(name):
                sum(range(300_000))
    assert histostore.flush(30)

    [queue], job = metrics.queues().queues, metrics.job("job")
    assert (queue.queue, metrics.job("read", queue="mail").successes) == ("mail", 1)
    assert abs(queue.total_seconds - job.total_seconds) < 1e-5


def test_an_id_that_is_no_valid_unicode_is_listed_and_stored(metrics_with):
    metrics = metrics_with(flush_interval=0.05)
    with histostore.track("job", job_id=os.fsdecode(b"caf\xe9.csv")):
        assert now_when(lambda now: now.running, "the run").running[0].job_id == "caf?.csv"
    assert histostore.flush(30)
    assert metrics.job("job").slowest[0].job_id == "caf?.csv"


def test_a_tenant_of_any_type_comes_from_each_way_of_recording(metrics):
    attempts = Attempts()
    attempts.set_options(None, None, tenant=lambda job_class, args, kwargs: kwargs.pop("account"))
    histostore.record("record", 1, error=KeyError(), tenant=0)
    histostore.begin("begin", tenant=" " + "é" * 100).finish("failure")
    with suppress(ZeroDivisionError):
        histostore.track("decorated", tenant="acme")(lambda: 1 / 0)()
    with histostore.track("set") as run:
        run.tenant, run.outcome = UUID(int=1), "failure"
    for name, kwargs in ("option", {"account": 7}), ("raises", {}), ("blank", {"account": ""}):
        attempts.begin(name, "mail", 1, None, arguments=((), kwargs)).finish("failure")
    assert histostore.flush(30)

    assert {each.job_class: each.example.tenant for each in metrics.errors().errors} == {
        "record": "0",
        "begin": "é" * 63,
        "decorated": "acme",
        "set": str(UUID(int=1)),
        "option": "7",
        "raises": None,
        "blank": None,
    }


def test_the_blocks_of_two_trio_tasks_are_not_steps_of_each_other(metrics, worker_env):
    # Like Trio, this runs each task in a context of its own, on one thread and without asyncio.
    source = """
        import contextvars, sys, types, histostore
        sys.modules["trio"] = types.ModuleType("trio")
        def work(name, queue):
            with histostore.track(name, queue=queue) as run:
                yield
                assert histostore.current() is run
        tasks = [(contextvars.Context(), work(*names)) for names in (("a", "mail"), ("b", None))]
        for context, task in tasks * 2:
            context.run(next, task, None)
    """
    run_program(source, worker_env)
    assert {each.queue for each in metrics.queues().queues} == {"mail", "default"}
