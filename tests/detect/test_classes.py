"""Failing, slow and stopped classes, on a simulated clock."""

import time
from dataclasses import replace

import numpy as np
import pytest

import histostore
from benchmarks.simulation import week
from benchmarks.simulation.player import Player
from benchmarks.simulation.week import DAY, OFFICE_HOURS, TIDY, WEEK, WEEKDAYS, Fault
from tests.detect.scenes import BUSY, HOURLY, NIGHTLY, kinds


@pytest.mark.parametrize(
    ("kind", "change"), [("failing", {"failure_rate": 0.3}), ("slow", {"factor": 3})]
)
def test_a_problem_is_found_in_five_minutes_outlasts_its_past_and_ends(play, kind, change):
    with play([BUSY], 2020, Fault("busy", 183, 2000, **change)) as problems_at:
        assert problems_at(183) == []
        for minute in (188, 200, 2000):
            assert problems_at(minute) == [(kind, "busy")]
            began = problems_at.report.problems[0].since.timestamp()
            assert abs(began - (week.EPOCH + 183 * 60)) <= 600
        assert problems_at(2011) == []


@pytest.mark.parametrize(("step", "later"), [(1, 120), (6, 5 * DAY)], ids=["ten minutes", "hour"])
def test_a_first_check_finds_an_old_slowdown_wherever_in_its_step_it_began(play, step, later):
    for at in range(600 + 4 * step, 600 + 8 * step, step):
        with play([BUSY], at + later, Fault("busy", at, at + later, factor=3.5)) as problems_at:
            assert problems_at(at + later) == [("slow", "busy")]


def test_a_class_that_triples_while_all_swing_faster_is_slow(play):
    classes = [replace(BUSY, name=f"job{number}") for number in range(8)]
    faults = [Fault(each.name, 180, 190, factor=0.62) for each in classes]
    with play(classes, 190, *faults, Fault("job0", 180, 190, factor=3)) as problems_at:
        assert problems_at(185) == [("slow", "job0")]


def test_a_few_lucky_first_runs_are_not_a_classs_usual_time(redis_url):
    humped = replace(BUSY, runs=60, slow_share=0.35, hump_gap=50, failure_rate=0)
    lucky = replace(humped, runs=0.35, slow_share=0.1)
    random = np.random.default_rng(1)
    parts = [week.simulate(random, [each], 0, 180, TIDY)[0] for each in (lucky, humped)]
    with Player(redis_url, [humped], [np.concatenate(parts)], 0) as player:
        player.play_to(260)
        assert player.metrics.problems().problems == ()


def test_brief_trouble_and_a_class_that_polls_are_no_problem(play):
    polling = replace(BUSY, name="polling", retry_rate=0.8)
    faults = (Fault("busy", 200, 203, factor=5), Fault("busy", 210, 211, failure_rate=1))
    with play([BUSY, polling], 220, *faults) as problems_at:
        assert [minute for minute in (3, 15, *range(200, 220)) if problems_at(minute)] == []


def test_failures_that_swing_with_the_load_are_no_problem(play):
    flaky = replace(BUSY, failure_rate=0.05, runs=30)
    with play([flaky], 200, Fault("busy", 180, 200, failure_rate=0.16)) as problems_at:
        assert [minute for minute in range(181, 200) if problems_at(minute)] == []


def test_a_few_gaps_that_are_roughly_alike_are_no_schedule(redis_url):
    counted = np.zeros((400, week.LONGEST_US + 1), np.int64)
    counted[[0, 40, 90, 130], 5] = 1
    with Player(redis_url, [BUSY], [counted], 0) as player:
        player.play_to(240)
        assert player.metrics.problems().problems == ()


def test_failures_that_the_latest_runs_no_longer_show_are_no_new_problem(play):
    quiet = replace(BUSY, runs=2, failure_rate=0)
    with play([quiet], 700, Fault("busy", 600, 680, failure_rate=0.15)) as problems_at:
        assert problems_at(692) == []


