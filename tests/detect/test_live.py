"""Problems of workers and queues: on a simulated clock, and with a real worker."""

import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import histostore
import webui
from benchmarks import problem_rates
from benchmarks.simulation import week
from benchmarks.simulation.fleet import put_queue, put_worker, simulated_clock
from benchmarks.simulation.player import Player
from benchmarks.simulation.week import TIDY, Fault, JobClass
from histostore.alerts import KINDS
from histostore.storage.connection import Connection
from tests.support.waiting import wait_until
from tests.webui.scenes import text_of

CLASSES = [replace(JobClass("", "mail", 40, 0.3, 0.5), name=f"job{n}") for n in range(3)]


@pytest.fixture
def player(redis_url):
    """Three classes have run for two hours, until now."""
    counted = week.simulate(np.random.default_rng(1), CLASSES, 0, 120, TIDY)
    with Player(redis_url, CLASSES, counted, 0) as playing, simulated_clock(playing):
        playing.play_to(120)
        yield playing


def texts(player):
    return {each.kind: each.text for each in player.metrics.problems().problems}


def test_when_all_workers_die_that_is_the_one_problem(player):
    for number in range(3):
        put_worker(player, f"pod{number}", "mail", player.now, [("job0", 1)])
    put_queue(player, "mail", [400], 600)
    for minutes in (3, 57):
        player.now += minutes * 60
        assert list(texts(player)) == ["no_workers"]
    assert texts(player)["no_workers"] == (
        "mail: no worker for 60 min; its last 3 workers went silent; "
        "400 jobs wait, at the last count"
    )


def test_scaling_to_zero_is_a_problem_only_once_jobs_have_waited(player):
    put_worker(player, "evicted while idle", "mail", player.now + 200)
    put_queue(player, "mail", [2], 1, at=player.now - 50)
    player.now += 400
    assert texts(player) == {}
    put_queue(player, "mail", [5], 60)
    assert texts(player) == {}
    put_queue(player, "mail", [5], 130)
    assert list(texts(player)) == ["no_workers"]


def test_a_backlog_names_what_holds_the_slots_unless_it_is_draining(player):
    put_worker(player, "pod", "mail", player.now, [("reports.Export", 200)] * 8)
    put_queue(player, "mail", list(range(5000, 4120, -30)), 840)
    assert texts(player) == {}
    put_queue(player, "mail", [4000, 4100, 4200, 4160, 4120], 840)
    assert texts(player) == {
        "backlog": "mail: 4,120 jobs wait, the oldest for 14 min; "
        "8 of 8 slots are held by reports.Export"
    }


def test_a_run_is_stuck_by_its_classs_past_or_after_an_hour(player):
    put_worker(player, "pod", "mail", player.now, [("new", 3000), ("job0", 290)])
    assert texts(player) == {}
    put_worker(player, "pod", "mail", player.now, [("new", 3700), ("job0", 310)])
    assert {each.subject for each in player.metrics.problems().problems} == {"new", "job0"}


@pytest.mark.parametrize(
    ("traits", "faults", "calm_seconds", "stuck_seconds"),
    [
        # Three times its p99 is under 5 minutes, and its longest success about as long.
        ({"median_seconds": 5, "sigma": 1.2}, [], 1000, 7200),
        # One minute in which runs hung, and then succeeded, does not hide the next.
        ({}, [Fault("job0", 30, 31, factor=10_000)], 290, 310),
        # Nor do four hangs of twelve minutes, each in an hour of its own.
        (
            {"median_seconds": 0.1, "period": 4, "runs": 4, "turn_minutes": 4},
            [Fault("job0", at, at + 1, factor=7200) for at in (30, 90, 150, 210)],
            290,
            310,
        ),
    ],
)
def test_a_class_is_stuck_only_beyond_its_usual_tail(
    redis_url, traits, faults, calm_seconds, stuck_seconds
):
    classes = [replace(CLASSES[0], **traits)]
    counted = week.simulate(np.random.default_rng(1), classes, 0, 240, TIDY, faults=faults)
    with Player(redis_url, classes, counted, 0) as player, simulated_clock(player):
        player.play_to(240)
        for age_seconds, kinds in ((calm_seconds, []), (stuck_seconds, ["stuck"])):
            put_worker(player, "pod", "mail", player.now, [("job0", age_seconds)])
            assert list(texts(player)) == kinds


def test_every_kind_is_found_among_other_classes_and_a_healthy_night_has_none(server):
    random = np.random.default_rng(3)
    assert problem_rates.found_kinds(server.url, random, 20) == set(KINDS) - {
        "store",
        "broker",
        "missed",
        "worker",
    }
    assert problem_rates.false_problems(random, 0.25, 60, 0, server.url) == []


def test_a_queue_without_ages_is_judged_by_how_long_it_has_had_jobs(configure, monkeypatch):
    configure()
    metrics = histostore.Metrics()
    histostore.record_queue("mail", 50)
    assert histostore.flush(timeout=60)
    assert metrics.problems().problems == ()
    later = metrics._store.live.now() + 200
    monkeypatch.setattr(metrics._store.live, "now", lambda: later)
    assert [each.kind for each in metrics.problems().problems] == ["no_workers"]


def test_many_queues_without_workers_take_no_more_round_trips_than_a_few(player):
    def round_trips(queues):
        for number in range(queues):
            put_queue(player, f"queue{number}", [5], 600)
        with mock.patch.object(Connection, "fetch", autospec=True, side_effect=real) as fetch:
            assert len(player.metrics.problems().problems) == queues
        return fetch.call_count

    real = Connection.fetch
    assert round_trips(2) == round_trips(50)


def test_a_real_worker_hangs_and_is_killed(configure, worker_env):
    configure(alerts="stuck:<b>hang=0.1s, no_workers=1s")
    client = webui.create_app(authorize=lambda: True).test_client()
    source = (
        "import histostore, time; run = histostore.begin('<b>hang', queue='mail'); time.sleep(600)"
    )

    def kinds():
        return [each["kind"] for each in client.get("/api/problems").json["problems"]]

    with subprocess.Popen([sys.executable, "-c", source], env=worker_env) as worker:
        try:
            wait_until(lambda: kinds() == ["stuck"], "the stuck run", timeout=120)
        finally:
            worker.kill()
    wait_until(lambda: kinds() == ["no_workers"], "the silence", timeout=120)
    assert 'histostore_problem{kind="no_workers",subject="mail"} 1' in client.get("/metrics").text
    wait_until(lambda: "mail: no worker for" in client.get("/").text, "the home page")
    assert "<title>(1) " in client.get("/queues").text


def test_the_home_page_is_calm_only_with_recent_data(configure):
    configure(live=False)
    for at, words in ((time.time() - 7200, "No recent data"), (None, "No problems in 1 class")):
        histostore.record("job", 1, at=at)
        assert histostore.flush(timeout=60)
        assert text_of(
            webui.create_app(authorize=lambda: True).test_client().get("/"), "problems"
        ).startswith(words)


def test_a_shrinking_queue_is_a_backlog_if_a_rate_limit_blocks_its_other_classes(player):
    put_worker(player, "pod", "mail", player.now)
    depths = list(range(5000, 4120, -30))
    put_queue(player, "mail", depths, 840, limits={"job0 (3/s)": depths[-1]})
    assert texts(player) == {}
    put_queue(player, "mail", depths, 840, limits={"job0 (3/s)": 32})
    assert texts(player)["backlog"].endswith("the rate limit on job0 (3/s) holds back 32")
