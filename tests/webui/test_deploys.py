"""The deploy list, and regressions that stand."""

from histostore.query.results import instant, iso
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
    [change] = next(each for each in verdicts if each["deploy"]["label"] == "bad")["changes"]
    assert (change["standing"], change["ended_at"]) == (False, iso(instant(at + 160 * 60)))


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


def test_a_deploy_that_was_rolled_back_says_so(client):
    at = mark("bad", step_start(60))
    mark("<b>back", at + 12 * 60)
    run("job", at, [*BEFORE, *range(13, 45)], 1)
    run("job", at, range(1, 13), 5)
    assert "rolled back or fixed by <b>back" in text_of(
        client.get("/deploys?deploy=bad"), "change-0"
    )
    assert "back to its usual time" in text_of(client.get("/deploys"), "change-0")
    assert "No regression" in text_of(client.get("/"), "deploy-highlight")


def test_the_home_page_lists_notices_and_stays_calm(client):
    at = step_start(20)
    run("step", at, range(-60, 0), 0.0056)
    run("step", at, range(20), 0.0136)
    page = client.get("/")
    assert "step: a typical run takes 13." in text_of(page, "notices")
    assert text_of(page, "problems").startswith("No problems")
