"""The keys that the second release added open whole. Never regenerate the dump."""

import time

import pytest

from histostore.alerting.checker import Checker
from histostore.storage.schema.job_tables import ERRORS, SKIPS, UNSTAMPED, WAITS
from tests.storage.support import open_dump, read_dump, urls_that_are_told

DUMP = read_dump("format_1_additions.json")
NOW = DUMP["read_at"]
MIB = 2**20


@pytest.fixture
def dumped(server, configure, monkeypatch):
    configure(url=server.url, namespace="histostore", alerts="stuck:hang=1s")
    return open_dump(DUMP, server, monkeypatch)


@pytest.mark.parametrize("period", ["1h", "72h", "7d"])
def test_fine_buckets_skips_waits_and_single_runs(period, dumped):
    job = dumped.job("send", period=period)
    assert (job.successes, job.skipped, job.failed_seconds, job.warnings) == (3, 4, 3, ())
    assert [bucket for bucket, count in enumerate(job.fine_histogram) if count] == [5, 10, 41]
    [run] = job.slowest
    assert (run.job_id, run.seconds) == ("7c9e6679-7425-40de-944b-e07fc1f90ae7", 600)
    assert run.worker.startswith("pod-1:")
    assert (job.last_failure_at - job.last_success_at).total_seconds() == 9
    [mail] = (each for each in dumped.queues(period=period).queues if each.queue == "mail")
    assert (mail.max_wait_seconds, mail.p50_wait_seconds) == (5, pytest.approx(3, rel=0.2))


@pytest.mark.parametrize("period", ["1h", "72h", "7d"])
def test_errors(period, dumped):
    [error] = dumped.errors(period=period).errors
    assert (error.job_class, error.error_type, error.count) == ("send", "ConnectionError", 2)
    assert (error.last_at - error.first_at).total_seconds() == 1
    assert (error.example.job_id, error.example.message) == ("f-1", "port 26 is closed")
    frames = [(frame.file, frame.line, frame.function) for frame in error.example.stack]
    assert frames == [("shop.py", 9, "caught"), ("shop.py", 3, "send")]


def test_running_totals_and_the_writers_settings(dumped):
    totals = [dumped._store.snapshot().totals(table)[0][1] for table in (ERRORS, SKIPS, WAITS)]
    assert (totals[0]["count"], sum(totals[1].values()), totals[2]["total_us"]) == (2, 4, 9_000_000)
    assert dumped.contents().insights


def test_workers_and_queues(dumped):
    report = dumped.now()
    [worker], [run] = report.workers, report.running
    assert (worker.host, worker.release, worker.state) == ("pod-1", "v8", "alive")
    assert (run.job_class, run.job_id, run.location.line) == ("hang", "h-1", 6)
    [mail] = (each for each in report.queues if each.queue == "mail")
    [point] = dumped.backlog(queue="mail").queues[0].points
    assert [(each.depth, each.oldest_age_seconds) for each in (mail, point)] == [(41, 12)] * 2


def test_memory_suspects_and_notes(dumped):
    report = dumped.restarts()
    [suspect], [restart] = report.suspects, report.recent
    assert (suspect.job_class, suspect.cause, suspect.memory_bytes) == ("send", "leak", 150 * MIB)
    assert (restart.reason, restart.memory_bytes) == ("memory", 200 * MIB)
    assert report.heap_not_measured == ("the garbage collector is turned off",)
    assert [text for _, text in dumped._store.snapshot().events(UNSTAMPED, NOW - 3600, NOW)] == [
        "report"
    ]


@pytest.mark.parametrize("days_later", [1, 30])
def test_a_verdict_outlives_its_rows(days_later, dumped, server, monkeypatch):
    gone = ["*:j[mt]:*", "*:deploys:report:*"][: 1 + (days_later > 3)]
    server.client.delete(*(key for pattern in gone for key in server.client.keys(pattern)))
    monkeypatch.setattr(time, "time", lambda: NOW + days_later * 86400)
    [job] = dumped.compare("v7").jobs
    assert (job.job_class, job.verdict) == ("report", "regressed")
    assert (job.before.mean_seconds, job.after.mean_seconds) == pytest.approx((0.1, 0.4))


def test_a_problem_that_was_announced_is_not_announced_again(dumped):
    checker = Checker(dumped, 0)
    assert [each.key for each in checker.check().problems] == ["stuck:hang"]
    urls = "json://127.0.0.1/hook", "json://127.0.0.1/new"
    sent = urls_that_are_told(urls, checker, dumped.settings, NOW, scope="")
    assert sent == ["json://127.0.0.1/new"]
