"""One cause is one incident, and ends as recovered only on evidence. On a simulated clock."""

import logging
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

import histostore
import webui
from benchmarks.simulation import week
from benchmarks.simulation.fleet import put_queue, put_worker, simulated_clock
from benchmarks.simulation.player import Player
from histostore.alerting.checker import Checker
from histostore.alerting.tracking import CheckerState, update
from histostore.alerts import Alerts
from histostore.detect.problems import running
from histostore.detect.problems.results import Checked, ProblemsReport, problem
from histostore.query.results import instant
from histostore.storage.read.store import Store
from histostore.storage.schema.keys import identify
from tests.cli.support import announced_url, fetch_json
from tests.detect.scenes import record_minutes
from tests.detect.test_live import CLASSES
from tests.integrations.harness import WorkerCommand
from tests.lines.test_workers import doing, fleet  # noqa: F401
from tests.support.browser import chromium, serving, watched_page
from tests.support.waiting import wait_until


class Night:
    """Three classes have run for two hours. No run finishes in the minutes of `silent`."""

    def __init__(self, player):
        self.player, self.minute, self.checker = player, 120, Checker(player.metrics, 60)

    def pass_minutes(self, count, each_minute=lambda: None):
        for _ in range(count):
            self.minute += 1
            self.player.play_to(self.minute)
            each_minute()
            self.checker.check()
        return [(each.kind, each.ending) for each in reversed(self.incidents())]

    def incidents(self):
        return self.player.metrics.incidents().incidents

    def work(self, depth=0, age_seconds=None, running=()):
        put_worker(self.player, "new", "mail", self.player.now, running)
        put_queue(self.player, "mail", [depth] * 3, age_seconds)


@pytest.fixture
def night(redis_url, request):
    counted = week.simulate(np.random.default_rng(1), CLASSES, 0, 200, week.TIDY)
    for minutes in counted:
        minutes[getattr(request, "param", slice(0))] = 0
    with Player(redis_url, CLASSES, counted, 0) as player, simulated_clock(player):
        player.play_to(120)
        yield Night(player)


@pytest.mark.parametrize("night", [slice(120, 123)], indirect=True)
def test_workers_that_are_killed_and_replaced_are_one_story_which_ends(night):
    for number in range(3):
        put_worker(night.player, f"pod{number}", "mail", night.player.now, [("job0", 1)])
    put_queue(night.player, "mail", [40], 5)
    assert night.pass_minutes(3) == [("crashing", None)]
    assert "no worker" in night.incidents()[0].symptoms[0]
    assert night.pass_minutes(5, night.work) == [("crashing", "recovered")]


@pytest.mark.parametrize("night", [slice(140, 170)], indirect=True)
def test_killing_the_workers_of_a_backlog_is_no_all_clear(night):
    assert night.pass_minutes(20, lambda: night.work(900, 2000, [("job0", 1)])) == [
        ("backlog", None)
    ]
    assert night.pass_minutes(30) == [("backlog", None), ("no_workers", None)]
    workers_back = night.pass_minutes(5, lambda: night.work(1500, 2000))
    assert workers_back == [("backlog", None), ("no_workers", "recovered")]
    assert night.pass_minutes(4, night.work) == [("backlog", "recovered"), workers_back[1]]


@pytest.mark.parametrize("night", [slice(120, 200)], indirect=True)
def test_when_every_slot_hangs_that_is_one_incident_dated_from_the_hang(night):
    hung_at = int(night.player.now) - 1

    def hang():
        age = night.player.now - hung_at
        night.work(50, age, [("job0", age)] * 8)

    assert night.pass_minutes(7, hang) == [("stuck", None)]
    [found], [incident] = night.player.metrics.problems().problems, night.incidents()
    assert found.since.timestamp() == incident.began_at.timestamp() == hung_at
    assert "jobs wait behind" in found.text and incident.evidence.worker == "new"
    assert "recovered" not in dict(night.pass_minutes(30)).values()


def test_the_time_without_a_check_is_listed(night):
    night.pass_minutes(2, night.work)
    stopped_at, night.minute = int(night.player.now), night.minute + 30
    night.pass_minutes(2, night.work)
    first, second = night.player.metrics.incidents().unchecked
    assert first.end.timestamp() == stopped_at - 60
    assert (second.start.timestamp(), second.end.timestamp()) == (stopped_at, stopped_at + 31 * 60)


def test_by_morning_the_home_page_leads_to_the_incident_and_its_charts(night):
    night.pass_minutes(3, lambda: night.work(0, None, [("job1", 900)]))
    assert night.pass_minutes(30, night.work) == [("stuck", "recovered")]
    app = webui.create_app(metrics=night.player.metrics, authorize=lambda: True)
    shades = "plot => plot.layout.shapes.filter(shape => shape.type == 'rect').length"
    with serving(app) as origin, chromium() as browser, watched_page(browser, origin) as page:
        page.goto("/")
        expect(page.locator("#history")).to_contain_text("Nobody was checking until")
        page.locator("#history li a").click()
        expect(page.locator("#evidence")).to_contain_text("Seen on new")
        page.locator("#that-time").get_by_role("link", name="job1").click()
        page.locator("#plot-runs .bars").first.wait_for(state="attached")
        assert "end=" in page.url and page.locator("#plot-runs").evaluate(shades) == 1
        page.goto("/job?job_class=job2")
        page.locator("#plot-runs .bars").first.wait_for(state="attached")
        assert page.locator("#plot-runs").evaluate(shades) == 0


