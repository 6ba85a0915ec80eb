"""Failing, slow and stopped classes, on a simulated clock."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.simulation import week
from benchmarks.simulation.player import Player
from benchmarks.simulation.week import DAY, TIDY, Fault, JobClass

BUSY = JobClass("busy", "default", runs=40, median_seconds=0.3, sigma=0.5, failure_rate=0.01)
NIGHTLY = JobClass("nightly", "default", 1, 60, 0.2, period=DAY, offset=120)
HOURLY = replace(NIGHTLY, name="hourly", period=60, offset=5)


@pytest.fixture
def play(redis_url, configure):
    @contextmanager
    def playing(classes, end, *faults, **settings):
        configure(**settings)
        counted = week.simulate(np.random.default_rng(1), classes, 0, end, TIDY, faults=faults)
        with Player(redis_url, classes, counted, 0) as player:

            def problems_at(minute):
                player.play_to(minute)
                problems_at.report = player.metrics.problems()
                return [(each.kind, each.subject) for each in problems_at.report.problems]

            yield problems_at

    return playing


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


@pytest.mark.parametrize(("factor", "later"), [(2.45, []), (4, [("slow", "busy")])])
def test_half_an_hour_of_past_keeps_only_a_large_slowdown_open(play, factor, later):
    with play([BUSY], 300, Fault("busy", 30, 300, factor=factor)) as problems_at:
        assert problems_at(40) == [("slow", "busy")]
        assert problems_at(300) == later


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
    ("job", "last_minute", "on_time", "late"),
    [(BUSY, 300, 8, 12), (HOURLY, 308, 80, 95), (NIGHTLY, 2 * DAY + 123, DAY + 100, DAY + 125)],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_class_stays_stopped_after_its_runs_have_expired(play, job, last_minute, on_time, late):
    end = last_minute + 8 * DAY
    with play([job], end, Fault(job.name, last_minute, end, stopped=True)) as problems_at:
        assert problems_at(last_minute + on_time) == []
        for minutes in (late, 5 * DAY):
            assert problems_at(last_minute + minutes) == [("stopped", job.name)]
        assert (problems_at(end), problems_at.report.has_recent_data) == ([], False)


def test_most_classes_stopping_at_once_is_one_problem(play):
    classes = [replace(BUSY, name=f"job {number}") for number in range(12)]
    with play(
        classes, 150, *(Fault(each.name, 120, 150, stopped=True) for each in classes)
    ) as problems_at:
        assert problems_at(135) == [("stopped", "(many)")]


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
