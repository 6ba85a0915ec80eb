import time

import histostore
from histostore.journal import unsent
from histostore.storage.schema.tables import DROPS
from histostore.storage.write.writer import GUARD_SECONDS
from tests.faults.test_outages import out_of_memory
from tests.support.programs import run_program
from tests.support.proxy import LossyProxy
from tests.support.servers import free_port
from tests.support.waiting import wait_until


def record_minutes(minutes, classes=200):
    """Record one run of each class in each of the last minutes, and return those minutes."""
    now = int(time.time() // 60) * 60
    starts = [now - 60 * back for back in reversed(range(minutes))]
    for start in starts:
        for number in range(classes):
            histostore.record(f"job{number}", 0.1, at=start)
    return starts


def dropped_runs():
    return sum(totals["runs"] for _, totals in histostore.Metrics()._store.snapshot().totals(DROPS))


def fail_a_flush(caplog):
    assert not histostore.flush(0)
    wait_until(lambda: "cannot write" in caplog.text, "a failed flush")


def test_an_hour_of_200_classes_waits_whole(server, configure, caplog):
    configure(url=server.url, flush_interval="1h")
    server.stop()
    minutes = record_minutes(60)
    fail_a_flush(caplog)
    server.start()
    assert histostore.flush(60)
    steps = histostore.Metrics().series(period="2h").series
    assert {step.at.timestamp(): step.executions for step in steps} == dict.fromkeys(minutes, 200)
    assert dropped_runs() == 0


def test_a_bulk_load_past_the_limit_loses_nothing(server, configure, monkeypatch):
    monkeypatch.setattr(unsent, "LIMIT_ROWS", 1500)
    configure(url=server.url, flush_interval="1h")
    record_minutes(100, classes=20)
    assert histostore.flush(60)
    assert sum(job.executions for job in histostore.Metrics().jobs(period="2h").jobs) == 2000
    assert dropped_runs() == 0


def test_past_the_limit_the_oldest_go_and_are_counted(server, configure, caplog, monkeypatch):
    monkeypatch.setattr(unsent, "LIMIT_ROWS", 1500)
    monkeypatch.setattr("histostore.journal.delivery._ROWS_SEALED_AT_ONCE", 250)
    configure(url=server.url, flush_interval="1h")
    server.stop()
    minutes = record_minutes(100, classes=20)
    fail_a_flush(caplog)
    server.start()
    assert histostore.flush(60)

    report = histostore.Metrics().series(period="2h")
    kept = {int(step.at.timestamp()): step.executions for step in report.series}
    assert 1480 < sum(kept.values()) <= unsent.LIMIT_ROWS
    assert [kept[minute] for minute in minutes[-74:]] == [20] * 74
    assert dropped_runs() == 2000 - sum(kept.values())
    assert f"{dropped_runs():,}" in " ".join(report.warnings)
    wait_until(lambda: f"{dropped_runs():,} runs were dropped" in caplog.text, "the last line")


def test_a_batch_that_arrived_unconfirmed_is_not_reported_as_dropped(
    server, configure, caplog, monkeypatch
):
    monkeypatch.setattr(unsent, "LIMIT_ROWS", 3)
    with LossyProxy(server.port) as proxy:
        configure(url=proxy.url, flush_interval="1h")
        histostore.record("job0", 0.1)
        assert histostore.flush(30)
        proxy.loses_replies = True
        record_minutes(10, classes=1)
        fail_a_flush(caplog)
        proxy.loses_replies = False
        assert histostore.flush(30)
        assert histostore.Metrics().job("job0").executions == 11
        assert dropped_runs() == 0


def test_a_batch_that_may_outlive_its_guard_is_counted_and_not_resent(
    server, configure, caplog, monkeypatch
):
    monkeypatch.setattr(unsent, "GUARD_SECONDS", -GUARD_SECONDS)
    configure(url=server.url, flush_interval="1h")
    with out_of_memory(server, None):
        record_minutes(5, classes=1)
        fail_a_flush(caplog)
    assert histostore.flush(30)
    assert histostore.Metrics().jobs().jobs == ()
    assert dropped_runs() == 5


def test_an_hour_of_runs_with_redis_down_add_under_50_mb(worker_env):
    source = """
        import os, time, histostore, psutil
        from histostore.process.runtime import runtime
        names = [f"reports.exports.MonthlyStatement{number:03}" for number in range(200)]
        process, began = psutil.Process(), time.time() - 3600
        before = peak = process.memory_info().rss
        for turn in range(10_000):
            # An hour passes, and the times reach most buckets.
            at, seconds = began + turn * 0.36, 0.015 * 1.5 ** (turn % 20)
            for name in names:
                histostore.record(name, seconds, at=at)
            if turn % 100 == 0:
                # In a real hour the sender has had several turns by now, however busy the host.
                runtime().sender.delivery.take_runs()
                peak = max(peak, process.memory_info().rss)
        assert runtime().sender.delivery.save_the_rest()[0] == 2_000_000
        print(max(peak, process.memory_info().rss) - before, flush=True)
        os._exit(0)
    """
    env = {**worker_env, "HISTOSTORE_URL": f"redis://127.0.0.1:{free_port()}"}
    del env["HISTOSTORE_FLUSH_INTERVAL"]
    assert int(run_program(source, env, timeout=280).stdout) < 50_000_000
