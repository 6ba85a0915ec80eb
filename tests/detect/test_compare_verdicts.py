"""Verdicts on simulated traffic. benchmarks/compare_rates.py measures the rates on far more."""

import time
from dataclasses import replace

import numpy as np
import pytest

import histostore
from benchmarks import compare_rates
from benchmarks.simulation import week
from benchmarks.simulation.arrays import Arrays
from benchmarks.simulation.player import Player
from benchmarks.simulation.week import TIDY, Effects, JobClass
from histostore.buckets import bucket_of
from histostore.detect.sums import Source

STEADY = JobClass("job", "default", runs=20, median_seconds=0.3, sigma=0.3)
MARK = 540


def verdicts(url, before, after, effects=TIDY, changed_at=MARK, history=180):
    """The verdicts that one class gets over five deploys."""
    found = set()
    for seed in range(5):
        random = np.random.default_rng(seed)
        parts = ((before, MARK - history, changed_at), (after, changed_at, MARK + 31))
        counted = [
            week.simulate(random, [each], *span, effects, [MARK])[0] for each, *span in parts
        ]
        with Player(url, [before], [np.concatenate(counted)], MARK - history) as player:
            player.mark("v2", MARK + 0.5)
            player.play_to(MARK + 31)
            found.add(player.metrics.compare().verdict)
    return found


def test_the_player_stores_what_a_worker_would(metrics, redis_url):
    start = int(time.time() // 600 - 20) * 10
    counted = np.zeros((150, week.FAST.stop), np.int64)
    for minute, seconds in ((0, 0.5), (1, 7.0), (140, 0.03), (141, 0.002)):
        histostore.record("job", seconds, at=(start + minute) * 60)
        histostore.record("job", 0, outcome="retry", error=TimeoutError(), at=(start + minute) * 60)
        counted[minute, [bucket_of(seconds), week.RETRIES]] = 1
        counted[minute, [week.TOTAL_US, week.LONGEST_US]] = seconds * 1e6
    counted[141, week.FAST.start + 10] = 1
    assert histostore.flush(timeout=60)

    def steps(source):
        reports = (source.job("job", period=period) for period in ("6h", "24h"))
        return [replace(step, failed_seconds=None) for each in reports for step in each.series]

    recorded = steps(metrics)
    with Player(redis_url, [STEADY], [counted], start, epoch=0) as player:
        player.play_to(start + 1)
        player.play_to(start + 150)
        assert steps(player.metrics) == recorded


def test_untidy_traffic_among_200_classes_hides_no_slowdown_and_makes_none():
    random = np.random.default_rng(1)
    assert max(compare_rates.false_alarms(random, Effects(), 4)) == 0
    for share in (0, 1 / 3, 1):
        assert min(compare_rates.caught(random, {"factor": 3}, share, 1)) == 1


def test_the_benchmarks_arrays_give_what_redis_gives(redis_url):
    random, at = np.random.default_rng(1), 4 * week.DAY + 600.5
    classes, end = week.application(random, 20), int(at) + 31
    faults = [week.Fault(each.name, int(at) + 1, end, factor=3) for each in classes[:4]]
    counted = week.simulate(random, classes, 0, end, deploys=[at], faults=faults)
    arrays = Arrays(classes, counted, 0)
    with Player(redis_url, classes, counted, 0) as player:
        player.mark("v2", at)
        player.play_to(end)
        stored, simulated = Source(player.store.snapshot()), arrays.at(end)
        plan, names = stored.plan(player.now - 3600, player.now), list(stored.last_run_at)
        assert len(plan) == 3
        for name, values in stored.read(plan, names).columns.items():
            assert values == pytest.approx(simulated.read(plan, names)[name], rel=1e-3, abs=0.1)
        jobs = player.metrics.compare().jobs
        regressed = {job.job_class for job in jobs if job.verdict == "regressed"}
        assert regressed == set(arrays.regressed([at], end)) != set()
        found = player.metrics.problems().problems, arrays.check(end).problems
        stored, simulated = ({(each.key, each.since, each.text) for each in some} for some in found)
        assert stored == simulated != set()


@pytest.mark.parametrize("history", [30, 180])
@pytest.mark.parametrize("effect", ["cold_starts", "swings", "slow_minutes", "ramps"])
def test_a_lone_class_is_not_blamed_for_untidy_traffic(redis_url, effect, history):
    busy, effects = replace(STEADY, runs=120), replace(TIDY, **{effect: True})
    assert "regressed" not in verdicts(redis_url, busy, busy, effects, history=history)
    slower = replace(busy, median_seconds=0.9)
    assert verdicts(redis_url, busy, slower, effects, history=history) == {"regressed"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"median_seconds": 0.3}, {"median_seconds": 0.33}),
        ({"median_seconds": 0.099, "sigma": 0.001}, {"median_seconds": 0.101}),
        ({"median_seconds": 0.0198, "sigma": 0.001}, {"median_seconds": 0.0202}),
        ({"median_seconds": 0.0001}, {"median_seconds": 0.0002}),
        ({"failure_rate": 0.1}, {"failure_rate": 0.12}),
        ({"failure_rate": 0}, {"failure_rate": 0.002}),
        ({"sigma": 0}, {"runs": 100}),
    ],
    ids=str,
)
def test_a_certain_but_small_change_is_unchanged(redis_url, before, after):
    busy = replace(STEADY, runs=1000, **before)
    assert verdicts(redis_url, busy, replace(busy, **after)) == {"unchanged"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"runs": 200}, {"median_seconds": 0.42}),
        ({"runs": 100}, {"slow_share": 0.1, "hump_gap": 20}),
        ({"runs": 100, "slow_share": 0.2, "hump_gap": 20}, {"slow_share": 0.5}),
        ({"runs": 7, "slow_share": 0.3, "hump_gap": 20}, {"median_seconds": 0.6}),
        ({"runs": 7, "failure_rate": 0.01}, {"failure_rate": 0.15}),
    ],
    ids=["1.4x", "a new tail", "a move between humps", "2x with humps", "failures"],
)
def test_a_lasting_change_is_caught(redis_url, before, after):
    old = replace(STEADY, **before)
    assert verdicts(redis_url, old, replace(old, **after)) == {"regressed"}


@pytest.mark.parametrize(
    ("minutes", "verdict"), [(-6, "unchanged"), (8, "regressed"), (15, "unchanged")]
)
def test_a_deploy_is_blamed_only_for_what_began_during_its_roll_out(redis_url, minutes, verdict):
    slower = replace(STEADY, median_seconds=0.9)
    assert verdicts(redis_url, STEADY, slower, changed_at=MARK + minutes) == {verdict}


def test_a_span_in_which_every_other_minute_is_slow_proves_nothing(redis_url):
    faults = [week.Fault("job", MARK + at, MARK + at + 1, factor=3) for at in (4, 6, 8, 10)]
    classes = [replace(STEADY, sigma=0.8)]
    counted = week.simulate(np.random.default_rng(1), classes, 360, 560, TIDY, faults=faults)
    with Player(redis_url, classes, counted, 360) as player:
        player.mark("v2", MARK + 0.5)
        player.play_to(MARK + 11)
        assert player.metrics.compare().verdict != "regressed"


def test_a_short_outage_is_no_regression(redis_url):
    down = replace(STEADY, failure_rate=1)
    assert "regressed" not in verdicts(redis_url, STEADY, down, changed_at=MARK + 28)
