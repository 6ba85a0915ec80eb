"""What release 2.0.0 stores opens whole. Never regenerate the dump.

A Celery worker, its beat and a check wrote it, after a script had recorded an earlier history.
"""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from histostore.alerting.checker import Checker
from histostore.detect.sums import Source
from tests.storage.support import open_dump, read_dump, urls_that_are_told

DUMP = read_dump("release_2.json")
NOW = DUMP["read_at"]
PERIODS = pytest.mark.parametrize("period", ["1h", "72h", "14d"])


@pytest.fixture
def dumped(server, configure, monkeypatch):
    configure(url=server.url, namespace="histostore")
    return open_dump(DUMP, server, monkeypatch)


def test_hours_outlive_the_finer_tiers(dumped):
    job = dumped.job("report", period="2d", end=NOW - 9 * 86_400)
    assert (job.successes, job.failures, job.total_seconds, job.failed_seconds) == (3, 1, 6, 5)
    assert (job.mean_wait_seconds, job.mean_cpu_seconds, job.peak_memory_bytes) == (4, 1, 2**26)
    assert (job.step_seconds, job.warnings) == (3600, ())
    [error] = dumped.errors("report", period="14d").errors
    assert (error.error_type, error.count, error.example.job_id) == ("KeyError", 1, "r-1")


def test_tenants_of_this_hour_and_of_earlier_days(dumped):
    tenants = dumped.tenants("report", period="14d").tenants
    figures = [
        (each.tenant, each.executions, each.failures, each.total_seconds) for each in tenants
    ]
    assert figures == [("acme", 4, 0, 7), ("globex", 1, 1, 0)]


@PERIODS
def test_causes_lines_and_expected_and_logged_errors(period, dumped):
    errors = {each.job_class: each for each in dumped.errors(period=period).errors}
    charge, mail, poll = errors["charge"], errors["mail"], errors["poll"]
    assert (charge.error_type, charge.cause_type) == ("RuntimeError", "ConnectionError")
    assert [(each.line, each.count) for each in charge.lines] == [(18, 25)]
    assert charge.example.tenant == "acme"
    assert (mail.error_type, mail.logged, mail.count) == ("shop.mail", True, 4)
    assert poll.expected and dumped.job("poll", period=period).expected_failures == 4
    assert dumped.job("mail", period=period).logged_errors == 4


def test_logged_errors_that_were_expected_are_only_counted(dumped):
    source = Source(dumped._store.snapshot())
    sums = source.read(source.plan(NOW - 3600, NOW), ["chatter"])
    assert (sums["expected_logs"].sum(), sums["logged"].sum()) == (4, 0)


@PERIODS
def test_places_and_steps_inside_a_run(period, dumped):
    place = dumped.profile("export", period=period).places[0]
    assert (place.location.file, place.location.line) == ("shop.py", 26)
    assert place.seconds_per_run == pytest.approx(1, rel=0.1)
    assert dumped.job("export.query", period=period).nested_seconds == pytest.approx(4, rel=0.1)


def test_a_failed_run_is_found_by_its_id(dumped):
    [run] = dumped.runs(job_id="c-7").runs
    assert (run.job_class, run.outcome, run.worker) == ("charge", "failure", "celery@pod-1")
    assert (run.error_type, run.tenant) == ("RuntimeError", "acme")


def test_workers_and_queues(dumped):
    report = dumped.now()
    [worker], [run] = report.workers, report.running
    assert (worker.name, worker.slots, worker.failures) == ("celery@pod-1", 2, 30)
    assert (run.job_id, run.tenant, run.location.function) == ("h-1", "acme", "hang")
    assert {each.queue: each.depth for each in report.queues} == {"celery": 0, "misspelt": 7}


@PERIODS
def test_backlog_fleet_and_crashes(period, dumped):
    [queue] = dumped.backlog(queue="misspelt", period=period).queues
    assert queue.last_depth == 7
    assert dumped.fleet(period=period).supervisors[0].supervisor == "celery:celery"
    [crash] = dumped.restarts(period=period).recent
    assert (crash.reason, crash.job_class, crash.signal) == ("crashed", "die", "SIGKILL")


def test_schedules(dumped):
    schedules = {each.name: each for each in dumped.schedules().schedules}
    nightly, often = schedules["nightly"], schedules["every-few"]
    assert (nightly.timezone, nightly.state) == ("Europe/Paris", "new")
    assert (often.job_class, often.schedule) == ("tick", "every 4 s")
    assert "success" in {due.outcome for due in often.recent}


def test_incidents_mutes_and_a_checkers_alerts(dumped):
    incidents = {each.subject: each for each in dumped.incidents().incidents}
    assert (incidents["hang"].kind, incidents["charge"].kind) == ("stuck", "failing")
    assert incidents["charge"].evidence.error.error_type == "RuntimeError"
    report = dumped.problems()
    assert "stuck:hang" in [each.key for each in report.problems]
    assert [(each.pattern, each.reason) for each in report.mutes] == [("slow:render", "known")]


def test_an_incident_that_was_announced_is_not_announced_again(dumped):
    checker = Checker(dumped, 0)
    stored = {each.id for each in dumped.incidents().incidents}
    checker.check()
    assert set(checker.state.incidents) == stored
    urls = "json://127.0.0.1:7396/hook", "json://127.0.0.1/new"
    sent = urls_that_are_told(urls, checker, dumped.settings, NOW, scope="()")
    assert sent == ["json://127.0.0.1/new"]


@pytest.mark.parametrize("days_later", [1, 30])
def test_a_verdict_outlives_its_rows(days_later, dumped, server, monkeypatch):
    gone = ["*:j[mth]:*", "*:deploys:report:*"][: 1 + (days_later > 3)]
    server.client.delete(*(key for pattern in gone for key in server.client.keys(pattern)))
    monkeypatch.setattr(time, "time", lambda: NOW + days_later * 86_400)
    [job] = (each for each in dumped.compare("v7").jobs if each.job_class == "render")
    assert job.verdict == "regressed"
    assert job.after.mean_seconds == pytest.approx(4 * job.before.mean_seconds)


def test_running_totals(dumped):
    families = text_string_to_metric_families(dumped.prometheus().decode())
    [errors] = (each for each in families if each.name == "histostore_job_errors")
    counts = {each.labels["job_class"]: each.value for each in errors.samples}
    assert counts == {"charge": 25, "poll": 4, "die": 1, "report": 1}
