"""How each end of a job counts, in a real worker on the test's own loop."""

import asyncio
import contextlib
import datetime
import json
import time

import pytest

import histostore
from tests.integrations.examples import check_example
from tests.integrations.figures import Figures, errors_of
from tests.support.now import now_when, queue_in

pytestmark = pytest.mark.arq
arq = pytest.importorskip("arq")  # to be collected without it; its own row imports it first

from histostore.integrations.arq import instrument  # noqa: E402
from histostore.integrations.arq.broker import ArqBroker  # noqa: E402

APP = "tests.integrations.arq.app"


@pytest.fixture
def work_off(server, metrics):
    """Call ``send`` with the worker's client, empty the queue, and return each job's counts."""

    async def run(send, functions, options):
        settings = arq.connections.RedisSettings.from_dsn(server.url)
        serializers = {name: options[name] for name in options if "serializer" in name}
        redis = await arq.create_pool(settings, **serializers)
        worker = arq.Worker(
            functions,
            redis_pool=redis,
            burst=True,
            poll_delay=0.01,
            handle_signals=False,
            **options,
        )
        instrument(instrument(worker))
        sending = asyncio.ensure_future(send(redis))
        while not await redis.zcard(worker.queue_name):
            await asyncio.sleep(0.01)
        await worker.async_run()
        await sending
        await worker.close()

    def work(send, *functions, **options):
        asyncio.run(run(send, functions, options))
        jobs = Figures().jobs().items()
        return {name: (j.successes, j.failures, j.retries, j.skipped or 0) for name, j in jobs}

    return work


def sending(name, *args, **options):
    return lambda redis: redis.enqueue_job(name, *args, **options)


async def hang(ctx):
    await asyncio.Event().wait()


async def again(ctx):
    raise arq.Retry


async def succeed(ctx):
    pass


def test_a_timeout_is_a_failure_at_the_line_that_hung(work_off, metrics):
    assert work_off(sending("hang", _job_id="7"), hang, job_timeout=0.5) == {"hang": (0, 1, 0, 0)}
    [((_, error_type), found)] = errors_of(metrics).items()
    assert error_type.endswith("TimeoutError")
    assert found == (1, "hang", "7")


@pytest.mark.parametrize(
    ("options", "counts"), [({"max_tries": 3}, (0, 1, 2, 0)), ({"retry_jobs": False}, (0, 1, 0, 0))]
)
def test_the_last_try_is_the_failure(work_off, options, counts):
    assert work_off(sending("again"), again, **options) == {"again": counts}


def test_a_job_with_a_track_block_of_its_own_counts_once(work_off):
    async def tracked(ctx):
        with histostore.track("tracked", wait_seconds=0) as run:
            run.outcome = "retry"
            raise arq.Retry

    function = arq.func(tracked, name="renamed", max_tries=2)
    assert work_off(sending("renamed"), function) == {"renamed": (0, 1, 1, 0)}


def test_a_job_that_is_aborted_while_it_runs_is_a_failure(work_off, metrics):
    async def abort_itself(ctx):
        await ctx["redis"].zadd(arq.constants.abort_jobs_ss, {ctx["job_id"]: 0})
        await hang(ctx)

    function = arq.func(abort_itself, name="job")
    assert work_off(sending("job"), function, allow_abort_jobs=True) == {"job": (0, 1, 0, 0)}
    assert list(errors_of(metrics)) == [("job", "asyncio.exceptions.CancelledError")]


@pytest.mark.parametrize(
    "options",
    [{}, {"job_serializer": lambda job: json.dumps(job).encode(), "job_deserializer": json.loads}],
)
def test_jobs_that_never_run(work_off, options):
    async def send(redis):
        await redis.enqueue_job("removed", _queue_name="sent")
        await redis.set("arq:job:unreadable", b"\xff")
        await redis.zadd("sent", {"unreadable": 1, "expired": 1})
        await redis.rename("sent", "arq:queue")

    assert work_off(send, succeed, **options) == {
        "removed": (0, 1, 0, 0),
        "(unknown)": (0, 1, 0, 1),
    }


