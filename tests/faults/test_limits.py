"""Servers that refuse or lose writes, wrong clocks, and too many series."""

import time
from types import SimpleNamespace

import pytest

import histostore
from histostore.storage.write import writer
from tests.webui.scenes import flush, raised


def warnings():
    return " ".join(histostore.Metrics().jobs().warnings)


@pytest.mark.parametrize("command", ["zadd", "getrange", "hincrby", "ttl", "set"])
def test_a_server_that_denies_a_command_confirms_nothing(server, configure, command):
    server.client.execute_command("ACL", "SETUSER", "default", f"-{command}")
    configure(url=server.url)
    histostore.record("job", 1)
    assert not histostore.flush(0.3)
    server.client.execute_command("ACL", "SETUSER", "default", "+@all")
    flush()
    assert (histostore.Metrics().job("job").executions, warnings()) == (1, "")


def test_after_a_refusal_in_mid_batch_later_batches_wait(server, configure):
    configure(url=server.url)
    histostore.record("job", 1)
    flush()
    server.client.execute_command("ACL", "SETUSER", "default", "-strlen")
    histostore.record("job", 1)
    assert not histostore.flush(0.5)
    server.client.execute_command("ACL", "SETUSER", "default", "+@all")
    flush()
    assert histostore.Metrics().job("job").executions == 2


def test_a_live_writer_notices_that_every_key_was_evicted(server, configure, caplog):
    configure(url=server.url)
    for _ in range(2):
        server.client.flushall()
        assert "eviction" not in caplog.text
        histostore.record("job", 1)
        flush()
    assert "eviction" in caplog.text and "eviction" in warnings()


@pytest.mark.parametrize(("seconds", "word"), [(600, "fast"), (-3 * 86_400, "slow")])
def test_a_wrong_clock_is_named(server, configure, caplog, monkeypatch, seconds, word):
    configure(url=server.url)
    monkeypatch.setattr(writer, "time", SimpleNamespace(time=lambda: time.time() + seconds))
    monkeypatch.setattr("histostore.journal.unsent.time", writer.time)
    histostore.record("job", 1, at=writer.time.time())
    flush()
    assert f"two minutes {word}" in caplog.text and f"two minutes {word}" in warnings()


@pytest.mark.parametrize("queue", ["mail", "mail-{}"])
def test_series_are_bounded_for_the_whole_store_and_every_run_still_counts(
    server, configure, queue
):
    for process in range(4):
        configure(url=server.url, max_series=32)
        for number in range(process * 200, process * 200 + 200):
            names = {"job_class": f"send.{number}", "queue": queue.format(number)}
            histostore.record(seconds=0.001, wait_seconds=1, job_id=number, **names)
            histostore.record(seconds=1, outcome="failure", error=raised(KeyError), **names)
        flush()
    metrics = histostore.Metrics()
    jobs, queues = metrics.jobs().jobs, metrics.queues().queues
    assert (len(jobs), jobs[0].job_class, sum(job.executions for job in jobs)) == (
        33,
        "(other)",
        1600,
    )
    assert (jobs[0].failed_seconds, sum(metrics.job("(other)").fine_histogram)) == (768, 768)
    assert sum(error.count for error in metrics.errors().errors) == 800
    assert len(queues) == 1 if queue == "mail" else len(queues) <= 32 + 16 * 8 + 1
    assert "most are like " in warnings() and ("send.*" in warnings() or "mail-*" in warnings())
    assert b'job_class="(other)"' in metrics.prometheus()


def test_series_with_no_row_left_make_room(server, configure):
    configure(url=server.url, max_series=16)
    for number in range(200):
        histostore.record(f"send.{number}", 1, at=time.time() - 16 * 86_400)
    flush()
    histostore.record("new", 1)
    flush()
    assert [job.job_class for job in histostore.Metrics().jobs().jobs] == ["new"]


def test_diverted_rows_stay_within_their_shard_on_any_topology(configure):
    configure(max_series=16)
    for number in range(100):
        histostore.record(f"send.{number}", 1, outcome="failure", job_id=number, wait_seconds=1)
    flush()
    report = histostore.Metrics().errors()
    assert (sum(error.count for error in report.errors), len(report.warnings)) == (100, 1)