def test_a_served_ui_checks_although_nobody_visits(metrics, worker_env):
    with WorkerCommand(
        ["-m", "histostore", "web", "--no-auth", "--bind", "0"], worker_env
    ) as server:
        wait_until(lambda: metrics.incidents().last_check_at, "its check", timeout=90)
        assert fetch_json(f"{announced_url(server)}/api/incidents")["last_check_at"]


def stories_over(minutes, is_present, ending):
    state = CheckerState()
    for minute in range(minutes):
        report = ProblemsReport(
            at=instant(minute * 60),
            problems=(problem("slow", "job", 0, "slow"),) * is_present(minute),
            checked=Checked(classes=1, queues=1, workers=1),
            has_recent_data=True,
            last_run_at=None,
            _ending=lambda *_: ending,
        )
        state = CheckerState(incidents=update(state, report, Alerts(), 120, str(minute)))
    return [each.incident.ending for each in state.incidents.values()]


def test_a_problem_that_flickers_for_hours_is_two_incidents():
    assert stories_over(700, lambda at: at < 600 and at % 20 < 5, "recovered") == ["recovered"] * 2


def test_a_problem_that_is_merely_gone_never_recovers():
    assert stories_over(1400, lambda at: at < 5, None) == [None]
    assert stories_over(1500, lambda at: at < 5, None) == ["removed"]


@pytest.mark.parametrize("night", [slice(122, 200)], indirect=True)
def test_killing_the_worker_of_a_stuck_run_is_no_recovery(night):
    assert night.pass_minutes(2, lambda: night.work(0, None, [("job0", 3000)])) == [("stuck", None)]
    assert night.pass_minutes(15)[0] == ("stuck", None)
    assert night.pass_minutes(4, night.work)[0] == ("stuck", "recovered")


@pytest.mark.parametrize("night", [np.r_[120:124, 125:200]], indirect=True)
def test_a_run_that_ends_while_the_broker_is_down_is_no_recovery(night, monkeypatch):
    failure = SimpleNamespace(since=night.player.now, error_type="ConnectionError")
    monkeypatch.setattr(night.player.store.live, "broker_failures", lambda _: {"mail": failure})
    night.checker = Checker(night.player.metrics, 0)
    alive = partial(put_worker, night.player, "new", "mail")
    assert night.pass_minutes(9, lambda: alive(night.player.now)) == [("broker", None)]
    assert night.pass_minutes(1, night.work) == [("broker", "recovered")]


def test_a_slowdown_that_becomes_a_notice_has_not_recovered(redis_url):
    job = replace(CLASSES[0], runs=3000, median_seconds=0.01, sigma=0.2)
    random, slower = np.random.default_rng(1), [week.Fault(job.name, 120, 200, factor=3)]
    busy, quiet = (
        week.simulate(random, [each], 0, 200, week.TIDY, faults=slower)[0]
        for each in (job, replace(job, runs=30))
    )
    with Player(redis_url, [job], [np.concatenate([busy[:130], quiet[130:]])], 0) as player:
        player.play_to(120)
        assert Night(player).pass_minutes(40) == [("slow", None)]
        assert [each.kind for each in player.metrics.problems().notices] == ["slow"]


def test_a_backlog_whose_readings_stop_has_not_recovered(night):
    night.checker = Checker(night.player.metrics, 0)
    assert night.pass_minutes(2, lambda: night.work(900, 2000)) == [("backlog", None)]
    put_queue(night.player, "mail", [900] * 3, 2000, at=night.player.now + 5)
    alive = partial(put_worker, night.player, "new", "mail")
    assert night.pass_minutes(3, lambda: alive(night.player.now)) == [("backlog", None)]
    assert night.pass_minutes(1, night.work) == [("backlog", "recovered")]


def test_a_depth_goes_stale_as_soon_after_a_pause_in_the_readings(night):
    player = night.player
    put_queue(player, "mail", [900] * 3, 5, at=player.now - 250)
    depths = player.keys.live(f"depths:{identify('mail').digest}")
    earlier = dict(player.store.client.zrange(depths, 0, -1, withscores=True))
    put_queue(player, "mail", [900], 5)
    player.store.client.zadd(depths, earlier)
    for seconds, is_shown in ((20, True), (45, False)):
        player.now += seconds
        assert (b"histostore_queue_depth{" in player.metrics.prometheus()) == is_shown


