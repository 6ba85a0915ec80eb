"""The deploy list, and regressions that stand."""

import time

import pytest

import histostore
from tests.detect.test_compare import AFTER, BEFORE, mark, run, step_start
from tests.webui.scenes import figures_of, text_of


def test_a_regression_stands_through_later_deploys_until_the_class_is_back(client):
    at = mark("bad", step_start(200))
    for minutes, label in ((40, "a little better"), (80, "b"), (100, "c"), (120, "d")):
        mark(label, at + minutes * 60)
    run("export", at, BEFORE, 1)
    run("export", at, range(1, 41), 10)
    run("export", at, range(41, 160), 7)
    assert "1 class regressed after bad" in text_of(client.get("/"), "deploy-highlight")
    assert "Regressed after bad" in text_of(client.get("/job?job_class=export"), "regression")
    run("export", at, range(160, 175), 1)
    verdicts = client.get("/api/verdicts?job_class=export").json["verdicts"]
    assert not any(change["standing"] for each in verdicts for change in each["changes"])


def test_each_regression_is_credited_to_its_own_deploy_and_can_be_found(client):
    at = mark("first", step_start(120))
    mark("second", at + 40 * 60)
    mark("harmless", at + 80 * 60)
    for job_class, minute in (("one", 1), ("two", 41)):
        run(job_class, at, range(-30, minute), 1)
        run(job_class, at, range(minute, 115), 3)
    words = text_of(client.get("/"), "deploy-highlight").split()
    assert [each for each in words if each in ("one", "two", "first,", "second,")] == [
        "second,", "two", "first,", "one",
    ]  # fmt: skip
    listed = text_of(client.get("/deploys"), "marks")
    assert (listed.count("regressed"), listed.count("unchanged")) == (2, 1)
    assert text_of(client.get("/deploys?q=+ONE"), "marks").startswith("first")


def test_a_failure_regression_is_drawn_as_failures_and_names_its_error(client):
    at = mark("v2", step_start(60))
    run("mail", at, [*BEFORE, *AFTER], 1)
    run("mail", at, [*BEFORE, *AFTER], 1, each=1, outcome="failure", error=TimeoutError())
    run("mail", at, AFTER, 1, outcome="retry", error=ConnectionRefusedError())
    page = client.get("/deploys")
    assert "ConnectionRefusedError, new since the deploy" in text_of(page, "change-0")
    assert "Retries" in [trace["name"] for trace in figures_of(page)["change-0"]["data"]]


def test_a_suspicious_gain_is_not_shown_as_calm(client):
    at = mark("v2", step_start(60))
    run("mail", at, BEFORE, 1)
    run("mail", at, AFTER, 0.01)
    page = client.get("/deploys")
    assert "No regression, but 1 class is worth a look" in text_of(page, "verdict")
    assert 'highlight caution"' in page.text


@pytest.mark.parametrize("was_read", [True, False])
def test_a_deploy_rolled_back_in_eight_minutes_is_still_regressed_days_later(
    metrics, monkeypatch, was_read
):
    at = mark("bad", step_start(120, 600))
    mark("rollback", at + 8 * 60)
    run("job", at, range(-40, 50), 1, each=12)
    run("job", at, range(1, 8), 1, each=8, outcome="failure")
    first = metrics.compare("bad") if was_read else None

    monkeypatch.setattr(time, "time", lambda later=time.time() + 86_400: later)  # noqa: B008
    report = histostore.Metrics().compare("bad")
    if not was_read:
        assert [each.label for each in report.together_with] == ["rollback"]
        assert [each.kind for each in report.notices] == ["between_marks"]
        return
    assert (report, report.verdict) == (first, "regressed")
    client = metrics._store.client
    client.delete(*client.scan_iter(f"{metrics.settings.namespace}:*:deploys:report:*"))
    brief = histostore.Metrics().compare("bad")
    assert (brief.jobs, "expired" in brief.warnings[0]) == (first.jobs, True)