def test_a_lasting_problem_is_never_worded_by_a_few_lucky_runs(play):
    quiet = replace(BUSY, runs=2, failure_rate=0)
    with play([quiet], 700, Fault("busy", 600, 680, failure_rate=0.15)) as problems_at:
        assert problems_at(680) == problems_at(692) == [("failing", "busy")]
        assert "→ 0%" not in problems_at.report.problems[0].text


def test_a_class_that_has_only_ever_failed_is_failing(play):
    with play([replace(BUSY, failure_rate=1)], 30) as problems_at:
        assert problems_at(30) == [("failing", "busy")]


def test_a_nightly_job_that_failed_once_is_failing_until_it_succeeds(play):
    with play(
        [NIGHTLY], 4 * DAY, Fault("nightly", 2 * DAY, 3 * DAY, failure_rate=1)
    ) as problems_at:
        assert (problems_at(2 * DAY), problems_at.report.has_recent_data) == ([], True)
        assert problems_at(2 * DAY + 125) == problems_at(3 * DAY) == [("failing", "nightly")]
        assert problems_at(3 * DAY + 125) == []


@pytest.mark.parametrize(
    ("job", "on_time", "late"),
    [(BUSY, 8, 12), (HOURLY, 70, 110), (NIGHTLY, DAY + 60, DAY + 170)],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_class_is_stopped_for_a_week_and_then_taken_to_be_removed(play, job, on_time, late):
    last_minute = 9 * DAY + 128
    end = last_minute + 8 * DAY
    with play([job], end, Fault(job.name, last_minute, end, stopped=True)) as problems_at:
        assert problems_at(last_minute + on_time) == []
        for minutes in (late, 5 * DAY):
            assert problems_at(last_minute + minutes) == [("stopped", job.name)]
        assert (problems_at(end), problems_at.report.has_recent_data) == ([], False)


def test_most_classes_stopping_at_once_is_one_problem(play):
    classes = [replace(BUSY, name=f"job {number}") for number in range(12)]
    faults = (Fault(each.name, 2 * DAY, 3 * DAY, stopped=True) for each in classes)
    with play(classes, 2 * DAY + 15, *faults) as problems_at:
        assert problems_at(2 * DAY + 15) == [("stopped", "(many)")]


CALENDARS = [
    replace(BUSY, name="weekdays", **WEEKDAYS),
    replace(BUSY, name="office", **OFFICE_HOURS),
    replace(NIGHTLY, name="weekday nightly", **WEEKDAYS),
    replace(NIGHTLY, name="office cron", period=15, offset=0, **OFFICE_HOURS),
]


def test_classes_that_keep_a_calendar_are_never_stopped_and_at_first_a_notice(play):
    with play(CALENDARS, 2 * WEEK + DAY) as problems_at:
        noticed = set()
        for minute in range(200, 2 * WEEK + DAY, 450):
            assert problems_at(minute) == []
            noticed.update(minute // DAY for _ in problems_at.report.notices)
    assert {0, 5, 6} <= noticed <= set(range(8))


@pytest.mark.parametrize(
    ("job", "dead_from", "found_at"),
    [
        (CALENDARS[2], WEEK + DAY + 200, WEEK + 2 * DAY + 300),
        (CALENDARS[2], 2 * DAY + 200, 3 * DAY + 300),
        (CALENDARS[3], WEEK + DAY + 600, WEEK + DAY + 720),
        (CALENDARS[1], WEEK + 4 * DAY + 1000, WEEK + 4 * DAY + 1030),
    ],
    ids=["since Tuesday", "in its first week", "office cron", "Friday afternoon"],
)
def test_a_class_with_a_calendar_is_stopped_and_stays_so_at_the_weekend(
    play, job, dead_from, found_at
):
    sunday = dead_from // WEEK * WEEK + 6 * DAY
    with play([job], sunday, Fault(job.name, dead_from, sunday, stopped=True)) as problems_at:
        assert problems_at(found_at) == problems_at(sunday) == [("stopped", job.name)]


def test_a_nightly_job_that_was_run_by_hand_and_then_died_is_stopped(redis_url):
    [counted] = week.simulate(np.random.default_rng(1), [NIGHTLY], 0, 11 * DAY, TIDY)
    counted[9 * DAY + 600 :] = 0
    counted[9 * DAY + 840] = counted[counted.any(axis=1)][0]
    with Player(redis_url, [NIGHTLY], [counted], 0) as player:
        player.play_to(10 * DAY + 340)
        assert kinds(player.metrics.problems().problems) == [("stopped", "nightly")]


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_change_of_the_clocks_stops_nothing(redis_url, hours):
    parts = week.simulate(np.random.default_rng(1), CALENDARS[1:], 0, 2 * WEEK + DAY, TIDY)
    for counted in parts:
        counted[2 * WEEK :] = np.roll(counted[2 * WEEK :], hours * 60, axis=0)
    with Player(redis_url, CALENDARS[1:], parts, 0) as player:
        for minute in range(2 * WEEK, 2 * WEEK + DAY, 40):
            player.play_to(minute)
            assert player.metrics.problems().problems == ()


def test_a_new_nightly_job_whose_runs_all_failed_is_failing(play):
    with play([replace(NIGHTLY, failure_rate=1)], 3 * DAY) as problems_at:
        assert problems_at(3 * DAY) == [("failing", "nightly")]


@pytest.mark.parametrize("history", ["15d", "2d"])
def test_a_failure_that_lasts_never_becomes_usual(play, history):
    fault = Fault("busy", 300, 20 * DAY, failure_rate=0.2)
    settings = {"trend_retention": "2d", "history_retention": history}
    with play([replace(BUSY, runs=5)], 20 * DAY + 60, fault, **settings) as problems_at:
        for minute in (400, 3 * DAY, 20 * DAY):
            assert problems_at(minute) == [("failing", "busy")]
            assert abs(problems_at.report.problems[0].since.timestamp() - week.EPOCH - 18_000) < 900
        assert problems_at(20 * DAY + 60) == []


def test_a_class_that_fails_and_falls_silent_has_not_recovered(play):
    faults = Fault("busy", 180, 200, failure_rate=0.5), Fault("busy", 200, 300, stopped=True)
    with play([BUSY], 300, *faults) as problems_at:
        assert problems_at(204) == [("failing", "busy")]
        assert (problems_at(300), problems_at.report._unsure) == ([], {"failing:busy"})


@pytest.mark.parametrize(("kind", "change"), [("failing", "failure_rate"), ("slow", "factor")])
def test_one_incident_does_not_hide_the_next(play, kind, change):
    sizes = {"failure_rate": (1, 0.3), "factor": (20, 3)}[change]
    first, second = ({change: size} for size in sizes)
    faults = Fault("busy", 180, 240, **first), Fault("busy", 270, 300, **second)
    with play([BUSY], 300, *faults) as problems_at:
        assert (problems_at(260), problems_at(278)) == ([], [(kind, "busy")])


@pytest.mark.parametrize(
    ("kind", "change"), [("failing", {"failure_rate": 0.1}), ("slow", {"tail_share": 0.1})]
)
def test_trouble_in_one_run_of_ten_is_reported(play, kind, change):
    job = replace(BUSY, runs=10, failure_rate=0)
    with play([job], 210, Fault("busy", 180, 210, **change)) as problems_at:
        assert problems_at(210) == [(kind, "busy")]


def test_a_slowdown_that_hurts_nobody_is_a_notice_until_it_fills_slots(play):
    step = replace(BUSY, median_seconds=0.0056, sigma=0.2)
    classes = [step, replace(step, name="hot", runs=3000, median_seconds=0.01)]
    faults = (Fault(each.name, 130, 140, factor=2.43) for each in classes)
    with play(classes, 140, *faults) as problems_at:
        assert problems_at(140) == [("slow", "hot")]
        assert kinds(problems_at.report.notices) == [("slow", "busy")]


@pytest.mark.parametrize(("period", "length"), [(60, 10), (DAY, 60), (WEEK, 120)])
def test_a_slowdown_is_quiet_once_it_is_a_habit_unless_it_goes_on(play, period, length):
    last = max(2 * period, 2 * DAY) + 200
    bursts = [Fault("busy", at, at + length, factor=3) for at in range(200, last, period)]
    end = last + 8 * length
    with play([replace(BUSY, runs=12)], end, *bursts, Fault("busy", last, end, factor=3)) as at:
        assert at(210) == [("slow", "busy")]
        assert at(last + 6) == at(last + length) == []
        assert at(end) == [("slow", "busy")]


def test_tasks_that_move_to_another_module_are_one_notice(play):
    old, new = (
        [replace(BUSY, name=f"{module}.{task}") for task in "abc"] for module in ("shop", "store")
    )
    faults = [Fault(each.name, 2 * DAY, 3 * DAY, stopped=True) for each in old]
    faults += [Fault(each.name, 0, 2 * DAY, stopped=True) for each in new]
    with play([*old, *new], 2 * DAY + 30, *faults) as problems_at:
        assert problems_at(2 * DAY + 30) == []
        [notice] = problems_at.report.notices
        assert notice.text == "shop.a is now store.a; shop.b is now store.b; shop.c is now store.c"


def test_between_earlier_a_check_of_many_classes_still_finds_each_kind(play):
    classes = [replace(BUSY, name=f"job{number}", runs=6) for number in range(120)]
    at = DAY + 14 * 60
    faults = [Fault("job0", at, at + 9, factor=4), Fault("job1", at, at + 9, failure_rate=0.6)]
    with play(classes, at + 9, *faults, Fault("job2", at - 6, at + 9, stopped=True)) as problems_at:
        assert problems_at(at) == []
        assert problems_at(at + 9) == [("failing", "job1"), ("stopped", "job2"), ("slow", "job0")]


def test_a_monthly_job_whose_run_failed_is_failing(metrics):
    histostore.record("monthly", 1, at=time.time() - 30 * 86_400)
    histostore.record("monthly", 1, outcome="failure")
    assert histostore.flush(timeout=60)
    assert kinds(metrics.problems().problems) == [("failing", "monthly")]


def test_a_subjects_limit_stands_alone_and_off_mutes(play):
    muted = replace(BUSY, name="muted", failure_rate=1)
    limits = {
        "slow:busy": "100ms",
        "failing:b*": "0.1%",
        "stopped:night*": "1h",
        "failing:muted": "off",
    }
    with play([BUSY, muted, NIGHTLY], 200, alerts=limits) as problems_at:
        assert problems_at(200) == [("failing", "busy"), ("stopped", "nightly"), ("slow", "busy")]


def test_a_limit_for_a_class_that_never_ran_is_pointed_out(play):
    alerts = "stopped:bussy=25h, slow:bu*=9s, failing:removed=off"
    with play([BUSY], 30, alerts=alerts) as problems_at:
        assert problems_at(30) == []
        assert problems_at.report.warnings == (
            "The alert stopped:bussy matches nothing that is recorded; did you mean busy?",
        )


def test_a_quiet_class_is_failing_once_its_runs_fail_in_a_row(play):
    quiet = replace(NIGHTLY, name="quiet", period=10, offset=1)
    with play([quiet], 360, Fault("quiet", 300, 360, failure_rate=1)) as problems_at:
        assert (problems_at(320), problems_at(360)) == ([], [("failing", "quiet")])


def test_the_shortest_retentions_are_checked_at_any_minute_of_the_hour(play):
    settings = {"retention": "1m", "trend_retention": "20m"}
    with play([BUSY], 125, marks=[105.5], **settings) as problems_at:
        for minute in range(110, 125, 2):
            assert problems_at(minute) == []
            assert problems_at.player.metrics.compare().verdict != "regressed"
