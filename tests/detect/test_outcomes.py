"""Polling, expected errors, skips, waits and traffic, recorded as workers record them."""

import logging

import pytest

import histostore
from tests.detect import scenes
from tests.detect.scenes import kinds, record_minutes
from tests.detect.test_compare import AFTER, BEFORE, mark, step_start

pytestmark = pytest.mark.usefixtures("still_clock")


def past_and_present(metrics, past, present):
    """Record two hours of one mix of outcomes in each minute, and then half an hour of another."""
    record_minutes("job", scenes.now(), range(-150, -30), past)
    record_minutes("job", scenes.now(), range(-30, 0), present)
    return metrics.problems()


@pytest.mark.parametrize(
    ("past", "present", "text"),
    [
        (
            {"success": 10, "retry": 20},
            {"success": 6, "retry": 20, "failure": 4},
            "0% → 40% over",
        ),
        ({"success": 10}, {"success": 3, "skipped": 7}, "skipped jobs 0% → 70%"),
        ({"success": 1}, {"skipped": 1}, "skipped jobs 0% → 100%"),
        ({"success": 5, "retry": 10}, {"retry": 15}, "450 retries and no success"),
    ],
    ids=["a polling task fails", "jobs expire", "locked out", "only retries"],
)
def test_jobs_that_no_longer_get_done_are_failing(metrics, past, present, text):
    [found] = past_and_present(metrics, past, present).problems
    assert (found.kind, text in found.text) == ("failing", True), found.text


@pytest.mark.parametrize(("logging_runs", "is_failing"), [(10, True), (6, True), (2, False)])
def test_a_class_that_has_logged_errors_since_its_first_run(
    metrics, monkeypatch, logging_runs, is_failing
):
    now = scenes.now()
    for minutes_ago in range(20, -1, -1):
        monkeypatch.setattr("histostore.recording.run.time", lambda m=minutes_ago: now - 60 * m)
        for run in range(10):
            with histostore.track("job"):
                if run < logging_runs:
                    logging.getLogger("mail").error("the server is down")
    assert histostore.flush(timeout=60)

    found = metrics.problems().problems
    assert kinds(found) == [("failing", "job")] * is_failing
    assert all(each.evidence.error.error_type == "mail" for each in found)


def test_fewer_retries_do_not_offset_more_jobs_that_fail_for_good(metrics):
    at = mark("v2", step_start(60))
    record_minutes("job", at, BEFORE, {"retry": 30}, error=TimeoutError())
    record_minutes("job", at, BEFORE, {"success": 10})
    record_minutes("job", at, AFTER, {"success": 8, "failure": 2})
    assert [each.verdict for each in metrics.compare().jobs[0].changes] == ["regressed", "improved"]


def test_a_task_that_starts_to_poll_is_only_a_notice(metrics):
    report = past_and_present(metrics, {"success": 10}, {"success": 10, "retry": 20})
    assert (report.problems, kinds(report.notices)) == ((), [("expected", "job")])


def test_expected_errors_are_only_a_notice(metrics_with):
    metrics = metrics_with(expected_errors="KeyError")
    report = past_and_present(metrics, {"success": 10}, {"success": 5, KeyError(): 5})
    assert (report.problems, kinds(report.notices)) == ((), [("expected", "job")])


@pytest.mark.parametrize(
    ("after", "figures", "verdict", "notices"),
    [
        ({"success": 10}, {"wait_seconds": 200}, "unchanged", ["waiting"]),
        ({"success": 300}, {}, "unchanged", ["more_runs"]),
        ({"success": 10, "retry": 15}, {}, "unchanged", ["expected"]),
        ({"success": 5, KeyError(): 5}, {}, "unchanged", ["expected"]),
        ({"success": 5, ValueError(): 5}, {}, "regressed", []),
        ({"success": 3, "skipped": 7}, {}, "regressed", []),
    ],
    ids=["wait", "traffic", "polling", "expected errors", "other errors", "skips"],
)
def test_what_regresses_and_what_is_only_a_notice(metrics_with, after, figures, verdict, notices):
    metrics = metrics_with(expected_errors="KeyError")
    at = mark("v2", step_start(60))
    record_minutes("job", at, BEFORE, {"success": 10}, wait_seconds=0.2)
    record_minutes("job", at, AFTER, after, **{"wait_seconds": 0.2, **figures})
    report = metrics.compare()
    assert (report.verdict, [each.kind for each in report.notices]) == (verdict, notices)


@pytest.mark.parametrize(
    ("outcome", "text"), [("skipped", "skipped jobs"), ("retry", "retries and no success")]
)
def test_failures_that_have_gone_out_of_sight_hide_no_later_trouble(metrics, outcome, text):
    record_minutes("job", scenes.now(), range(-150, -45), {"success": 10})
    record_minutes("job", scenes.now(), range(-45, -30), {"success": 2, KeyError(): 8})
    record_minutes("job", scenes.now(), range(-30, 0), {outcome: 10})
    [found] = metrics.problems().problems
    assert (found.key, text in found.text) == ("failing:job", True)
