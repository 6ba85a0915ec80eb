"""The status of a process that uses `track` or `begin`, and the depths that a loop reports."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest

import histostore
from histostore.process.live import waiting_of
from histostore.process.queue_sampler import QueueSampler
from histostore.process.runtime import runtime
from histostore.query.now import drain_seconds
from histostore.storage.schema.live import Waiting
from tests.support.now import functions_of, now_when, queue_in
from tests.support.waiting import wait_until


@pytest.fixture
def quick(configure):
    configure(flush_interval=0.05, insights=True)
    return histostore.Metrics()


@contextlib.contextmanager
def program(source, env):
    source = "import histostore, sys, time\n" + textwrap.dedent(source)
    with subprocess.Popen([sys.executable, "-c", source], env=env, stdin=subprocess.PIPE) as worker:
        try:
            yield worker
        finally:
            worker.kill()


def test_each_thread_shows_its_own_line_oldest_first_and_no_local(quick):
    done = threading.Event()

    def wait_for_bank(card_number="4111-secret"):
        done.wait()

    def job(number):
        with histostore.track("charge", queue="pay", job_id=number), histostore.track("step"):
            wait_for_bank() if number else done.wait()

    threads = [threading.Thread(target=job, args=[number]) for number in range(2)]
    try:
        for count, thread in enumerate(threads, 1):
            thread.start()
            # A first stack may be from before the thread got to its wait.
            report = now_when(lambda now, n=count: "wait" in functions_of(now.running[n - 1]), "it")
    finally:
        done.set()

    assert [(run.job_id, run.location.function) for run in report.running] == [
        ("0", "job"),
        ("1", "wait_for_bank"),
    ]
    assert (report.workers[0].busy, report.workers[0].slots) == (2, None)
    assert queue_in(report, "pay").depth is None and "secret" not in str(report.to_dict())
    now_when(lambda now: now.workers and not now.running, "the runs to end")


def test_each_asyncio_task_shows_what_it_awaits(quick):
    async def fetch(event):
        await event.wait()

    @histostore.track("decorated")
    async def decorated(event):
        await fetch(event)

    async def in_block(event):
        with histostore.track("block"):
            await event.wait()

    def do_both_wait(now):
        return [functions_of(run)[-1] for run in now.running] == ["wait", "wait"]

    async def main():
        event = asyncio.Event()
        tasks = [asyncio.create_task(job(event)) for job in (decorated, in_block)]
        try:
            return await asyncio.to_thread(now_when, do_both_wait, "stacks")
        finally:
            event.set()
            await asyncio.gather(*tasks)

    assert [functions_of(run) for run in asyncio.run(main()).running] == [
        ["decorated", "fetch", "wait"],
        ["in_block", "wait"],
    ]


def test_a_thousand_deep_greenlets_with_huge_ids_are_cut_and_said_to_be(worker_env, metrics):
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent
        sys.setrecursionlimit(2000)
        def descend(depth):
            descend(depth - 1) if depth else time.sleep(600)
        def job(number):
            with histostore.track("deep", job_id=f"{number}" + "x" * 100_000):
                descend(1000 if number < 30 else 0)
        gevent.joinall([gevent.spawn(job, number) for number in range(1000)])
    """
    with program(source, worker_env):
        report = now_when(lambda now: now.workers[0].busy == 1000 and now.running[19].stack, "all")

    assert (len(report.running), report.running_left_out) == (100, 900)
    assert "100 of 1,000" in report.warnings[0]
    first = report.running[0]
    assert (len(first.job_id), functions_of(first)) == (127, ["descend"] * 39 + ["sleep"])
    assert first.frames_left_out > 960
    assert sum(run.stack is not None for run in report.running) == 20


@pytest.mark.parametrize("hours", [-30, 0.5])
def test_ages_and_silence_do_not_depend_on_the_workers_clock(hours, worker_env, metrics):
    source = f"""
        clock = time.time
        time.time = lambda: clock() + {hours} * 3600
        run = histostore.begin("job", job_id=1)
        sys.stdin.read()
    """
    with program(source, worker_env) as worker:
        report = now_when(lambda now: now.running and now.workers[0].state == "alive", "the run")
        assert 0 <= report.running[0].age_seconds < 120
        assert 0 <= (report.at - report.workers[0].started_at).total_seconds() < 120
        worker.send_signal(signal.SIGSTOP)
        [silent] = now_when(lambda now: now.workers[0].state == "silent", "silence").workers
        assert [run.job_id for run in silent.last_running] == ["1"]
        worker.send_signal(signal.SIGCONT)
        now_when(lambda now: now.running, "it to come back")
        worker.stdin.close()
        worker.wait()
    assert metrics.now().workers == ()


@pytest.mark.parametrize("key", ["live:workers", "inbox:2", "inbox:2:state", "inbox:2:guards"])
def test_a_running_worker_replaces_a_key_of_another_type(key, server, configure, namespace):
    configure(url=server.url, flush_interval=0.05)
    name = f"{namespace}:{{qp}}:{key}"
    with histostore.track("job"):
        now_when(lambda now: now.running, "the run")
        server.client.pipeline().delete(name).rpush(name, "stranger").execute()
        histostore.record("other", 1)
        wait_until(lambda: server.client.type(name) != b"list", "the key to be replaced")
        now_when(lambda now: now.running, "the run")
        wait_until(lambda: histostore.Metrics().job("other").executions == 1, "the other run")


