import json
import random

import pytest

import histostore
from histostore.alerting.checker import Checker
from histostore.buckets import bucket_of
from histostore.query.results import instant
from histostore.storage.read.store import Store
from tests.detect import scenes

pytestmark = pytest.mark.usefixtures("still_clock")


def step_start(minutes_ago, step_seconds=60):
    return (scenes.now() - minutes_ago * 60) // step_seconds * step_seconds


def mark(label, at):
    histostore.mark_deploy(label, at=at + 20)
    return at


def run(job_class, marked_at, minutes, seconds, each=10, **figures):
    """Record runs that vary by a tenth, in the given minutes counted from a mark's own."""
    spread = random.Random(f"{job_class}{minutes}")
    for minute in minutes:
        for _ in range(each):
            taken = seconds * spread.uniform(0.9, 1.1)
            histostore.record(job_class, taken, at=marked_at + minute * 60 + 1, **figures)
    assert histostore.flush(timeout=60)


BEFORE, AFTER = range(-30, 0), range(1, 31)


def across(job_class, marked_at, before_seconds, after_seconds, **figures):
    run(job_class, marked_at, BEFORE, before_seconds, **figures)
    run(job_class, marked_at, AFTER, after_seconds, **figures)


def test_a_slower_class_gets_a_verdict_a_sentence_and_both_histograms(metrics):
    at = mark("v2", step_start(60))
    for minutes, seconds in ((BEFORE, 1.2), (AFTER, 3.4)):
        for minute in minutes:
            for queue in ("a", "b") * 7:
                histostore.record("export", seconds, queue=queue, at=at + minute * 60)
    assert histostore.flush(timeout=60)
    document = json.loads(json.dumps(metrics.compare().to_dict()))
    (job,) = document["jobs"]
    (change,) = job["changes"]
    assert (document["deploy"]["label"], document["verdict"]) == ("v2", "regressed")
    assert (job["job_class"], job["verdict"]) == ("export", "regressed")
    assert change["text"] == "p95 1.2 s → 3.4 s over 420 runs"
    assert [change[side] for side in ("before", "after")] == [
        job[side][change["metric"]] for side in ("before", "after")
    ]
    assert job["before_histogram"][bucket_of(1.2)] == job["before"]["successes"] == 420
    assert job["after_histogram"][bucket_of(3.4)] == sum(job["after_histogram"]) == 420


def test_failures_that_begin_at_the_end_of_the_span_are_not_the_deploys(metrics):
    at = mark("v2", step_start(40))
    run("mail", at, range(-60, 38), 1, each=14)
    run("mail", at, range(29, 38), 1, each=7, outcome="failure")
    assert metrics.compare().verdict != "regressed"


def test_thirty_minutes_count_on_each_side_and_the_marks_own_minute_does_not(metrics):
    at = mark("v2", step_start(60))
    run("job", at, range(-40, 41), 1, each=1)
    run("job", at, [-31, 0, 31], 50)
    run("only in the mark's minute", at, [0], 1)
    report = metrics.compare()
    (job,) = report.jobs
    assert (job.before.executions, job.after.executions, job.verdict) == (30, 30, "unchanged")
    assert (report.step_seconds, report.span_seconds) == (60, 1800)
    assert [report.start, report.before_end, report.after_start, report.end] == [
        instant(at + offset) for offset in (-1800, 0, 60, 1860)
    ]


@pytest.mark.parametrize("neighbour_minutes", [-8, 8])
def test_both_spans_stop_short_of_a_neighbouring_deploy(metrics, neighbour_minutes):
    at = mark("v2", step_start(60))
    mark("neighbour", at + neighbour_minutes * 60)
    mark("same minute", at + 5)
    run("job", at, range(-30, 31), 1)
    (job,) = metrics.compare("v2").jobs
    assert job.before.executions == job.after.executions == 70


def test_a_recent_deploy_is_set_against_an_equally_short_span(metrics):
    at = mark("v2", step_start(5))
    run("job", at, range(-30, 0), 1)
    run("job", at, range(1, 6), 3)
    report = metrics.compare()
    assert (report.span_seconds, report.jobs[0].before.executions) == (300, 50)
    assert report.jobs[0].verdict == "regressed"


def test_a_deploy_older_than_the_minute_rows_is_read_by_ten_minutes(metrics):
    at = mark("old", step_start(20 * 60, 600))
    run("job", at, range(-40, 10), 1)
    run("job", at, range(10, 50), 2)
    report = metrics.compare()
    (job,) = report.jobs
    assert (report.step_seconds, job.verdict) == (600, "regressed")
    assert job.before.executions == job.after.executions == 300


@pytest.mark.parametrize(
    ("minutes_ago", "reason"),
    [(-10, "has not ended yet"), (100 * 60, "expired")],
)
def test_a_deploy_with_no_span_says_why(metrics, minutes_ago, reason):
    mark("v2", step_start(minutes_ago))
    report = metrics.compare()
    assert (report.verdict, report.jobs) == ("not_enough_data", ())
    assert reason in report.warnings[0]


