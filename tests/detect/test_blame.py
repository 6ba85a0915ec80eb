"""Which deploy a change is blamed on, and when it ended. Marks are v0, v1 and so on."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from benchmarks.simulation.fleet import put_worker, simulated_clock
from benchmarks.simulation.week import DAY, Effects, Fault
from histostore.alerting.checker import Checker
from tests.detect.scenes import BUSY, HOURLY, record_minutes
from tests.detect.test_compare import AFTER, BEFORE, mark, step_start

AT = 600


@pytest.fixture
def deploys(play):
    @contextmanager
    def playing(classes, end, marks, *faults, **options):
        with play(classes, end, *faults, marks=marks, **options) as scene:
            yield scene.player

    return playing


def regressed(player, minute):
    """Return the labels of the deploys that have regressed by then, oldest first."""
    player.play_to(minute)
    while (report := player.metrics.verdicts()).not_judged:
        pass
    return [each.deploy.label for each in report.verdicts[::-1] if each.verdict == "regressed"]


def is_standing(player, minute):
    player.play_to(minute)
    return any(c.standing for each in player.metrics.verdicts().verdicts for c in each.changes)


@pytest.mark.parametrize("start", range(AT, AT + 10, 3))
def test_a_slowdown_between_two_deploys_is_found_the_next_day(deploys, start):
    marks = [start + minutes + 0.5 for minutes in (-110, -50, 0, 27, 80)]
    with deploys([BUSY], 2 * DAY, marks, Fault("busy", start + 1, start + 28, factor=2)) as player:
        assert regressed(player, 2 * DAY) == ["v2"]
        report = player.metrics.compare("v2")
        assert ("less sure" in report.warnings[0], report.jobs[0].changes[0].ended_by) == (
            True,
            "v3",
        )


@pytest.mark.parametrize("start", range(AT, AT + 10))
def test_a_release_rolled_back_in_eight_minutes_is_found_the_next_day(deploys, start):
    fault = Fault("busy", start + 1, start + 9, factor=2, failure_rate=0.2)
    with deploys([BUSY], 2 * DAY, [start + 0.5, start + 8.5], fault) as player:
        assert "v0" in regressed(player, 2 * DAY)
        assert not is_standing(player, 2 * DAY)


def test_a_verdict_that_a_checker_saved_stays_the_same_and_outlives_its_rows(deploys):
    fault = Fault("busy", AT + 1, AT + 9, factor=2)
    with deploys([BUSY], 5 * DAY, [AT + 0.5, AT + 8.5], fault) as player:
        player.play_to(AT + 50)
        first = player.metrics.compare("v0")
        assert not list(player.store.client.scan_iter(f"{player.keys.deploys}:verdict:*"))
        Checker(player.metrics, 0).check()
        player.play_to(2 * DAY)
        assert (player.metrics.compare("v0"), first.verdict) == (first, "regressed")
        client = player.store.client
        client.delete(*client.scan_iter(f"{player.keys.deploys}:report:*"))
        player.play_to(5 * DAY)
        brief = player.metrics.compare("v0")
        assert (brief.jobs, "expired" in brief.warnings[0]) == (first.jobs, True)


@pytest.mark.parametrize("read_at", [AT + 60, 2 * DAY])
@pytest.mark.parametrize("start", [AT, AT + 4, AT + 9])
def test_a_new_class_that_fails_is_blamed_on_its_own_deploy(deploys, start, read_at):
    classes = [BUSY, replace(BUSY, name="new", runs=3, failure_rate=1)]
    marks, fault = [start - 120, start + 0.5], Fault("new", 0, start + 1, stopped=True)
    with deploys(classes, read_at, marks, fault) as player:
        assert regressed(player, read_at) == ["v1"]
        assert player.metrics.compare("v0").verdict == "unchanged"


@pytest.mark.parametrize(
    ("other", "blamed"), [(-7, ["v1"]), (7, ["v0"]), (3, ["v0", "v1"]), (-3, ["v0", "v1"])]
)
def test_a_doubling_is_blamed_on_its_mark_and_those_too_near_to_tell(deploys, other, blamed):
    marks, fault = sorted([AT + 0.5, AT + other + 0.5]), Fault("busy", AT + 1, DAY, factor=2)
    with deploys([replace(BUSY, runs=8)], AT + 60, marks, fault) as player:
        assert regressed(player, AT + 60) == blamed
        together = player.metrics.compare(blamed[0]).together_with
        assert [each.label for each in together] == blamed[1:]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("runs", [4, 40])
def test_a_rollback_clears_the_regression_for_good(deploys, runs, seed):
    marks, fault = [AT + 0.5, AT + 20.5], Fault("busy", AT + 1, AT + 21, factor=3)
    options = {"effects": Effects(ramps=False), "seed": seed}
    with deploys([replace(BUSY, runs=runs)], AT + 120, marks, fault, **options) as player:
        assert is_standing(player, AT + 20)
        assert [at for at in range(AT + 35, AT + 120, 6) if is_standing(player, at)] == []
        assert player.metrics.compare("v0").jobs[0].changes[0].ended_by == "v1"


@pytest.mark.parametrize("minutes", [8, 40, 300])
@pytest.mark.parametrize(("factor", "blamed"), [(5, ["v0"]), (1 / 20, [])])
def test_a_rollback_is_neither_suspicious_nor_a_regression(deploys, factor, blamed, minutes):
    back = AT + minutes
    fault = Fault("busy", AT + 1, back + 1, factor=factor)
    with deploys([BUSY], back + 40, [AT + 0.5, back + 0.5], fault) as player:
        assert regressed(player, back + 40) == blamed
        report = player.metrics.compare("v1")
        told = [*report.jobs[0].changes, *report.notices]
        assert told and all("back to its usual time" in each.text for each in told)


def test_a_gain_in_a_class_whose_times_vary_widely_is_not_called_a_return(deploys):
    humped = replace(BUSY, slow_share=0.5, hump_gap=100)
    for seed in range(4):
        with deploys(
            [humped], AT + 40, [AT + 0.5], Fault("busy", AT + 1, DAY, 0.6), seed=seed
        ) as player:
            player.play_to(AT + 40)
            [change] = player.metrics.compare().jobs[0].changes
            assert (change.verdict, "usual" in change.text) == ("improved", False)


def test_a_bad_release_that_is_deployed_again_regresses_again(deploys):
    faults = Fault("busy", AT + 1, AT + 41, factor=5), Fault("busy", AT + 81, DAY, factor=5)
    with deploys([BUSY], AT + 120, [AT + 0.5, AT + 40.5, AT + 80.5], *faults) as player:
        assert regressed(player, AT + 120) == ["v0", "v2"]


def test_an_hourly_job_that_fails_blames_the_deploy_before_its_first_failure(deploys):
    marks = [AT + 30 + 60 * hours for hours in range(-2, 4)]
    fault = Fault("hourly", AT + 30, AT + 300, failure_rate=1)
    with deploys([HOURLY], AT + 400, marks, fault) as player:
        assert regressed(player, AT + 290) == ["v2"]
        assert (is_standing(player, AT + 290), is_standing(player, AT + 320)) == (True, False)


def test_a_deploy_just_before_a_daily_slow_hour_is_not_blamed(deploys):
    faults = [Fault("busy", AT + 1 + day * DAY, AT + 61 + day * DAY, factor=3) for day in range(3)]
    with deploys([BUSY], 3 * DAY, [2 * DAY + AT + 0.5], *faults) as player:
        assert regressed(player, 2 * DAY + AT + 40) == []


def test_marks_every_four_minutes_are_all_judged_in_small_groups(deploys):
    marks = [AT + 4 * number + 0.5 for number in range(60)]
    with deploys([BUSY], AT + 280, marks, Fault("busy", AT + 121, DAY, factor=3)) as player:
        assert regressed(player, AT + 280) == ["v29", "v30", "v31"]
        assert max(len(each.together_with) for each in player.metrics.verdicts().verdicts) <= 3


def test_tasks_that_move_to_another_module_are_one_notice(metrics):
    at = mark("v2", step_start(60))
    for task in "abc":
        record_minutes(f"shop.{task}", at, BEFORE, {"success": 5})
        record_minutes(f"store.{task}", at, AFTER, {"success": 5})
    [notice] = metrics.compare().notices
    assert notice.text == "shop.a is now store.a; shop.b is now store.b; shop.c is now store.c"


@pytest.mark.parametrize(("minutes", "verdict"), [(1, "not_enough_data"), (20, "unchanged")])
def test_a_release_that_is_rolled_back_at_once_is_not_cleared_by_the_old_ones_runs(
    deploys, monkeypatch, minutes, verdict
):
    with deploys([BUSY], AT + 30, [AT - 200.5, AT + 0.5]) as player, simulated_clock(player):
        player.mark("v0", AT + minutes + 0.5)
        player.play_to(AT + 30)
        put_worker(player, "old", "default", player.now)
        [status] = player.store.live.workers(0)
        stating = [replace(status, release="v0")]
        monkeypatch.setattr(player.store.live, "workers", lambda *_, **__: iter(stating))
        assert player.metrics.compare("v1").verdict == verdict
        while (report := player.metrics.verdicts()).not_judged:
            pass
        assert [each.verdict for each in report.verdicts] == ["unchanged", verdict, "unchanged"]
