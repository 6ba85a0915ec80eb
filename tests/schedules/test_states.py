import time
from types import SimpleNamespace

import pytest

import histostore
from benchmarks.simulation.fleet import put_queue, put_worker
from histostore.alerting.checker import Checker
from histostore.process.declarer import Declared, minutes_where
from histostore.recording.schedules import cron_definition, store_cron
from histostore.storage.schema.schedules import Definition
from histostore.storage.write.schedules import ScheduleWriter
from tests.schedules.conftest import World
from tests.support.programs import run_program

HOUR, DAY = 3600, 86_400


def daily(name, hour=3, source="celery", text=None):
    definition = Definition(name, f"shop.{name}", "default", source, text, "UTC")
    return Declared(definition, minutes_where(lambda at: at % DAY == hour * HOUR))


def each_hour(name):
    return Declared(
        Definition(name, f"shop.{name}", "default", "celery", "every 1 h", None, None, HOUR)
    )


def fleet_of(world):
    """Return what `put_worker` and `put_queue` need, and set their clock."""
    store = world.metrics._store
    store.live.now = lambda: world.now
    return SimpleNamespace(store=store, keys=world.metrics._take().keys, now=world.now)


def test_a_weekday_job_that_died_on_tuesday_is_missed_since_then(world):
    world.declare_cron("payroll", "0 9 * * MON-FRI")
    assert world.schedules()["payroll"].state == "new"
    world.now += 9 * HOUR
    world.run("payroll")
    world.now += DAY + 299
    assert world.outcomes("payroll") == ["success", "pending"] and not world.problems()
    tuesday = world.now - 299
    world.now += 5 * DAY
    problem = world.problems()["missed", "payroll"]
    assert problem.since.timestamp() == tuesday and "last 4 due times" in problem.text
    assert world.schedules()["payroll"].next_due_at.timestamp() == tuesday + 6 * DAY


def test_office_hours_that_are_dead_are_missed_and_the_night_is_not(world):
    world.now += 17 * HOUR + 2690
    world.declare_cron("sync", "*/15 9-17 * * 1-5")
    world.now += 10
    world.run("sync")
    world.now += 15 * HOUR
    assert not world.problems()
    world.now += 7 * HOUR
    assert list(world.problems()) == [("missed", "sync")]


def test_a_run_by_hand_does_not_stand_in_but_the_next_due_run_ends_it(world):
    world.declare_cron("nightly", "@daily")
    world.now += DAY + 2 * HOUR
    world.run("nightly")
    world.now += HOUR
    assert list(world.problems()) == [("missed", "nightly")]
    world.now += 21 * HOUR
    world.run("nightly")
    world.now += 5
    assert world.outcomes("nightly")[-2:] == ["missed", "success"] and not world.problems()


def test_a_new_job_that_fails_is_a_problem_at_once_and_until_one_succeeds(world):
    declare = world.declarer([daily("export")])
    declare()
    world.now += 3 * HOUR
    first_at = world.now
    for outcome in ("failure", "failure", None):
        world.run("export", outcome)
        world.now += 5
        assert world.problems()["failing", "shop.export"].since.timestamp() == first_at
        world.now += DAY - 5
        declare()
    world.run("export")
    world.now += 5
    assert not world.problems() and world.schedules()["export"].state == "ok"


def test_a_retry_keeps_its_due_time_and_an_expected_failure_is_no_problem(world):
    world.declarer([daily("export"), daily("poll")])()
    world.now += 3 * HOUR
    world.run("export", "retry", job_id="7")
    world.run("poll", "failure", is_expected=True)
    world.now += HOUR
    assert world.schedules()["export"].state == "running" and not world.problems()
    world.run("export", job_id="7", seconds=9)
    world.now += 10
    [due] = world.schedules()["export"].recent
    assert (due.outcome, due.seconds, due.job_id) == ("success", 9, "7")


def test_a_run_whose_worker_vanished_is_not_left_running(world):
    world.declare_cron("backup", "@daily")
    world.run("backup", None, is_listed=True, job_class="backup")
    world.now += 60
    assert world.schedules()["backup"].state == "running"
    world.now += 600
    assert world.outcomes("backup") == ["unknown"]
    assert "vanished" in world.problems()["failing", "backup"].text


def test_a_task_that_is_locked_out_is_said_to_be_skipped(world):
    declare = world.declarer([each_hour("sync")])
    for outcome in ("success", "skipped", "skipped", "skipped"):
        declare()
        world.now += HOUR
        world.run("sync", outcome)
    world.now += 400
    declare()
    assert "was skipped at its last 3 due times" in world.problems()["missed", "sync"].text