def test_the_worst_comes_first_and_classes_that_came_or_went_are_named(metrics):
    at = mark("v2", step_start(60))
    for job_class, after in {"same": 1, "faster": 0.3, "bad": 2, "worst": 9}.items():
        across(job_class, at, 1, after)
    run("new <b>", at, AFTER, 1)
    run("old", at, BEFORE, 1)
    report = metrics.compare()
    assert [(job.job_class, job.verdict) for job in report.jobs] == [
        ("worst", "regressed"),
        ("bad", "regressed"),
        ("faster", "improved"),
        ("same", "unchanged"),
        ("new <b>", "not_enough_data"),
        ("old", "not_enough_data"),
    ]
    assert (report.appeared, report.vanished) == (("new <b>",), ("old",))
    assert report.jobs[4].before.mean_seconds is None


def test_retries_count_as_failures_and_outweigh_a_gain_in_speed(metrics):
    at = mark("v2", step_start(60))
    across("job", at, 2, 1, each=8)
    run("job", at, AFTER, 1, each=1, outcome="failure")
    run("job", at, AFTER, 1, each=1, outcome="retry", error=TimeoutError())
    (job,) = metrics.compare().jobs
    assert [change.verdict for change in job.changes] == [job.verdict, "improved"]
    assert job.changes[0].text == "failure rate 0% → 20% over 300 runs"


def test_a_class_that_now_always_fails_has_regressed(metrics):
    at = mark("v2", step_start(60))
    run("job", at, BEFORE, 1)
    run("job", at, AFTER, 1, outcome="failure")
    report = metrics.compare()
    assert (report.verdict, report.vanished) == ("regressed", ())


@pytest.mark.parametrize("seconds", [0.002, 400])
def test_a_change_inside_an_end_bucket_is_seen(metrics, seconds):
    at = mark("v2", step_start(60))
    across("job", at, seconds, seconds * 4)
    (change,) = metrics.compare().jobs[0].changes
    assert change.verdict == "regressed"
    assert change.after / change.before == pytest.approx(4, rel=0.3)


def test_cpu_is_judged_only_with_insights_and_peak_memory_never(metrics_with):
    metrics = metrics_with(insights=True)
    at = mark("v2", step_start(60))
    for minutes, factor in ((BEFORE, 1), (AFTER, 3)):
        run("cpu", at, minutes, 1, cpu_seconds=0.1 * factor)
        run("memory", at, minutes, 1, cpu_seconds=0.1, peak_memory_bytes=10**8 * factor)
    cpu, memory = metrics.compare().jobs
    assert [change.text for change in cpu.changes] == ["CPU 100 ms → 300 ms over 300 runs"]
    assert (memory.verdict, memory.after.peak_memory_bytes) == ("unchanged", 3 * 10**8)

    plain = metrics_with(insights=False).compare()
    assert plain.verdict == "unchanged"
    assert "peak_memory_bytes" not in plain.to_dict()["jobs"][0]["after"]


def test_a_deploy_is_chosen_by_label_then_prefix_then_instant(metrics):
    start = step_start(300)
    for hour, label in enumerate(["v1", "v1", "v1.1 Fix", "v1.2 Привет", "w"]):
        mark(label, start + hour * 3600)

    def hour_of(*deploy, **at):
        return (metrics.compare(*deploy, **at).deploy.at.timestamp() - start) // 3600

    assert [hour_of(), hour_of("v1"), hour_of("v1."), hour_of(" v1.1 ")] == [
        4, 1, 3, 2,
    ]  # fmt: skip
    assert hour_of("v1", at=instant(start + 20).isoformat()) == 0
    with pytest.raises(LookupError, match="at that instant"):
        metrics.compare("w", at=start)


def test_a_missing_deploy_is_a_lookup_error_with_the_remedy(metrics):
    with pytest.raises(LookupError, match="mark-deploy"):
        metrics.compare()
    mark("v1", step_start(5))
    with pytest.raises(LookupError, match=r"'v9'.*the latest is 'v1'"):
        metrics.compare("v9")
    for empty in ("", " "):
        with pytest.raises(histostore.errors.QueryError, match="deploy"):
            metrics.compare(empty)
    with pytest.raises(ValueError, match="512"):
        metrics.compare("v" * 513)


@pytest.mark.parametrize("cold", [2, 5])
def test_cold_minutes_are_reported_as_warm_up(metrics, cold):
    at = mark("v2", step_start(60))
    mark("v3", at + 11 * 60)
    run("job", at, [*range(-10, 0), *range(cold + 1, 11)], 0.2, each=120)
    run("job", at, range(1, cold + 1), 0.6, each=120)
    report = metrics.compare("v2")
    assert (report.verdict, [each.kind for each in report.notices]) == ("unchanged", ["warm_up"])


def test_a_release_withdrawn_at_once_is_judged_on_failures_but_not_on_time(metrics):
    at = mark("v2", step_start(60))
    mark("v1", at + 180)
    for job_class in ("slow", "failing"):
        run(job_class, at, [*BEFORE, *range(4, 34)], 1, each=50)
    run("slow", at, [1, 2], 3, each=50)
    early = metrics.compare("v2")
    assert (early.verdict, "warm-up" in early.warnings[0]) == ("not_enough_data", True)
    run("failing", at, [1, 2], 1, each=50, outcome="failure")
    assert [job.job_class for job in metrics.compare("v2").jobs if job.changes] == ["failing"]
    rollback = metrics.compare("v1")
    assert (rollback.verdict, rollback.span_seconds) == ("unchanged", 1800)


