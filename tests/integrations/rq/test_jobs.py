"""What RQ's real workers record of their jobs."""

import time
from datetime import timedelta

import pytest
import rq

import histostore
from histostore.integrations import rq as integration
from histostore.integrations.rq.jobs import facts_of
from tests.integrations.figures import MB, errors_of
from tests.integrations.harness import WorkerCommand
from tests.integrations.rq import jobs
from tests.integrations.rq.conftest import JOBS
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

every_worker = pytest.mark.parametrize("kind", ["Worker", "SimpleWorker", "SpawnWorker"])
IS_RQ_2 = rq.VERSION.startswith("2.")


@every_worker
def test_every_attempt_is_counted_once_under_its_name_and_queue(kind, queue, work_off, figures):
    mail = rq.Queue("mail", connection=queue.connection)
    queue.enqueue(jobs.nap)
    queue.enqueue(jobs.nap, result_ttl=0)
    mail.enqueue(jobs.nap)
    queue.enqueue(jobs.nap_async)
    queue.enqueue(jobs.fail)
    queue.enqueue(jobs.fail_every_time, retry=rq.Retry(max=2))
    queue.enqueue(jobs.ask_for_retry)
    queue.enqueue(jobs.leave)
    queue.enqueue(jobs.overrun, job_timeout=1)
    queue.enqueue(jobs.succeed_before_bad_callback, on_success=rq.Callback(jobs.bad_callback))
    queue.enqueue(JOBS + "missing")

    worker = work_off(kind, "default", "mail")

    assert figures.counts(queue="mail") == {"nap": (1, 0, 0)}
    assert figures.counts(queue="default") == {
        "nap": (2, 0, 0),
        "nap_async": (1, 0, 0),
        "fail": (0, 1, 0),
        "fail_every_time": (0, 1, 2),
        "ask_for_retry": (0, 1, 2),
        "leave": (0, 1, 0),
        "overrun": (0, 1, 0),
        "succeed_before_bad_callback": (0, 1, 0),
        "missing": (0, 1, 0),
    }
    if not (kind == "SpawnWorker" and IS_RQ_2):
        assert ("missing", "histostore.errors.NotRegistered") in errors_of(figures.metrics)
    assert figures.restarts() == []
    assert "histostore's" not in worker.log


@every_worker
def test_the_name_option_tells_wrapped_jobs_apart(kind, queue, work_off, figures):
    queue.enqueue(jobs.nap, seconds=0.01)
    queue.enqueue(jobs.nap)

    worker = work_off(f"{JOBS}Naming{kind}", "--name", "first")

    assert figures.counts() == {"nap 0.01": (1, 0, 0), "nap": (1, 0, 0)}
    assert "rq:worker:first" in worker.log or "Worker first" in worker.log


def test_the_constructor_takes_a_function_or_a_text_as_name(queue, figures):
    queue.enqueue(jobs.nap)
    connection = queue.connection
    assert integration.Worker([queue], name="first", connection=connection).name == "first"

    worker = integration.SimpleWorker([queue], name=lambda *_: "wrapped", connection=connection)
    job = queue.jobs[0]

    assert isinstance(worker.name, str)
    assert worker._WorkerMixin__attempts.job(*facts_of(job)).job_class == "wrapped"


@every_worker
def test_methods_of_different_classes_keep_different_names(kind, queue, work_off, figures):
    for method in (jobs.Invoice().send, jobs.Invoice.purge, jobs.Newsletter().send):
        queue.enqueue(method)
    queue.enqueue(jobs.Newsletter())

    work_off(kind)

    names = ("Invoice.send", "Invoice.purge", "Newsletter.send", "Newsletter.__call__")
    assert figures.counts() == dict.fromkeys(names, (1, 0, 0))


@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker"])
def test_a_job_that_cannot_be_unpickled_is_one_failure(kind, queue, work_off, figures):
    queue.enqueue(jobs.nap, jobs.Unreadable())

    work_off(kind)

    assert figures.counts() == {"nap": (0, 1, 0)}