def test_an_interval_counts_from_its_last_send(world):
    declare = world.declarer([each_hour("sync")])
    declare()
    for gap in (600, HOUR + 200, HOUR + 1, HOUR - 2, 3 * HOUR + 9):
        world.now += gap
        world.run("sync")
    world.now += 10
    assert world.outcomes("sync") == ["success"] * 4 + ["missed"] * 2 + ["success"]
    assert world.schedules()["sync"].next_due_at.timestamp() == world.now - 10 + HOUR
    world.now += 50 * HOUR
    declare()
    assert world.problems()["missed", "sync"].since.timestamp() < world.now - 48 * HOUR


def test_two_schedules_of_one_class_are_judged_apart(world):
    shared = [
        each._replace(definition=each.definition._replace(job_class="shop.sync"))
        for each in (daily("eu"), daily("us"))
    ]
    declare = world.declarer(shared)
    declare()
    world.now += 3 * HOUR
    world.run("eu")
    world.now += 400
    declare()
    assert list(world.problems()) == [("missed", "us")]


def test_a_beat_that_never_started_is_one_problem_that_can_be_muted(world, configure):
    world.declarer([daily("a"), daily("b"), each_hour("c")], of_scheduler=False)()
    world.now += 4 * HOUR
    [(key, problem)] = world.problems().items()
    assert key == ("missed", "celery-beat") and "3 schedules" in problem.text
    assert "not running or not instrumented, so" in problem.text
    configure(alerts="missed:celery-beat=off")
    muted = histostore.Metrics()
    muted._store.now = lambda: world.now
    assert not muted.problems().problems


def test_a_dead_beats_own_schedules_outlive_it_but_not_those_that_workers_dropped(world):
    configured = [daily("kept"), daily("dropped")]
    in_database = [daily(name, source="django-celery-beat") for name in ("kept", "dropped", "own")]
    world.declarer(in_database)()
    worker = world.declarer(configured, of_scheduler=False)
    worker()
    del configured[1]
    worker()
    assert len(world.schedules()) == 3
    world.now += HOUR
    worker()
    sources = {name: each.source for name, each in world.schedules().items()}
    assert sources == {"kept": "django-celery-beat", "own": "django-celery-beat"}


def test_in_a_rolling_deploy_edits_and_removals_raise_nothing(world):
    old = world.declarer([daily("moved"), daily("removed")])
    assert old()
    world.now += 2 * HOUR
    new = world.declarer([daily("moved", hour=5)])
    assert new() and not old()
    world.now += 2 * HOUR
    new()
    assert not world.problems() and list(world.schedules()) == ["moved"]
    world.now += 2 * HOUR
    new()
    assert list(world.problems()) == [("missed", "moved")]


def test_the_limit_can_be_set_by_name(configure):
    configure(alerts="missed=1m, missed:slow*=2h")
    world = World()
    for name in ("quick", "slow-one"):
        world.declare_cron(name, "0 1 * * *")
    world.now += HOUR + 75
    assert list(world.problems()) == [("missed", "quick")]


def test_a_due_time_in_an_outage_of_redis_is_unknown(world):
    world.declare_cron("nightly", "0 1 * * *")
    world.now += 2 * HOUR
    keys = world.metrics._take().keys
    world.metrics._store.client.set(keys.live("outage"), f"{world.now - 2 * HOUR} {time.time()}")
    assert world.outcomes("nightly") == ["unknown"] and not world.problems()


def test_runs_of_a_process_that_does_not_know_the_schedule_count(server, metrics_with):
    metrics = metrics_with(url=server.url)
    minute = time.time() // 60 * 60
    definition = cron_definition("ping", "* * * * *", "UTC", source="schedule")
    snapshot = metrics._take()
    store_cron(
        [definition], ScheduleWriter(snapshot.connection, snapshot.settings.namespace), minute - 601
    )
    for ago, outcome in ((600, "success"), (480, "failure")):
        histostore.record("ping", 2, at=minute - ago + 3, outcome=outcome)
    assert histostore.flush(60)
    [schedule] = metrics.schedules().schedules
    oldest = [(due.outcome, due.seconds) for due in reversed(schedule.recent)][:4]
    assert oldest == [("success", 2), ("missed", None), ("failure", None), ("missed", None)]


def test_forgetting_removes_a_schedule_and_names_one_that_is_not_there(world):
    world.declare_cron("nightly", "@daily")
    world.metrics.forget_schedule("nightly")
    assert not world.schedules()
    with pytest.raises(LookupError, match="no schedule named 'nightly'"):
        world.metrics.forget_schedule("nightly")


def test_a_schedule_with_many_due_times_inside_the_limit_is_missed_all_the_same(world):
    often = each_hour("often").definition._replace(interval_seconds=2)
    declare = world.declarer([Declared(often)])
    declare()
    world.run("often")
    world.now += 300
    assert not world.problems()
    world.now += 20
    declare()
    assert "has not run for 5 min" in world.problems()["missed", "often"].text


