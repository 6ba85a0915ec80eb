import enum
import time
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pytest

import histostore
from histostore.buckets import UPPER_EDGES_MICROSECONDS
from tests.support.programs import run_program
from tests.support.waiting import wait_until


def flushed(metrics, job_class="job", **parameters):
    assert histostore.flush(30)
    return metrics.job(job_class, **parameters)


def test_15_25_and_50_ms_fill_the_first_second_and_fourth_buckets(metrics):
    for seconds in (0.015, 0.025, 0.050):
        histostore.record("job", seconds)
    assert list(flushed(metrics).histogram) == [1, 1, 0, 1] + [0] * 22


def test_an_edge_belongs_to_the_bucket_above_it_in_whole_microseconds(metrics):
    for edge in UPPER_EDGES_MICROSECONDS:
        histostore.record("under", (edge - 0.6) / 1e6)
        histostore.record("on", edge / 1e6)
        histostore.record("on", (edge - 0.4) / 1e6)
    assert list(flushed(metrics, "under").histogram) == [1] * 25 + [0]
    assert list(flushed(metrics, "on").histogram) == [0] + [2] * 25


@pytest.mark.parametrize("period", ["1h", "72h"])
@pytest.mark.parametrize("batches", [1, 10])
def test_100000_runs_in_one_bucket_and_minute_read_back(period, batches, metrics):
    now = time.time()
    for _ in range(batches):
        for _ in range(100_000 // batches):
            histostore.record("job", 0.025, at=now, wait_seconds=1)
            histostore.record("job", 0.025, at=now, outcome="failure")
        assert histostore.flush(30)
    report = flushed(metrics, period=period)
    assert (report.histogram[1], report.failures) == (100_000, 100_000)
    assert (report.total_seconds, report.mean_wait_seconds) == (2500, 1)


def test_sums_past_their_fields_stay_exact(configure):
    configure(insights=True)
    year, now = 365 * 86_400, time.time()
    for _ in range(12):
        histostore.record("job", year, cpu_seconds=year, heap_growth_bytes=-(2**38), at=now)
        assert histostore.flush(30)
    report = flushed(histostore.Metrics())
    assert (report.total_seconds, report.max_seconds) == (12 * year, year)
    assert (report.mean_cpu_seconds, report.heap_growth_bytes) == (year, -12 * 2**38)


def test_failures_and_retries_are_counted_and_wait_but_are_never_timed(configure):
    configure(insights=True)
    histostore.record("job", 1, wait_seconds=-5)
    for outcome in ("failure", "retry"):
        histostore.record(
            "job", 9, outcome=outcome, wait_seconds=3, cpu_seconds=1, peak_memory_bytes=1
        )
    report = flushed(histostore.Metrics())
    assert (report.executions, report.failures, report.retries) == (3, 1, 1)
    assert (report.mean_seconds, report.max_seconds, report.mean_wait_seconds) == (1, 1, 2)
    assert (report.mean_cpu_seconds, report.peak_memory_bytes) == (None, None)


def test_maxima_keep_the_greatest_across_batches(configure):
    configure(insights=True)
    now = time.time()
    for seconds, peak in ((2, 500), (5, 900), (3, 0)):
        histostore.record("job", seconds, peak_memory_bytes=peak, at=now)
        assert histostore.flush(30)
    report = flushed(histostore.Metrics())
    assert (report.max_seconds, report.peak_memory_bytes) == (5, 900)


def test_any_name_comes_back_as_typed(metrics):
    names = ["App::Job", "a|b", "{x}", "a/b", " a b ", "Отчёт", "📨", 'a","b', "a\0\n\\", "я" * 512]
    for name in names:
        histostore.record(name, 0.1, queue=name)
    assert histostore.flush(30)
    assert {job.job_class for job in metrics.jobs().jobs} == set(names)
    assert {queue.queue for queue in metrics.queues().queues} == set(names)


def test_other_kinds_of_number_and_string_work(metrics):
    class Queue(str, enum.Enum):
        MAIL = "mail"

    for seconds in (2, Decimal("2"), np.float32(2), np.int64(2)):
        histostore.record("job", seconds, queue=Queue.MAIL)
    assert flushed(metrics, queue="mail").total_seconds == 8


def test_a_run_belongs_to_the_minute_in_which_it_ended(metrics):
    minute = int(time.time() // 60) * 60 - 600
    in_tokyo = datetime.fromtimestamp(minute + 60, timezone(timedelta(hours=9)))
    for at in (minute + 300, minute + 59.999, in_tokyo, minute - 0.001, minute):
        histostore.record("job", 500, at=at)
        assert histostore.flush(30)
    steps = [(step.at.timestamp() - minute, step.executions) for step in flushed(metrics).series]
    assert steps == [(-60, 1), (0, 2), (60, 1), (300, 1)]


@pytest.mark.parametrize(
    "wrong",
    [
        {"seconds": -0.1},
        {"seconds": float("nan")},
        {"seconds": float("inf")},
        {"seconds": 10**400},
        {"seconds": "0.1"},
        {"seconds": True},
        {"job_class": ""},
        {"job_class": "x" * 513},
        {"job_class": "\ud800"},
        {"job_class": None},
        {"job_class": ["job"]},
        {"queue": " "},
        {"outcome": "failed"},
        {"wait_seconds": float("nan")},
        {"cpu_seconds": -1},
        {"peak_memory_bytes": -1},
        {"heap_growth_bytes": float("nan")},
        {"at": datetime(2026, 1, 1)},
        {"at": 1_798_275_089_375},  # milliseconds
        {"at": float("nan")},
        {"at": 10**400},
        {"at": "now"},
    ],
    ids=lambda wrong: ascii(wrong)[:30],
)
def test_a_wrong_argument_is_named_and_stores_nothing(wrong, metrics):
    with pytest.raises((ValueError, TypeError), match=next(iter(wrong))):
        histostore.record(**{"job_class": "job", "seconds": 0.1, "wait_seconds": 1, **wrong})
    assert histostore.flush(30)
    assert metrics.contents().last_run_at is None


def test_past_2000_pairs_new_ones_count_under_other(metrics, caplog):
    for number in range(2050):
        histostore.record(f"job{number}", 0.1)
    histostore.record("job0", 0.1)
    assert flushed(metrics, "(other)").executions == 50
    assert (len(metrics.jobs().jobs), metrics.job("job0").executions) == (2001, 2)
    assert caplog.text.count("(other)") == 1


def test_the_sender_writes_unasked(configure):
    configure(flush_interval=0.05)
    histostore.record("job", 0.1)
    wait_until(lambda: histostore.Metrics().job("job").executions == 1, "the sender")


def test_exit_writes_what_the_sender_has_not(worker_env, metrics):
    env = {**worker_env, "HISTOSTORE_FLUSH_INTERVAL": "1h"}
    assert run_program("import histostore; histostore.record('job', 1)", env).stderr == ""
    assert metrics.job("job").executions == 1


def test_configure_sends_earlier_runs_where_they_were_bound(configure, metrics, namespace):
    histostore.record("job", 1)
    configure(namespace=f"{namespace}:next")
    histostore.record("job", 2)
    assert flushed(histostore.Metrics()).total_seconds == 2
    assert metrics.job("job").total_seconds == 1


def test_collecting_an_earlier_configuration_runs_no_exit_hook(worker_env, metrics):
    source = """
        import gc, multiprocessing.util, os, threading, histostore
        gc.disable()
        histostore.record("before", 1)
        (sender,) = set(threading.enumerate()) - {threading.main_thread()}
        earlier = [histostore.process.runtime.runtime()]
        earlier.append(earlier)
        histostore.configure()
        sender.join()
        histostore.record("after", 1)
        del earlier
        gc.collect()
        os._exit(0)
    """
    run_program(source, {**worker_env, "HISTOSTORE_FLUSH_INTERVAL": "1h"})
    assert [job.job_class for job in metrics.jobs().jobs] == ["before"]


def test_import_is_idle_and_a_worker_stays_light(worker_env):
    source = """
        import os, sys, threading
        files = os.listdir("/proc/self/fd")
        import histostore
        assert threading.active_count() == 1 and os.listdir("/proc/self/fd") == files
        with histostore.track("job"):
            pass
        assert histostore.flush(30)
        print(sorted({"numpy", "flask", "plotly", "click", "rich"} & sys.modules.keys()))
    """
    assert run_program(source, {**worker_env, "HISTOSTORE_INSIGHTS": "on"}).stdout == "[]\n"


@pytest.mark.parametrize(
    ("variable", "text", "log"),
    [("HISTOSTORE_ENABLED", "off", ""), ("HISTOSTORE_NAMESPACE", "a b", "HISTOSTORE_NAMESPACE")],
)
def test_switched_off_or_misconfigured_it_records_nothing(variable, text, log, worker_env, metrics):
    source = """
        import threading, histostore
        for _ in range(3):
            histostore.record("job", 1)
            with histostore.track("job"):
                pass
        assert histostore.flush() and threading.active_count() == 1
    """
    stderr = run_program(source, {**worker_env, variable: text}).stderr
    assert log in stderr and len(stderr.splitlines()) == bool(log)
    assert metrics.jobs().jobs == ()
