"""The stated rates, on fewer deploys than benchmarks/compare_rates.py takes to measure them."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.compare_rates import SCENARIOS, JobClass, deploy, measure, simulate
from histostore.analysis.compare_verdicts import Side, judge

STEADY = JobClass(runs=600, median_seconds=0.3, sigma=0.3)


def verdicts(before, after, steps=30):
    """The verdicts that one class gets over ten deploys."""
    random = np.random.default_rng(5)
    return {deploy(random, {"job": (before, after)}, steps)[0].verdict for _ in range(10)}


@pytest.mark.timeout(900)
def test_at_most_one_harmless_deploy_in_fifty_is_blamed():
    assert measure(SCENARIOS["nothing"], 300, seed=1) <= 0.02


@pytest.mark.parametrize(
    "name",
    ["slower-skewed", "slower-two-humps", "failures", "first-bucket", "first-bucket-1-step", "cpu"],
)
def test_a_regression_among_200_classes_is_caught_19_times_in_20(name):
    assert measure(SCENARIOS[name], 25, seed=1, changed_classes=20) >= 0.95


@pytest.mark.parametrize(("before_runs", "after_runs"), [(5, 5), (19, 5000), (5000, 19), (0, 500)])
@pytest.mark.parametrize("factor", [1, 10])
def test_too_few_runs_on_either_side_is_not_enough_data(before_runs, after_runs, factor):
    after = replace(STEADY.slower(factor), runs=after_runs)
    assert verdicts(replace(STEADY, runs=before_runs), after) == {"not_enough_data"}


def test_25_runs_can_show_a_change_but_not_the_lack_of_one():
    few = replace(STEADY, runs=25)
    assert verdicts(few, few.slower(10)) == {"regressed"}
    assert verdicts(few, few) == {"not_enough_data"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (JobClass(30_000, 0.3, 0.3), JobClass(30_000, 0.33, 0.3)),
        (JobClass(3000, 0.099, 0.001), JobClass(3000, 0.101, 0.001)),
        (JobClass(3000, 0.0198, 0.001), JobClass(3000, 0.0202, 0.001)),
        (JobClass(3000, 0.0001, 0.1), JobClass(3000, 0.0002, 0.1)),
        (
            JobClass(50_000, 1, 0.3, failure_rate=0.1),
            JobClass(50_000, 1, 0.3, failure_rate=0.12),
        ),
        (JobClass(50_000, 1, 0.3), JobClass(50_000, 1, 0.3, failure_rate=0.002)),
    ],
    ids=["a tenth", "over an edge", "over the first edge", "0.1 ms", "10% to 12%", "0% to 0.2%"],
)
def test_a_certain_but_small_change_is_unchanged(before, after):
    assert verdicts(before, after) == {"unchanged"}


def test_identical_runs_are_unchanged_whatever_the_traffic():
    alike = JobClass(runs=300, median_seconds=0.1, sigma=0)
    assert verdicts(alike, replace(alike, runs=600)) == {"unchanged"}


def test_a_new_slow_tail_is_caught_although_the_median_holds():
    assert verdicts(STEADY, replace(STEADY, slow_share=0.1, hump_gap=10)) == {"regressed"}


def test_runs_that_move_to_the_slow_hump_are_caught():
    humps = replace(STEADY, slow_share=0.2, hump_gap=20)
    assert verdicts(humps, replace(humps, slow_share=0.5)) == {"regressed"}


def test_swings_from_minute_to_minute_are_not_mistaken_for_a_change():
    restless = JobClass(runs=3000, median_seconds=0.3, sigma=0.2, step_noise=0.5)
    random = np.random.default_rng(5)
    jobs = deploy(random, {str(number): (restless, restless) for number in range(100)})
    assert not [job for job in jobs if job.changes]
    assert verdicts(restless, restless.slower(4)) == {"regressed"}


def test_a_roll_out_that_takes_half_the_span_is_caught():
    random = np.random.default_rng(5)
    before, rolled_out = simulate(random, [STEADY, STEADY.slower(3)], 4, insights=False)

    def half(old, new):
        return np.concatenate([old[:2], new[2:]])

    columns = {name: half(before.columns[name], new) for name, new in rolled_out.columns.items()}
    after = Side(rolled_out.summary, half(before.histograms, rolled_out.histograms), columns)
    assert judge({"job": (before, after)})[0].verdict == "regressed"


def test_a_large_change_that_just_misses_the_threshold_is_not_called_unchanged():
    wide = JobClass(runs=200, median_seconds=0.3, sigma=1)
    pairs = {str(number): (wide, wide.slower(1.5)) for number in range(200)}
    found = [job.verdict for job in deploy(np.random.default_rng(5), pairs)]
    assert found.count("not_enough_data") > 20