@every_worker
def test_run_time_is_the_function_alone(kind, queue, work_off, figures):
    queue.enqueue(jobs.nap, 0.3)
    queue.enqueue(jobs.succeed_before_slow_callback, on_success=rq.Callback(jobs.slow_callback))

    work_off(kind)

    stored = figures.jobs()
    assert stored["nap"].total_seconds >= 0.3
    assert stored["succeed_before_slow_callback"].total_seconds < 1
    assert sum(figures.metrics.job(JOBS + "nap").histogram[7:]) == 1


@every_worker
def test_wait_runs_from_enqueueing_to_the_start(kind, queue, work_off, figures):
    job = queue.enqueue(jobs.nap)
    job.enqueued_at -= timedelta(seconds=300)
    job.save()
    queue.connection.hdel(queue.enqueue(jobs.nap_async).key, "enqueued_at")
    began = time.time()

    work_off(kind)

    stored = figures.jobs()
    assert 300 <= stored["nap"].mean_wait_seconds <= 301 + time.time() - began
    assert stored["nap_async"].successes == 1
    assert stored["nap_async"].mean_wait_seconds is None


def test_neither_a_countdown_nor_the_delay_of_a_retry_is_wait(queue, start, figures):
    worker = start("Worker", "--with-scheduler")
    worker.wait_for_log("Listening on")
    sent_at = time.time()
    queue.enqueue_in(timedelta(seconds=4), jobs.nap)
    queue.enqueue(jobs.fail, retry=rq.Retry(max=1, interval=4))

    figures.wait_for_executions(3)

    assert figures.counts() == {"nap": (1, 0, 0), "fail": (0, 1, 1)}
    other_seconds = time.time() - sent_at - 3  # RQ rounds a due time down to its second
    assert all(j.mean_wait_seconds * j.executions < other_seconds for j in figures.jobs().values())


@every_worker
def test_cpu_and_peak_memory_belong_to_each_job(kind, queue, work_off, figures):
    if kind == "SimpleWorker":
        queue.enqueue(jobs.nap_async)  # a horse has no need to warm up
    queue.enqueue(jobs.spike, 150)
    queue.enqueue(jobs.burn, 0.3)
    queue.enqueue(jobs.nap, 0.5)

    work_off(kind)

    stored = figures.jobs()
    if kind == "SpawnWorker" and IS_RQ_2:
        assert {(job.mean_cpu_seconds, job.peak_memory_bytes) for job in stored.values()} == {
            (None, None)
        }
        return
    assert stored["burn"].mean_cpu_seconds == pytest.approx(0.3, abs=0.1)
    assert stored["nap"].cpu_share < 0.2
    extra_bytes = stored["spike"].peak_memory_bytes - stored["nap"].peak_memory_bytes
    assert extra_bytes == pytest.approx(150 * MB, rel=0.1)


def test_the_heap_is_read_outside_a_jobs_time_limit(queue, work_off, tmp_path):
    for _ in range(5):
        queue.enqueue("tests.integrations.heap_readings.note_readings", str(tmp_path / "readings"))

    work_off("SimpleWorker", HEAP_SAMPLING="1")

    assert set((tmp_path / "readings").read_text().split()) == {"outside"}


@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker"])
def test_heap_growth_is_left_out_for_a_horse(kind, queue, work_off, figures):
    for _ in range(21):
        queue.enqueue(jobs.leak, 100)

    work_off(kind, HEAP_SAMPLING="1")

    growth_bytes = figures.jobs()["leak"].heap_growth_bytes
    if kind == "Worker":
        assert growth_bytes is None
    else:
        assert growth_bytes == pytest.approx(20 * 100 * 1024, rel=0.35)


def test_with_insights_off_jobs_and_crashes_are_counted_and_nothing_else(queue, work_off, figures):
    queue.enqueue(jobs.burn, 0.01)
    queue.enqueue(jobs.die, 9)

    work_off(INSIGHTS="false")

    assert figures.counts() == {"burn": (1, 0, 0), "die": (0, 1, 0)}
    stored = figures.jobs()["burn"]
    assert (stored.mean_cpu_seconds, stored.peak_memory_bytes) == (None, None)
    assert (figures.restarts(), figures.fleet()) == ([("crashed", "die", "SIGKILL")], {})


