import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import pytest

import histostore
from histostore.process.runtime import runtime
from histostore.storage.schema.tables import DROPS


def record(*arguments, **keywords):
    histostore.record(*arguments, **keywords)
    assert histostore.flush(timeout=60)


def test_runs_of_15_25_and_50_ms_land_in_the_first_second_and_fourth_buckets(metrics):
    for seconds in (0.015, 0.025, 0.050):
        record("Mail", seconds)

    job = metrics.job("Mail")

    assert job.histogram == (1, 1, 0, 1) + (0,) * 22
    assert job.bucket_edges_seconds[:4] == (0.020, 0.030, 0.045, 0.065)
    assert (job.total_seconds, job.mean_seconds, job.max_seconds) == (0.090, 0.030, 0.050)


def test_100000_runs_in_one_bucket_and_minute_read_back_in_both_tiers(metrics):
    at = time.time() - 60
    for _ in range(100_000):
        histostore.record("Busy", 0.001, at=at)
    assert histostore.flush(timeout=60)

    for period in ("1h", "24h"):
        (step,) = metrics.job("Busy", period=period).series
        assert (step.histogram[0], step.successes, step.total_seconds) == (100_000, 100_000, 100)


def test_a_class_that_only_failed_has_counts_and_a_wait_but_no_times(metrics):
    record("Broken", 3, outcome="failure", wait_seconds=2)
    record("Broken", 3, outcome="retry")

    (job,) = metrics.jobs().jobs

    assert (job.executions, job.failure_rate, job.mean_wait_seconds) == (2, 1.0, 2.0)
    assert job.total_seconds == 0
    assert (job.mean_seconds, job.max_seconds, job.p50_seconds) == (None, None, None)


def test_an_empty_store_gives_empty_reports(metrics):
    assert metrics.jobs().jobs == metrics.queues().queues == ()
    assert metrics.series().series == metrics.deploys().deploys == ()
    job = metrics.job("Unknown")
    assert (job.executions, job.failure_rate, job.series) == (0, None, ())
    assert job.histogram == (0,) * 26


@pytest.mark.parametrize(
    ("q", "found"),
    [
        ("mail", ["app.SendMail"]),
        (" MAIL ", ["app.SendMail"]),
        ("отчёт", ["Отчёт"]),
        (".", ["app.SendMail"]),
        ("*", ["a*"]),
        ("nothing", []),
        ("", ["app.SendMail", "Отчёт", "a*"]),
        ("  ", ["app.SendMail", "Отчёт", "a*"]),
    ],
)
def test_the_search_is_for_plain_text_in_any_case(metrics, q, found):
    for seconds, job_class in enumerate(("a*", "Отчёт", "app.SendMail"), 1):
        record(job_class, seconds)

    assert [job.job_class for job in metrics.jobs(q=q).jobs] == found


def test_cost_that_was_recorded_is_hidden_while_insights_are_off(metrics_with):
    with_insights = metrics_with(insights=True)
    record("Report", 2, cpu_seconds=0.5, peak_memory_bytes=0, heap_growth_bytes=-10)
    without = metrics_with(insights=False)

    shown, hidden = with_insights.job("Report"), without.job("Report")

    assert (shown.cpu_share, shown.peak_memory_bytes, shown.heap_growth_bytes) == (0.25, 0, -10)
    assert hidden.cpu_share is None
    assert "cpu_share" not in hidden.to_dict()
    with pytest.raises(LookupError, match="HISTOSTORE_INSIGHTS"):
        without.fleet()
    assert without.restarts().recent == ()


def test_deploys_inside_the_window_come_oldest_first(metrics):
    now = int(time.time())
    for label, age_seconds in (("second", 300), ("first", 1800), ("too old", 7200)):
        histostore.mark_deploy(label, at=now - age_seconds)

    assert [deploy.label for deploy in metrics.deploys().deploys] == ["first", "second"]
    (deploy,) = metrics.deploys(end=now - 600).to_dict()["deploys"]
    moment = datetime.fromtimestamp(now - 1800, timezone.utc)
    assert deploy == {"at": f"{moment:%Y-%m-%dT%H:%M:%S}Z", "label": "first"}


def test_dropped_runs_are_a_warning_on_the_windows_that_they_fall_in(metrics):
    runtime().add_row(DROPS, (), time.time() - 1800, {"runs": 1234})
    assert histostore.flush(timeout=60)

    for report in (metrics.jobs(), metrics.queues(), metrics.series(), metrics.job("Any")):
        (warning,) = report.warnings
        assert "1,234 runs" in warning
    assert metrics.jobs(period="10m").warnings == ()


def test_results_are_frozen(metrics):
    record("Mail", 1)

    with pytest.raises(dataclasses.FrozenInstanceError):
        metrics.jobs().jobs[0].successes = 2


def test_another_namespace_sees_nothing(metrics, namespace):
    record("Mail", 1)

    assert histostore.Metrics(namespace=f"{namespace}-other").jobs().jobs == ()
    assert len(histostore.Metrics(namespace=namespace).jobs().jobs) == 1


@pytest.mark.parametrize(
    ("query", "arguments", "named"),
    [
        ("jobs", {"q": "x" * 513}, "q"),
        ("jobs", {"queue": "x" * 1_000_000}, "queue"),
        ("jobs", {"period": "91d"}, "period"),
        ("queues", {"end": "yesterday"}, "end"),
        ("series", {"queue": "\ud800"}, "queue"),
        ("job", {"job_class": ""}, "job_class"),
        ("job", {"job_class": "x" * 513}, "job_class"),
        ("deploys", {"period": "soon"}, "period"),
        ("compare", {"deploy": "x" * 513}, "deploy"),
        ("compare", {"at": "noon"}, "at"),
    ],
)
def test_a_wrong_argument_is_refused_by_name_before_redis_is_asked(
    tmp_path, query, arguments, named
):
    unreachable = histostore.Metrics(f"unix://{tmp_path}/absent.sock")

    with pytest.raises(ValueError, match=f"^{named} ") as refusal:
        getattr(unreachable, query)(**arguments)

    assert len(str(refusal.value)) < 200


def test_an_unreachable_server_is_a_store_error(tmp_path):
    with pytest.raises(histostore.StoreError, match=r"absent\.sock"):
        histostore.Metrics(f"unix://{tmp_path}/absent.sock").jobs()


def test_classes_and_queues_merge_across_the_parts_in_which_many_series_are_read(metrics):
    at = time.time() - 60
    for number in range(3):
        for queue in range(170):
            histostore.record(f"class{number}", 1 + queue, queue=f"queue{queue}", at=at)
    assert histostore.flush(timeout=60)

    jobs, job = metrics.jobs().jobs, metrics.job("class1")

    assert [(each.successes, each.max_seconds) for each in jobs] == [(170, 170)] * 3
    assert [each.total_seconds for each in metrics.queues().queues] == list(range(510, 0, -3))
    assert (len(job.queues), sum(job.histogram), len(job.series)) == (170, 170, 1)
    assert [step.successes for step in metrics.series().series] == [510]


def test_threads_whose_first_queries_come_at_once_share_one_client(metrics, monkeypatch):
    together, connect = threading.Barrier(4), metrics._store._connection._connect

    def connect_together():
        together.wait(30)
        return connect()

    def client_of_a_query(_):
        client = metrics._store.client
        assert metrics.jobs().jobs == ()
        return client

    monkeypatch.setattr(metrics._store._connection, "_connect", connect_together)
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(client_of_a_query, range(4))

    assert all(each is first for each in others)
