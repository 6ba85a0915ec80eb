import html
import json
import random
import re
import time

import pytest
from flask import Flask, request

import histostore
from tests.cli.support import error_line
from tests.schedules.conftest import World
from tests.storage.support import write
from tests.support.browser import serving
from tests.support.rows import rows_of
from webui import create_app

HOUR, DAY = 3600, 86_400


@pytest.fixture(autouse=True)
def away_from_the_end_of_an_hour():
    """A report's periods move by whole hours, and these tests set one report against another."""
    if (seconds_left := -time.time() % HOUR) < 60:
        time.sleep(seconds_left)


def fill(days, **classes):
    """Each class is a function of the days ago, which gives its seconds and its failure rate."""
    dice, now, runs = random.Random(1), time.time(), []
    for hours in range(0, round(days * 24), 3):
        for name, behaviour in classes.items():
            for _ in range(30 if (own := behaviour(hours / 24)) else 0):
                outcome = "failure" if dice.random() < own[1] else "success"
                runs.append(
                    (name, own[0] * dice.lognormvariate(0, 0.4), outcome, now - hours * HOUR)
                )
    write(rows_of(runs))


def steady(days):
    return 2, 0.01


def creeping(days):
    return 10 + 10 * max(3 - days, 0), 0


def test_it_ranks_what_changed_and_fits_one_screen(metrics, cli):
    fill(
        14.5,
        steady=steady,
        creeping=creeping,
        failing=lambda days: (1, 0.2 if days < 7 else 0.01),
        small=lambda days: (1 if days < 7 else 0.5, 0),
        trivial=lambda days: (0.004 if days < 7 else 0.001, 0),
        fixed=lambda days: (1 if days < 7 else 9, 0),
        sundays=lambda days: (30 if days % 7 < 0.9 else 3, 0),
        new=lambda days: days < 2 and (1, 0),
        gone=lambda days: days > 8 and (1, 0),
    )
    histostore.mark_deploy("this week", at=time.time() - DAY)
    histostore.mark_deploy("last week", at=time.time() - 8 * DAY)

    report = metrics.report()
    assert [(each.job_class, each.figure, each.weight > 0) for each in report.movers] == [
        ("creeping", "mean_seconds", True),
        ("failing", "failure_rate", True),
        ("small", "mean_seconds", True),
        ("fixed", "mean_seconds", False),
    ]
    creep = report.movers[0]
    assert (creep.before, creep.after, creep.latest) == pytest.approx((10.8, 18, 38), rel=0.1)
    assert (report.appeared, report.vanished, report.notes) == (("new",), ("gone",), ())
    assert [each.deploy.label for each in report.deploys] == ["this week"]
    runs = report.totals[0]
    both = metrics.jobs(start=report.before_start).jobs
    assert runs.before + runs.after == sum(job.executions for job in both)

    printed = cli("report").stdout
    assert len(printed.splitlines()) < 24
    assert f"creeping: {creep.text}" in printed and "nobody was checking for 7 days" in printed
    assert len(json.loads(cli("report", "--json").stdout)["movers"]) == 4
    page = create_app(authorize=lambda: True).test_client().get("/report").text
    assert creep.text in page


def test_without_the_earlier_period_it_says_so_and_still_finds_a_creep(metrics):
    fill(6, steady=steady, creeping=creeping)
    report = metrics.report()
    assert "The earlier period is not kept" in report.notes[-1]
    assert {total.before for total in report.totals} == {None}
    assert ([each.job_class for each in report.movers], report.appeared) == (["creeping"], ())


def test_a_part_of_the_earlier_period_gives_movers_but_no_totals(metrics):
    fill(10, steady=steady, slower=lambda days: (4 if days < 7 else 2, 0))
    report = metrics.report()
    assert "not kept before" in report.notes[-1]
    assert {total.before for total in report.totals} == {None}
    assert [each.job_class for each in report.movers] == ["slower"]


def test_an_empty_store_has_a_report(cli):
    result = cli("report")
    assert result.returncode == 0 and "0 runs" in result.stdout


def test_missed_due_times_of_the_period_are_counted(configure):
    configure()
    world = World()
    world.now += HOUR
    world.declare_cron("nightly", "@daily")
    world.now += 10 * DAY
    report = world.metrics.report(period="3d")
    assert [(each.name, each.count) for each in report.missed_schedules] == [("nightly", 3)]
    assert dict(report.sections(4))["Missed"][0].text == "nightly (3)"


def test_an_incident_and_the_bad_deploy_behind_it_link_to_their_pages(metrics, cli):
    now = time.time()
    histostore.mark_deploy("v2", at=now - 1200)
    for ago in range(0, 7200, 3):
        outcome = "failure" if ago < 1200 and ago % 2 else "success"
        histostore.record("hook", 1, outcome=outcome, at=now - ago)
    assert histostore.flush(timeout=60)
    assert cli("check").returncode == 1

    web = create_app(authorize=lambda: True).test_client()
    page = web.get("/report").text
    assert "1 deploy, 1 regressed" in page
    for text in (r"hook: failing \(.*, still open\)", "v2: hook"):
        link = re.search(f'href="([^"]*)">{text}<', page)[1]
        assert web.get(html.unescape(link)).status_code == 200


def test_it_is_sent_as_one_message_with_names_as_text(metrics, cli):
    fill(14.5, **{"@channel <b>": creeping})
    chat, received = Flask(__name__), []
    chat.post("/")(lambda: received.append(request.json) or "ok")
    with serving(chat) as origin:
        url = origin.replace("http", "json")
        assert cli("report", HISTOSTORE_NOTIFY=url).stdout and not received
        variables = {"HISTOSTORE_REPORT_NOTIFY": url, "HISTOSTORE_PUBLIC_URL": "https://jobs.test"}
        result = cli("report", **variables)
        assert "could not be sent" in error_line(cli("report", "--notify", f"{url}/nowhere"))
    assert (result.returncode, result.stdout) == (0, "")
    [message] = received
    assert "＠channel ‹b›: mean" in message["message"]
    link = message["message"].splitlines()[-1].removeprefix("https://jobs.test")
    page = create_app(authorize=lambda: True).test_client().get(link, follow_redirects=True)
    assert "@channel &lt;b&gt;: mean" in page.text
