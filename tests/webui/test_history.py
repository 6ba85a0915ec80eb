"""Two weeks on the pages, and last week beside this one."""

import html
import re
import time

import pytest

import histostore
from histostore.alerting.checker import Checker
from tests.webui import scenes
from tests.webui.scenes import figures_of, row_names, text_of

WEEK = 7 * 86_400


@pytest.fixture
def two_weeks(client):
    hour = (time.time() // 3600 - 2) * 3600
    for name, runs, seconds, at in (
        ("Mail", 3, 2, hour + 100),
        ("Mail", 7, 1, hour + 100 - WEEK),
        ("Mail", 1, 9, hour - 100 - WEEK),
        ("Gone", 5, 1, hour + 200 - WEEK),
        ("Old", 1, 1, hour - 13 * 86_400),
    ):
        for _ in range(runs):
            histostore.record(name, seconds, at=at)
    scenes.flush()
    return f"period=20m&end={int(hour + 1800)}&versus=week"


def test_every_page_offers_seven_and_fourteen_days(client, two_weeks):
    assert " 72h 7d 14d " in text_of(client.get("/"))
    assert row_names(client.get("/?period=14d")) == ["Mail", "Gone", "Old"]
    for path in ("/errors?", "/queues?", "/fleet?", "/job?job_class=Mail&"):
        assert client.get(f"{path}period=14d").status_code == 200
    assert "per hour" in text_of(client.get("/job?job_class=Mail&period=7d"))


def test_the_table_shows_the_same_whole_hours_of_last_week(client, two_weeks):
    page = client.get(f"/?{two_weeks}")
    assert row_names(page) == ["Mail", "Gone"] and "whole hours" in text_of(page, "notes")
    assert "Mail 3 7 0 0" in text_of(page) and "Gone 0 5 0 0" in text_of(page)
    assert "default 3 12 " in text_of(client.get(f"/queues?{two_weeks}"))


def test_the_class_page_shows_last_weeks_figures_and_histogram(client, two_weeks):
    page = client.get(f"/job?job_class=Mail&{two_weeks}")
    assert "Successes 3 7" in text_of(page, "stats") and "Mean 2 s 1 s" in text_of(page, "stats")
    assert "earlier-histogram" in figures_of(page)
    assert "earlier-histogram" not in figures_of(client.get("/job?job_class=Mail&period=8h"))
    refused = client.get("/job?job_class=Mail&versus=year")
    assert refused.status_code == 400 and "versus=year" not in refused.text


def test_a_week_that_the_store_has_not_seen_is_not_shown_as_zero(client):
    histostore.record("Mail", 1)
    scenes.flush()
    assert "Mail 1 not kept" in text_of(client.get("/?versus=week"))


@pytest.mark.parametrize("path", ["/?", "/queues?", "/errors?", "/job?job_class=Mail&"])
def test_an_expired_or_unseen_range_is_never_called_idle(path, client, two_weeks):
    expired, unseen = (
        text_of(client.get(f"{path}end={int(time.time() - days * 86_400)}")) for days in (20, 14)
    )
    assert "This period is no longer kept" in expired and "younger than this period" in unseen
    assert not any(claim in expired + unseen for claim in ("Nothing ran", "no run", "No failure"))


def test_a_page_says_where_whole_steps_widen_its_period(client, two_weeks):
    five = int(time.time() // 86_400 - 1) * 86_400 + 5 * 3600
    page = client.get(f"/?period=12m&end={five + 900}")
    notes = text_of(page, "notes")
    assert "Failures, 20m" in text_of(page)
    assert "05:00 UTC to" in notes and "05:20 UTC" in notes


@pytest.mark.parametrize("history", ["15d", "24h"])
@pytest.mark.parametrize("path", ["/incidents?period=90d", "/report?period=24h"])
def test_no_link_leads_to_a_period_that_is_refused(client, configure, path, history):
    configure(history_retention=history)
    histostore.record("Mail", 1)
    scenes.flush()
    links = {*map(html.unescape, re.findall(r'<a [^>]*href="(/[^"#]*)', client.get(path).text))}
    assert len(links) > 8 and [link for link in links if client.get(link).status_code != 200] == []


def test_a_list_of_runs_shows_the_queue_that_it_is_held_to(client):
    histostore.record("Mail", 1, queue="outbox", outcome="failure")
    scenes.flush()
    assert '<option value="outbox" selected>' in client.get("/runs?queue=outbox").text


def test_an_open_incident_is_timed_by_the_stores_clock(client, monkeypatch):
    for outcome, hours_ago in (("success", 24), ("failure", 0.01)):
        histostore.record("nightly", 1, outcome=outcome, at=time.time() - hours_ago * 3600)
    scenes.flush()
    Checker(histostore.Metrics(), 0).check()
    own_clock = time.time
    monkeypatch.setattr(time, "time", lambda: own_clock() + 5 * 3600)
    assert re.search(r"for \d+ (s|min); still open", text_of(client.get("/incidents"), "incidents"))
