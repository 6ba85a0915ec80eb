"""Skipped jobs are counted everywhere, and are no executions anywhere."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

import histostore
import webui
from histostore.query.results import Summary


@pytest.fixture
def skips(metrics):
    now = time.time()
    histostore.record("mail", 2, wait_seconds=1, at=now - 120)
    histostore.record("tidy", 1, at=now - 120)
    for job_class, queue, times in [("mail", "default", 3), ("stale", "bulk", 70_000)]:
        for _ in range(times):
            histostore.record(job_class, 9, queue=queue, outcome="skipped", wait_seconds=50, at=now)
    assert histostore.flush(60)


@pytest.mark.parametrize("period", ["1h", "24h"])
def test_every_summary_has_them_beside_its_executions(metrics, skips, period):
    def counts(summaries, name):
        return {getattr(each, name): (each.executions, each.skipped) for each in summaries}

    jobs = counts(metrics.jobs(period=period).jobs, "job_class")
    assert jobs == {"mail": (1, 3), "tidy": (1, 0), "stale": (0, 70_000)}
    queues = counts(metrics.queues(period=period).queues, "queue")
    assert queues == {"default": (2, 3), "bulk": (0, 70_000)}
    assert sum(step.skipped for step in metrics.series(period=period).series) == 70_003
    assert [job.job_class for job in metrics.jobs(period=period, queue="bulk").jobs] == ["stale"]
    mail = metrics.job("mail", period=period)
    assert (mail.skipped, sum(step.skipped for step in mail.series)) == (3, 3)
    assert (mail.total_seconds, mail.mean_wait_seconds, mail.failure_rate) == (2, 1, 0)


def test_a_class_with_only_skips_has_no_other_figure(metrics, skips):
    stale = metrics.job("stale")

    assert Summary(skipped=70_000).to_dict().items() <= stale.to_dict().items()
    assert stale.queues == ("bulk",)
    assert metrics.contents().queues == ("bulk", "default")
    assert metrics.job("never sent").skipped == 0
    assert metrics.errors().errors == metrics.problems().problems == ()


def test_prometheus_keeps_them_out_of_the_attempts(metrics, skips):
    families = {
        each.name: each for each in text_string_to_metric_families(metrics.prometheus().decode())
    }

    skipped = {s.labels["job_class"]: s.value for s in families["histostore_skipped_jobs"].samples}
    assert skipped == {"mail": 3, "tidy": 0, "stale": 70_000}
    assert sum(sample.value for sample in families["histostore_jobs"].samples) == 2


def test_pages_show_them_where_there_are_any(skips):
    client = webui.create_app(authorize=lambda: True).test_client()

    for path in ("/", "/?sort=-skipped", "/queues", "/job?job_class=stale"):
        page = client.get(path).text
        assert ">Skipped<" in page and "70,000" in page, path
    assert ">Skipped<" in client.get("/fleet").text
    assert ">Skipped<" not in client.get("/?q=tidy").text


def test_a_comparison_counts_them_on_both_sides(metrics):
    mark_at = time.time() // 60 * 60 - 20 * 60 + 30
    histostore.mark_deploy("v2", at=mark_at)
    for minutes, skipped in [(-5, 1), (0, 10), (5, 2)]:
        for outcome in ["success"] * 100 + ["skipped"] * skipped:
            histostore.record("mail", 1, outcome=outcome, at=mark_at + 60 * minutes)
    assert histostore.flush(60)

    [mail] = metrics.compare().jobs

    assert (mail.before.skipped, mail.after.skipped) == (1, 2)
