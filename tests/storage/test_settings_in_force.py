"""One process's settings cannot shorten or hide what the others stored."""

import socket
import time

import pytest

import histostore
from histostore.storage.read.attachments import last_runs
from histostore.storage.schema.keys import Keys, series_id
from histostore.storage.schema.tables import JOBS, MINUTES
from tests.storage.support import age_statements, job_row, runs, write
from tests.webui.scenes import flush, raised

DAY = 86_400


@pytest.fixture(autouse=True)
def own_server(server, configure):
    configure(url=server.url)


def lives(server):
    return {key: server.client.ttl(key) for key in server.client.scan_iter()}


def in_force():
    own = histostore.Metrics()._store.snapshot().settings
    return own.retention, own.trend_retention, own.history_retention, own.max_series


@pytest.mark.parametrize("short", ["retention", "trend_retention", "history_retention"])
@pytest.mark.parametrize("is_alone_for_a_day", [False, True])
def test_a_short_retention_shortens_no_expiry(short, is_alone_for_a_day, server, configure):
    def record(at):
        histostore.record("job", 1, outcome="failure", error=raised(KeyError), job_id="a", at=at)
        histostore.record("job", 0.001, wait_seconds=1, at=at)

    configure(url=server.url, trend_retention="62d")
    for minutes_ago in range(2, 172):
        record(time.time() - 60 * minutes_ago)
    flush()
    age_statements(2 * DAY * is_alone_for_a_day)
    before = lives(server)
    configure(url=server.url, **{short: "1m"})
    record(None)
    flush()

    after = lives(server)
    assert [key for key, life in before.items() if after[key] < life - 120] == []
    if not is_alone_for_a_day:
        report = histostore.Metrics().jobs(period="3h")
        assert (report.jobs[0].executions, report.step_seconds, report.warnings) == (342, 60, ())


def test_a_short_retention_hides_no_failing_class(server, configure):
    for minutes_ago in range(120):
        for run in range(25):
            outcome = "failure" if minutes_ago < 20 and run < 7 else "success"
            histostore.record("job", 0.1, outcome=outcome, at=time.time() - 60 * minutes_ago)
    configure(url=server.url, retention="1m")
    histostore.record("script", 0.1)
    flush()
    problems = histostore.Metrics().problems().problems
    assert [(each.kind, each.subject) for each in problems] == [("failing", "job")]


def test_a_low_series_limit_removes_no_last_run_and_diverts_no_class(server, configure):
    for number in range(201):
        histostore.record(f"job{number}", 1)
    configure(url=server.url, max_series=16)
    for number in range(40):
        histostore.record(f"script{number}", 1)
    flush()
    snapshot = histostore.Metrics()._store.snapshot()
    assert len(last_runs(snapshot)) == len(snapshot.series_names(JOBS, 0)) == 241


def test_each_limit_is_the_largest_of_the_last_day_for_every_reader(server, configure):
    write([job_row()], retention="24h", trend_retention="48h", max_series=100)
    write([job_row()], retention="1h", history_retention="30d", max_series=50)
    configure(url=server.url, trend_retention="5m")
    assert in_force() == (DAY, 3 * DAY, 30 * DAY, 100)


def test_a_retention_that_is_lowered_everywhere_applies_a_day_later(server, namespace):
    def life_of_a_new_block(name):
        write([row := job_row(name)], retention="1h")
        number = row.at // MINUTES.block_seconds
        return server.client.ttl(Keys(namespace).block(JOBS, MINUTES, series_id(row.names), number))

    write([job_row()])
    age_statements(DAY - 600)
    assert life_of_a_new_block("soon") > 7 * 3600
    age_statements(1200)
    assert life_of_a_new_block("later") <= 3660 and in_force()[0] == 3600


def test_an_idle_store_keeps_its_settings():
    write([job_row()], trend_retention="62d")
    age_statements(20 * DAY)
    assert in_force()[1] == 62 * DAY


def test_after_a_retention_is_raised_older_runs_come_from_the_tier_that_has_them():
    write([job_row(at=time.time() - 5 * 3600), job_row()], retention="1h")
    age_statements(60)
    assert write([job_row()]) == []
    report = histostore.Metrics().jobs(period="8h")
    assert (runs("8h"), report.step_seconds, report.warnings) == (3, 600, ())
    assert histostore.Metrics().jobs(period="30m").step_seconds == 60


def test_the_store_knows_who_states_what():
    write([job_row()], max_series=16)
    [statement] = histostore.Metrics()._store.snapshot().state.in_force
    assert (statement.stated.max_series, statement.host) == (16, socket.gethostname())