def test_a_disabled_worker_runs_its_jobs_and_records_nothing(queue, work_off, figures):
    job = queue.enqueue(jobs.nap)

    work_off(ENABLED="false")

    assert job.is_finished
    assert (figures.counts(), figures.fleet()) == ({}, {})


def test_a_horse_costs_the_store_no_connection_and_no_round_trip(queue, start, server, namespace):
    worker = start(f"{JOBS}OnlyRecording", URL=server.url, FLUSH_INTERVAL="1h")
    metrics = histostore.Metrics(server.url, namespace=namespace)
    wait_until(lambda: metrics.now().workers, "the worker's first flush", timeout=60)
    server.client.config_resetstat()
    for _ in range(30):
        queue.enqueue(jobs.nap)
    worker.wait_for_log("Job OK", count=30)

    traffic = server.client.info("stats")
    assert traffic["total_connections_received"] == 0
    assert traffic["total_reads_processed"] < 10  # the first flush may have been ending
    assert worker.stop() == 0
    assert metrics.job(f"{JOBS}nap").successes == 30


def test_a_horse_costs_the_broker_no_connection_and_no_round_trip(queue, work_off):
    def traffic_of(worker_class):
        queue.connection.flushall()
        queue.connection.config_resetstat()
        for _ in range(40):
            queue.enqueue(jobs.nap)
        work_off(worker_class)
        return queue.connection.info("stats")

    began = time.monotonic()
    with_us = traffic_of(f"{JOBS}OnlyRecording")
    cron_reads = time.monotonic() - began  # one a second
    without_us = traffic_of("rq.Worker")

    assert with_us["total_connections_received"] < without_us["total_connections_received"] + 5
    assert (
        with_us["total_commands_processed"]
        < without_us["total_commands_processed"] + cron_reads + 20
    )


def test_what_a_job_tracks_in_its_horse_is_kept_and_leaves_the_peak(queue, work_off, figures):
    queue.enqueue(jobs.spike_before_inner_step)

    work_off()

    assert figures.counts() == {"spike_before_inner_step": (1, 0, 0), "inner step": (1, 0, 0)}
    assert figures.jobs()["spike_before_inner_step"].peak_memory_bytes > 100 * MB


def test_a_job_sees_the_environment_that_it_would_without_us(queue, work_off):
    with_us = queue.enqueue(jobs.list_environment)
    work_off()
    without_us = queue.enqueue(jobs.list_environment)
    work_off("rq.Worker")

    assert with_us.return_value() == without_us.return_value() != None  # noqa: E711


def test_a_job_that_takes_over_our_descriptors_is_counted_once(queue, work_off, figures, tmp_path):
    queue.enqueue(jobs.reuse_descriptors, str(tmp_path / "own"))

    work_off()

    assert (tmp_path / "own").read_bytes() == b""
    assert figures.counts() == {"reuse_descriptors": (1, 0, 0)}
    assert figures.restarts() == []


@pytest.mark.parametrize("kind", ["Billing", "SimpleBilling"])
def test_a_subclass_sets_the_supervisor_and_what_to_ignore(kind, queue, start, figures):
    for function in (jobs.nap, jobs.Invoice().send, jobs.Newsletter().send):
        queue.enqueue(function)

    start(JOBS + kind)
    figures.wait_for_executions(1)

    assert list(figures.wait_for_fleet()) == ["billing"]
    assert figures.counts() == {"Newsletter.send": (1, 0, 0)}


def test_the_constructor_takes_the_same_options(queue, worker_env, broker, figures):
    queue.enqueue(jobs.nap, 1.5)
    queue.enqueue(jobs.nap_async)
    program = (
        "import redis; from histostore.integrations.rq import Worker;"
        f"Worker(['default'], connection=redis.from_url({broker.url!r}),"
        "supervisor='by hand', ignore='*.nap').work(burst=True)"
    )

    with WorkerCommand(["-c", program], {**worker_env, "HISTOSTORE_INSIGHTS": "1"}) as worker:
        assert worker.wait() == 0

    assert figures.counts() == {"nap_async": (1, 0, 0)}
    assert list(figures.fleet()) == ["by hand"]