def test_wait_begins_when_a_job_is_due(work_off, monkeypatch):
    async def again_once(ctx):
        if ctx["job_try"] == 1:
            raise arq.Retry

    async def send(redis):
        def ago(seconds):
            return datetime.datetime.now() - datetime.timedelta(seconds=seconds)

        for name, sent_ago, options in [
            ("deferred", 5000, {"_defer_until": ago(3000)}),
            ("backdated", 1000, {"_defer_until": ago(3000)}),
            ("absurd", 400 * 86_400, {}),
            ("retried", 5000, {}),
        ]:
            sent_ms = int((time.time() - sent_ago) * 1000)
            monkeypatch.setattr(arq.connections, "timestamp_ms", lambda sent_ms=sent_ms: sent_ms)
            await redis.enqueue_job(name, _queue_name="sent", **options)
        await redis.rename("sent", "arq:queue")

    functions = [arq.func(succeed, name=name) for name in ("deferred", "backdated", "absurd")]
    work_off(send, *functions, arq.func(again_once, name="retried"))
    jobs = Figures().jobs()
    assert {name: job.mean_wait_seconds for name, job in jobs.items()} == pytest.approx(
        {"deferred": 3000, "backdated": 1000, "absurd": None, "retried": 5000}, abs=200
    )
    assert jobs["retried"].successes == 1


def test_a_dictionary_of_settings_keeps_its_own_hook_and_a_pool_is_refused():
    started = []

    async def on_startup(ctx):
        started.append(ctx)

    asyncio.run(instrument({"on_startup": on_startup})["on_startup"]("context"))
    assert started == ["context"]
    with pytest.raises(TypeError, match="WorkerSettings class or a Worker, not ArqRedis"):
        instrument(arq.ArqRedis())


def test_the_example(deployment):
    (deployment.folder / "send.py").write_text(
        "import arq, shop\n"
        "async def send():\n"
        "    redis = await arq.create_pool(shop.WorkerSettings.redis_settings)\n"
        "    await redis.enqueue_job('send_receipt', 7)\n"
    )
    check_example(
        deployment,
        "arq",
        module="arq",
        send="__import__('send').send()",
        probe="WorkerSettings",
        job="send_receipt",
        queue="arq:queue",
    )


@pytest.mark.parametrize("order", ["before", "after"])
def test_sentry_changes_nothing_and_a_cron_job_counts(deployment, order):
    deployment.env["OTHER_TOOLS"] = order
    deployment.producer(APP)("send('fail')")
    deployment.worker(f"-m arq {APP}.WorkerSettings")
    figures = Figures()
    figures.wait_for_executions(2)
    assert figures.counts() == {"fail": (0, 1, 0), "cron:succeed": (1, 0, 0)}
    assert figures.jobs()["fail"].mean_wait_seconds > 0


def test_depth_is_measured_past_many_running_jobs_and_while_the_loop_is_blocked(deployment):
    send = deployment.producer(APP)
    send("send('hold', 'held', times=250)")
    deployment.worker(f"-m arq {APP}.WorkerSettings")
    now_when(lambda now: now.workers[0].busy == 250, "the jobs to start")
    Figures().wait_for_executions(1)  # the cron job
    send("send('block', 'blocking')")
    now_when(lambda now: now.workers[0].busy == 251, "the loop to be blocked")
    send("send('fail', times=300)")
    now = now_when(lambda now: queue_in(now, "arq:queue").depth == 300, "the backlog")
    assert queue_in(now, "arq:queue").waiting_classes == {"fail": 20}


def test_a_job_that_a_shutdown_cancels_is_a_retry(deployment):
    deployment.producer(APP)("send('hold', 'held')")
    worker = deployment.worker(f"-m arq {APP}.WorkerSettings")
    now_when(lambda now: "hold" in [run.job_class for run in now.running], "the job to start")
    assert worker.stop() == 0
    assert Figures().counts()["hold"] == (0, 0, 1)


@pytest.mark.parametrize("hook", ["on_job_start", "on_job_end", "after_job_end"])
def test_a_hook_that_raises_fails_its_job_once(work_off, hook):
    async def job(ctx):
        pass

    async def fail(ctx):
        raise KeyError("no session")

    with contextlib.suppress(KeyError):  # arq may end with it
        work_off(lambda redis: redis.enqueue_job("job"), arq.func(job, name="job"), **{hook: fail})

    assert histostore.flush(timeout=60)
    [job] = Figures().jobs().values()
    assert (job.job_class, job.executions, job.failures) == ("job", 1, 1)
    assert [error.error_type for error in histostore.Metrics().errors().errors] == ["KeyError"]


def test_measuring_loads_no_arguments(server):
    class Exits:
        def __reduce__(self):
            return pytest.exit, ("an argument was loaded",)

    settings = arq.connections.RedisSettings.from_dsn(server.url)

    async def send():
        async with await arq.create_pool(settings) as redis:
            await redis.enqueue_job("job", Exits(), "x" * 3_000_000)

    asyncio.run(send())
    before = server.client.info("stats")["total_net_output_bytes"]
    [waiting] = ArqBroker({"redis_settings": settings}).measure(["arq:queue"]).values()
    assert server.client.info("stats")["total_net_output_bytes"] - before < 50_000
    assert (waiting.depth, waiting.classes) == (1, {"job": 1})