def test_marks_that_the_data_cannot_separate_are_judged_as_a_group(metrics):
    at = mark("web v5", step_start(60))
    mark("worker v5", at + 45)
    run("job", at, BEFORE, 1)
    run("job", at, range(2, 32), 3)
    for label, other in (("web v5", "worker v5"), ("worker v5", "web v5")):
        report = metrics.compare(label)
        assert (report.verdict, [each.label for each in report.together_with]) == (
            "regressed",
            [other],
        )


def test_a_class_that_is_much_faster_or_rarer_is_pointed_out(metrics):
    at = mark("v2", step_start(60))
    across("mail", at, 1, 0.01)
    across("same", at, 1, 1)
    run("sync", at, BEFORE, 1, each=20)
    run("sync", at, AFTER, 1, each=1)
    run("removed", at, BEFORE, 1)
    report = metrics.compare()
    assert report.verdict == "improved"
    assert [(each.kind, each.job_class) for each in report.notices] == [
        ("stopped", "removed"), ("fewer_runs", "sync"), ("faster", "mail"),
    ]  # fmt: skip
    assert report.notices[1].text == "20 → 1 runs a minute"


@pytest.mark.parametrize(("renamed", "verdict"), [(False, "regressed"), (True, "unchanged")])
def test_stopping_most_classes_is_a_regression_and_renaming_them_is_not(metrics, renamed, verdict):
    at = mark("v2", step_start(60))
    across("kept", at, 1, 1)
    for number in range(5):
        run(f"old {number}", at, BEFORE, 1, each=3)
        run(f"new {number}", at, AFTER, 1, each=3 * renamed)
    assert metrics.compare().verdict == verdict


@pytest.mark.parametrize(("outcome", "verdict"), [("failure", "regressed"), ("retry", "unchanged")])
def test_a_new_class_regresses_if_it_mostly_fails_but_not_if_it_polls(metrics, outcome, verdict):
    at = mark("v2", step_start(60))
    across("kept", at, 1, 1)
    run("new", at, AFTER, 1, outcome=outcome)
    run("new", at, AFTER, 1, each=1)
    assert metrics.compare().verdict == verdict


def test_a_nightly_job_is_judged_by_its_own_runs_and_blames_the_last_deploy(metrics):
    early = mark("v1", step_start(600))
    at = mark("v2", step_start(300))
    for job_class in ("nightly", "waiting"):
        run(job_class, at, [-2700, -1260], 60, each=1)
    run("nightly", at, [180], 1, each=1, outcome="failure")
    report = metrics.compare("v2")
    (job,) = report.jobs
    assert (job.job_class, job.verdict, report.not_run_since) == (
        "nightly",
        "regressed",
        ("waiting",),
    )
    assert job.changes[0].text == "final failure rate 0% → 100% over 1 run"
    report = metrics.compare(at=early + 20)
    assert (report.verdict, [n.kind for n in report.notices]) == ("not_enough_data", ["failed"])


def test_a_quiet_class_regresses_on_several_bad_runs_and_not_on_one(metrics):
    at = mark("v2", step_start(200))
    for job_class in ("slow", "failing", "unlucky"):
        run(job_class, at, range(-400, 0, 10), 1, each=1)
    run("slow", at, range(5, 60, 10), 3, each=1)
    run("failing", at, range(5, 60, 10), 1, each=1, outcome="failure")
    run("unlucky", at, [5], 1, each=1, outcome="failure")
    run("unlucky", at, [15], 9, each=1)
    assert [job.job_class for job in metrics.compare().jobs if job.changes] == ["failing", "slow"]


def test_a_deploy_after_which_nothing_runs_gets_no_clean_verdict(metrics):
    at = mark("v2", step_start(60))
    run("job", at, [*BEFORE, 1, 2], 1, each=30)
    report = metrics.compare()
    assert (report.verdict, "Every class stopped" in report.warnings[0]) == (
        "not_enough_data",
        True,
    )


def test_one_stray_run_in_a_short_history_hides_nothing(metrics):
    at = mark("v2", step_start(15))
    run("job", at, [-25], 50, each=1)
    run("job", at, range(-10, 1), 0.4, each=20)
    run("job", at, range(1, 11), 1.2, each=20)
    assert metrics.compare().verdict == "regressed"


def test_a_checker_saves_a_verdict_that_a_visitor_of_its_server_saw_first(metrics, monkeypatch):
    across("export", mark("v2", step_start(60)), 1, 3)
    assert [each.verdict for each in metrics.verdicts().verdicts] == ["regressed"]
    Checker(metrics, 0).check()
    monkeypatch.setattr(Store, "now", lambda _: scenes.now() + 5 * 86_400)
    assert histostore.Metrics().compare().verdict == "regressed"