@pytest.mark.parametrize(("is_edited", "ending"), [(True, "removed"), (False, "recovered")])
def test_a_missed_schedule_recovers_by_running_and_not_by_an_edit(world, is_edited, ending):
    declare = world.declarer(declared := [each_hour("sync")])
    declare()
    world.now += HOUR
    world.run("sync")
    world.now += HOUR + 600
    declare()
    assert list(world.problems()) == [("missed", "sync")]
    Checker(world.metrics, 0).check()
    if is_edited:
        declared[0] = daily("sync", hour=20)
    else:
        world.run("sync")
    world.now += 60
    declare()
    assert not world.problems()
    Checker(world.metrics, 0).check()
    assert [each.ending for each in world.metrics.incidents().incidents] == [ending]


@pytest.mark.parametrize(
    ("depth", "running", "has_beat", "keys"),
    [
        (900, [], True, ["backlog:default"]),
        (900, [("hang", 2 * HOUR)], True, ["stuck:hang"]),
        (0, [("hang", 2 * HOUR)], True, ["stuck:hang"]),
        (900, [], False, ["backlog:default", "missed:celery-beat"]),
    ],
)
def test_runs_that_are_missed_in_a_blocked_queue_are_part_of_that_problem(
    world, depth, running, has_beat, keys
):
    declare = world.declarer([daily("a"), daily("b")], of_scheduler=has_beat)
    declare()
    world.now += 3 * HOUR + 600
    declare()
    player = fleet_of(world)
    put_worker(player, "pod", "default", world.now, running, slots=1)
    put_queue(player, "default", [depth] * 3, 900)
    found = world.problems().values()
    assert [each.key for each in found] == keys
    assert any("scheduled runs are missed" in each.text for each in found) == has_beat


@pytest.mark.parametrize(("served", "more"), [(["mail"], ["missed:celery-beat"]), ([], [])])
def test_one_queue_without_workers_does_not_hide_a_dead_scheduler(world, served, more):
    digest = daily("digest")
    digest = digest._replace(definition=digest.definition._replace(queue="mail"))
    world.declarer([daily("a"), digest], of_scheduler=False)()
    world.now += 3 * HOUR + 600
    player = fleet_of(world)
    put_queue(player, "default", [9] * 3, 900)
    for queue in served:
        put_worker(player, "pod", queue, world.now)
    assert [each.key for each in world.problems().values()] == ["no_workers:default", *more]


@pytest.mark.parametrize(("entries", "notices"), [(1, ["duplicate"]), (2, [])])
def test_two_jobs_at_each_due_time_are_too_many_unless_two_entries_send_them(
    world, entries, notices
):
    declare = world.declarer([daily("sync")] * entries)
    declare()
    world.now += 3 * HOUR
    for _ in range(3):
        world.run("sync")
        world.run("sync")
        world.now += DAY
    world.now -= HOUR
    assert world.outcomes("sync") == ["success"] * 3
    assert [each.kind for each in world.metrics.problems().notices] == notices


def test_workers_do_not_bring_back_the_entries_of_a_beat_that_has_disabled_them_all(world):
    beat = world.declarer(enabled := [daily("sync", source="django-celery-beat")])
    worker = world.declarer([daily("sync")], of_scheduler=False)
    beat()
    enabled.clear()
    for _ in range(12):
        world.now += 10
        beat()
        worker()
    assert not world.schedules()


def test_a_long_run_that_is_a_step_of_another_job_has_not_vanished(worker_env):
    """No worker lists a step. Here a run that should be listed, and is not, is lost at once."""
    source = """
        import histostore
        from histostore.detect.schedules import states
        from histostore.storage.read.live import LiveReader
        states._UNLISTED_SECONDS, LiveReader.outage = 0, lambda *_: (0, 0)
        histostore.schedule("report", "* * * * *")
        with histostore.track("actor"), histostore.track("report"):
            assert histostore.flush(60)
            print(*(each.state for each in histostore.Metrics().schedules().schedules))
    """
    assert run_program(source, worker_env).stdout == "running\n"


@pytest.mark.parametrize("place", range(3))
def test_among_entries_of_one_name_a_success_does_not_clear_anothers_failure(world, place):
    declare = world.declarer([daily("sync")] * 3)
    declare()
    world.now += 3 * HOUR
    for fails in (True, True, False):
        for entry in range(3):
            assert not entry > place or world.schedules()["sync"].state == "failed"
            world.run("sync", "failure" if fails and entry == place else "success")
            world.now += 5
        world.now += 600 - 15
        assert list(world.problems()) == [("failing", "shop.sync")] * fails
        world.now += DAY - 600
        declare()
    assert world.outcomes("sync")[:3] == ["failure", "failure", "success"]
