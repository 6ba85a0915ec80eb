"""An answer says where its window is wider than the question, or the store cannot know."""

import time

import histostore
from histostore.process.runtime import runtime
from histostore.storage.schema.job_tables import EXPECTED, NESTED
from tests.storage.support import job_row, write
from tests.webui.scenes import flush

DAY = 86_400


def test_whole_steps_widen_a_window_and_it_says_so(metrics):
    five = (time.time() // DAY - 1) * DAY + 5 * 3600
    for minute in range(3, 15):
        for _ in range(5):
            histostore.record("job", 1, outcome="failure", at=five + 60 * minute)
    histostore.record("job", 1, at=five - DAY)
    flush()

    report = metrics.jobs(period="12m", end=five + 15 * 60)
    assert (report.start.timestamp(), report.end.timestamp()) == (five, five + 1200)
    [note] = report.notes
    assert report.jobs[0].failures == 60 and "05:00 UTC to" in note and "05:20 UTC" in note
    assert metrics.jobs(period="20m", end=five + 1200).notes == ()


def test_an_expired_range_is_no_longer_kept(metrics):
    write([job_row()])
    report = metrics.jobs(period="1h", end=time.time() - 20 * DAY)
    assert "no longer kept" in report.warnings[0] and report.kept_since > report.end
    assert metrics.jobs(period="15d").warnings == ()


def test_a_store_that_is_younger_than_the_window_says_when_it_begins(metrics):
    write([row := job_row(at=time.time() - 2 * DAY)])
    report = metrics.jobs(period="7d")
    assert report.kept_since.timestamp() == row.at and "younger" in report.notes[-1]
    assert report.warnings == () and metrics.jobs(period="24h").kept_since is None


def test_the_time_of_a_run_inside_another_counts_once_across_classes(metrics):
    at = time.time() - 60
    histostore.record("task", 30, at=at)
    histostore.record("step", 12, at=at)
    histostore.record("step", 8, outcome="failure", at=at)
    nested = {"total_us": 12_000_000, "failed_us": 8_000_000}
    runtime().add_row(NESTED, ("step", "default"), at, nested)
    runtime().add_row(EXPECTED, ("step", "default"), at, {"failures": 1})
    flush()

    [queue], [step], job = metrics.queues().queues, metrics.series().series, metrics.job("step")
    assert queue.busy_seconds == queue.total_seconds == step.busy_seconds == 30
    assert sum(metrics.timelines("queue", ["default"])["default"].values()) == 30
    assert (job.busy_seconds, job.nested_seconds, job.expected_failures) == (20, 20, 1)
    assert (
        b'expected_total{job_class="step",outcome="failure",queue="default"} 1'
        in metrics.prometheus()
    )


def test_a_snapshot_keeps_the_time_of_its_first_query(metrics):
    frozen = metrics.snapshot()
    first = frozen.window().now
    assert frozen.window().now == first < metrics.window().now