@pytest.mark.parametrize("namer", ["name_by_profile_rate", "in_script", "huge"])
def test_a_spawned_horse_has_what_was_given_in_code(namer, queue, worker_env, broker, figures):
    queue.enqueue(jobs.nap)
    queue.enqueue(jobs.nap_async)
    program = (
        "import histostore, redis; from histostore.integrations.rq import SpawnWorker\n"
        f"from {jobs.__name__} import name_by_profile_rate\n"
        "def in_script(*facts): return name_by_profile_rate(*facts)\n"
        "import functools; huge = functools.partial(name_by_profile_rate); huge.x = 'x' * 10**6\n"
        "histostore.configure(profile_rate=0)\n"
        f"SpawnWorker(['default'], connection=redis.from_url({broker.url!r}), ignore='*.nap',"
        f"name={namer}).work(burst=True)"
    )

    with WorkerCommand(["-c", program], worker_env) as worker:
        assert worker.process.wait(240) == 0

    is_named = namer == "name_by_profile_rate" or IS_RQ_2  # there the worker records the job
    assert figures.counts() == {"nap_async at 0" if is_named else "nap_async": (1, 0, 0)}
    assert worker.log.count("cannot import") == (0 if is_named else 1)


@pytest.mark.parametrize("kind", ["Mixed", "MixedTwice"])
def test_the_mixin_counts_once_however_often_it_is_named(kind, queue, work_off, figures):
    queue.enqueue(jobs.nap)

    work_off(JOBS + kind)

    assert figures.counts() == {"nap": (1, 0, 0)}


def test_a_mixin_that_would_never_be_called_is_refused():
    with pytest.raises(TypeError, match="list WorkerMixin before"):
        type("Backwards", (rq.Worker, integration.WorkerMixin), {})


def test_bad_options_are_refused_before_the_worker_starts(queue):
    with pytest.raises(ValueError, match="supervisor"):
        integration.Worker([queue], connection=queue.connection, supervisor="")
    with pytest.raises(TypeError, match="name patterns"):
        integration.Worker([queue], connection=queue.connection, ignore=[jobs.nap])


def test_a_fault_in_the_integration_is_logged_once_and_jobs_go_on(queue, work_off):
    sent = [queue.enqueue(jobs.nap) for _ in range(3)]

    worker = work_off(JOBS + "Faulty")

    assert all(job.is_finished for job in sent)
    assert worker.log.count("jobs go on") == 1


def test_jobs_run_while_the_store_is_down(queue, work_off):
    sent = [queue.enqueue(jobs.nap) for _ in range(3)]

    with RedisServer() as store, store.frozen():
        work_off(URL=store.url, FLUSH_INTERVAL="0.2")

    assert all(job.is_finished for job in sent)


@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker"])
def test_errors_are_the_jobs_own_with_their_ids(kind, queue, work_off, figures):
    failing = queue.enqueue(jobs.fail, retry=rq.Retry(max=1))
    overrunning = queue.enqueue(jobs.overrun, job_timeout=1)
    expected = {
        ("fail", "RuntimeError"): (2, "fail", failing.id),
        ("overrun", "rq.timeouts.JobTimeoutException"): (1, "overrun", overrunning.id),
    }
    if kind == "Worker":
        expected["die", "histostore.errors.WorkerLost"] = 1, None, queue.enqueue(jobs.die, 9).id

    work_off(kind, "--name", "ann")

    assert errors_of(figures.metrics) == expected
    assert {error.example.worker for error in figures.metrics.errors().errors} == {"ann"}


def test_a_failure_callback_hides_no_error_of_the_jobs_own(queue, work_off, figures):
    queue.enqueue(jobs.nap, "no number", on_failure=rq.Callback(jobs.fail_to_report))

    work_off("SimpleWorker")

    assert figures.counts() == {"nap": (0, 1, 0)}
    assert [error.error_type for error in figures.metrics.errors().errors] == ["TypeError"]