def test_a_store_that_refuses_writes_makes_nobody_vanish(server, worker_env, configure):
    configure(url=server.url, insights=True)
    metrics = histostore.Metrics()
    env = {**worker_env, "HISTOSTORE_URL": server.url}
    with program("run = histostore.begin('job'); sys.stdin.read()", env):
        now_when(lambda now: now.running, "the run")
        server.client.config_set("maxmemory", 1)
        report = now_when(lambda now: now.workers[0].state == "silent", "silence")
        assert report.store_outage and metrics.restarts().vanished == ()
        server.client.config_set("maxmemory", 0)
        now_when(lambda now: now.running, "it to come back")
        assert metrics.restarts().vanished == ()
    wait_until(lambda: metrics.restarts().vanished, "the killed worker to vanish")
    assert metrics.jobs().jobs == ()
    assert all(server.client.pttl(key) != -1 for key in server.client.scan_iter())


def test_a_process_that_only_records_or_has_live_off_is_no_worker(configure):
    configure()
    histostore.record("job", 1)
    assert histostore.flush(30) and histostore.Metrics().now().workers == ()
    configure(live=False)
    with histostore.track("job"):
        histostore.record_queue("mail", 3)
        assert histostore.flush(30)
        report = histostore.Metrics().now()
    assert (report.workers, report.running, report.queues) == ((), (), ())


def test_a_loop_reports_its_own_queue(metrics):
    for depth in (50, 7):
        histostore.record_queue("inbox", depth, oldest_age_seconds=depth * 2)
    histostore.record_queue("outbox", 3)
    assert histostore.flush(30)

    figures = [(q.queue, q.depth, q.oldest_age_seconds, q.workers) for q in metrics.now().queues]
    assert figures == [("inbox", 7, 14, 0), ("outbox", 3, None, 0)]
    [backlog] = metrics.backlog(queue="inbox").queues
    deepest = max(backlog.points, key=lambda point: point.depth)
    assert (deepest.depth, deepest.oldest_age_seconds, deepest.busy_share) == (50, 100, None)


def test_an_absurd_stamp_is_no_age():
    waiting = waiting_of([("job", 1.0), ("job", time.time() - 60)])
    assert (waiting.depth, waiting.oldest_age_seconds) == (2, pytest.approx(60, abs=30))


@pytest.mark.parametrize("arguments", [("", 1), ("q", -1), ("q", 1.5), ("q", "3")])
def test_a_wrong_depth_is_refused(arguments):
    with pytest.raises((TypeError, ValueError), match=r"queue|depth"):
        histostore.record_queue(*arguments)


class CountingBroker:
    def __init__(self):
        self.asked = []

    def queue_names(self):
        return ["mail"]

    def measure(self, queues):
        self.asked.append(queues)
        return {"mail": Waiting(12)}


def test_fifty_workers_ask_the_broker_once_in_an_interval(configure):
    configure(sample_interval="10m")
    broker = CountingBroker()
    for _ in range(50):
        QueueSampler(runtime().settings, broker, runtime().add_row).sample()

    assert broker.asked == [["mail"]]
    assert queue_in(histostore.Metrics().now(), "mail").depth == 12


def test_a_broker_that_hangs_delays_no_flush_and_no_exit(worker_env, metrics):
    source = """
        import threading
        from histostore.process.live import WorkerInfo
        from histostore.process.runtime import restart, runtime
        asked = threading.Event()
        class Hanging:
            def queue_names(self): return ["mail"]
            def measure(self, queues): asked.set(); time.sleep(600)
        restart(worker=WorkerInfo("w", lambda: ["mail"], lambda: 1, broker=Hanging()))
        runtime().start()
        asked.wait()
        histostore.record("job", 1)
        assert histostore.flush(30)
    """
    with program(source, worker_env) as worker:
        assert worker.wait(60) == 0
    assert metrics.job("job").successes == 1


@pytest.mark.parametrize(
    ("depths", "expected"),
    [
        ([0, 500, 400, 300, 200], 20),
        ([900, 800, 790, 795, 700, 600], pytest.approx(95, abs=1)),
        ([100, 200, 300], None),
        ([500, 300, 100, 100, 100, 100], None),
        ([40, 52, 38, 51, 37, 50, 36], None),
        ([5, 9, 4], None),
        ([30, 20, 0], None),
        ([], None),
    ],
)
def test_a_queue_drains_at_its_recent_rate_or_not_at_all(depths, expected):
    assert drain_seconds([(10.0 * n, depth) for n, depth in enumerate(depths)]) == expected


def test_taking_a_stack_survives_a_collection_at_any_point(worker_env):
    source = """
        import gc, threading
        from histostore.process.stacks import frames_of, thread_frames
        def take():  # a new frame for each call, of which Python must then make an object
            return frames_of(threading.get_ident(), None, thread_frames())
        gc.freeze()  # so that the full collections below are quick
        for threshold in [*range(1, 12)] * 20:
            gc.collect()
            gc.set_threshold(threshold)
            garbage = [threading.local()]
            garbage.append(garbage)
            del garbage
            assert take() and gc.isenabled()
    """
    with program(source, worker_env) as worker:
        assert worker.wait(60) == 0