@pytest.mark.parametrize("night", [slice(120, 200)], indirect=True)
def test_purging_a_queue_that_has_no_workers_is_no_recovery(night):
    player, sent_at = night.player, night.player.now

    def measure(depth):
        return lambda: put_queue(player, "mail", [depth] * 3, depth and player.now - sent_at)

    assert night.pass_minutes(7, measure(900)) == [("no_workers", None)]
    assert night.pass_minutes(4, measure(0)) == [("no_workers", "removed")]


def test_crashes_do_not_stay_open_once_the_work_is_done_and_the_fleet_has_left(night):
    for number in range(3):
        put_worker(night.player, f"pod{number}", "mail", night.player.now, [("job0", 1)])
    assert night.pass_minutes(3, night.work) == [("crashing", None)]
    night.player.store.client.zrem(night.player.keys.live("workers"), "new")
    empty = partial(put_queue, night.player, "mail", [0] * 3, None)
    assert night.pass_minutes(6, empty) == [("crashing", "removed")]


def test_a_run_that_still_hangs_has_not_recovered_when_its_class_gets_more_time(night, monkeypatch):
    hung_at = night.player.now - 900

    def hang():
        night.work(0, None, [("job0", night.player.now - hung_at)])

    assert night.pass_minutes(2, hang) == [("stuck", None)]
    monkeypatch.setattr(running, "_longest_usual_seconds", lambda *_: (7200, 2400))
    assert night.pass_minutes(4, hang) == [("stuck", None)]
    assert night.pass_minutes(4, night.work) == [("stuck", "recovered")]


@pytest.mark.parametrize(("peers", "ending"), [("", "removed"), ("abc", "recovered")])
def test_a_slow_worker_recovers_only_beside_its_peers(metrics, fleet, monkeypatch, peers, ending):  # noqa: F811
    for name, seconds in zip("abcde", (0.5, 0.5, 0.5, 6, 0.5), strict=True):
        fleet(name, *doing(range(12), seconds))
    live = metrics._store.live
    statuses = {each.name: each for each in live.workers(0)}
    checker, healthy = Checker(metrics, 0), statuses.pop("e")
    monkeypatch.setattr(live, "workers", lambda *_, **__: iter(statuses.values()))
    monkeypatch.setattr(live, "now", lambda: healthy.seen_at)
    monkeypatch.setattr(metrics._store, "now", live.now)
    assert [each.key for each in checker.check().problems] == ["worker:d"]
    statuses = {name: statuses[name] for name in f"{peers}d"}
    if peers:
        statuses["d"].work = healthy.work
    assert not checker.check().problems
    assert [each.ending for each in metrics.incidents().incidents] == [ending]


@pytest.mark.parametrize(("runs", "errors"), [(10, 5), (1, 1), (30, 6)])
@pytest.mark.parametrize(("is_excused", "ending"), [(True, "removed"), (False, "recovered")])
def test_calling_an_error_expected_is_no_recovery(
    configure, monkeypatch, runs, errors, is_excused, ending
):
    start = (time.time() // 3600 - 2) * 3600 + 30
    bad = {"success": runs, KeyError(): errors}
    configure()
    record_minutes("job", start, range(-90, 0), {"success": runs})
    record_minutes("job", start, range(30), bad)
    for minute in range(30, 60):
        monkeypatch.setattr(Store, "now", lambda _, at=start + minute * 60: at)
        metrics = histostore.Metrics()
        Checker(metrics, 0).check()
        if minute == 30:
            configure(expected_errors="KeyError")
        [incident] = metrics.incidents().incidents
        if incident.ending:
            break
        record_minutes("job", start, [minute], bad if is_excused else {"success": runs})
    assert (incident.kind, incident.ending) == ("failing", ending)


@pytest.mark.parametrize(("is_excused", "ending"), [(True, "removed"), (False, "recovered")])
def test_calling_a_logger_expected_is_no_recovery(configure, monkeypatch, is_excused, ending):
    start = (time.time() // 3600 - 2) * 3600 + 30
    configure()
    for minute in range(-60, 60):
        at = start + minute * 60
        if minute >= 30:
            assert histostore.flush(timeout=60)
            monkeypatch.setattr(Store, "now", lambda _, at=at: at)
            Checker(metrics := histostore.Metrics(), 0).check()
            [incident] = metrics.incidents().incidents
            if incident.ending:
                break
        if minute == 30:
            configure(expected_errors="mail")
        monkeypatch.setattr("histostore.recording.run.time", lambda at=at: at + 1)
        for _ in range(10):
            with histostore.track("job") as run:
                if 0 <= minute < 30 or (minute >= 30 and is_excused):
                    logging.getLogger("mail").error("refused")
                run.extras.seconds = 1
    assert (incident.kind, incident.ending) == ("failing", ending)


def test_a_depth_that_three_hosts_measure_at_once_is_fresh_until_their_next_turn(night):
    player = night.player
    put_queue(player, "mail", [900], 5)
    times = [player.now - turn - lag for turn in (0, 120, 240) for lag in (0, 0.1, 0.2)]
    depths = player.keys.live(f"depths:{identify('mail').digest}")
    player.store.client.zadd(depths, {f"{at} 900": at for at in times})
    player.now += 119
    assert not player.metrics.now().queues[0].is_stale
