"""What the pages say after deploys, kills and incidents, in a real browser."""

import contextlib
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import histostore
from histostore.query.results import iso
from tests.alerting.test_causes import night  # noqa: F401
from tests.detect.test_compare import AFTER, BEFORE, mark, run, step_start
from tests.support.now import now_when
from tests.support.waiting import wait_until
from tests.webui import scenes
from tests.webui.test_browser_controls import PHONE, hidden_width
from webui import create_app

NAMES = ["web-a", "web-b", "web-c"]
BUSY_WORKER = """
import sys
import histostore
from histostore.process.live import WorkerInfo
from histostore.process.runtime import restart

restart(worker=WorkerInfo(sys.argv[1], lambda: ["mail"], slots=lambda: 1), worker_name=sys.argv[1])
histostore.record("Export", 0.1, queue="mail")
with histostore.track("Export", queue="mail", job_id=f"job-of-{sys.argv[1]}"):
    sys.stdin.read()
"""
# The words of whatever is green, in its text or in the dot before it.
GREEN = """() => {
  const isGreen = (colour) => {
    const [red, green, blue] = colour.match(/[0-9.]+/g).map(Number);
    return green > 1.25 * Math.max(red, blue);
  };
  return [...document.querySelectorAll("body *")]
    .filter((each) => isGreen(getComputedStyle(each).color)
      || isGreen(getComputedStyle(each, "::before").backgroundColor))
    .map((each) => each.textContent);
}"""


def test_a_search_finds_the_deploy_at_which_a_class_stopped_and_it_is_not_green(metrics, visit):
    mark("v1", step_start(200))
    at = mark("v2", step_start(60))
    run("gone", at, BEFORE, 1)
    run("kept", at, BEFORE, 1)
    run("kept", at, AFTER, 0.5)
    page = visit("/deploys")
    page.get_by_label("Search deploys").fill("gone")
    expect(page.locator("#marks li")).to_have_count(1)
    expect(page.locator("#marks li")).to_contain_text("v2")
    expect(page.locator("#marks .badge")).to_have_text("worth a look")
    expect(page.locator("#stopped")).to_contain_text("gone")


def test_a_search_says_how_many_deploys_are_still_to_be_judged(metrics, visit, monkeypatch):
    monkeypatch.setattr("histostore.detect.deploys.history._WORK_SECONDS", 0)
    for minutes in (10, 20):
        mark(f"v{minutes}", step_start(minutes))
    page = visit("/deploys")
    page.get_by_label("Search deploys").fill("job")
    expect(page.locator("#marks li")).to_have_text(["2 deploys are still to be judged."])


@contextlib.contextmanager
def three_busy_workers(env):
    """They are killed on leaving."""
    with contextlib.ExitStack() as stack:
        pids = set()
        for name in NAMES:
            command = [sys.executable, "-c", BUSY_WORKER, name]
            worker = stack.enter_context(subprocess.Popen(command, env=env, stdin=subprocess.PIPE))
            stack.callback(worker.kill)
            pids.add(worker.pid)
        now_when(lambda now: {each.pid for each in now.running} == pids, "three busy workers")
        yield


@pytest.mark.parametrize("insights", [True, False])
def test_three_killed_workers_are_one_account_on_a_page_that_shows_it(
    configure, worker_env, visit, insights
):
    configure(insights=insights)
    with three_busy_workers(worker_env):
        if insights:
            scenes.record_usage("main", 400e6, 1.5)
    wait_until(lambda: len(histostore.Metrics().restarts().vanished) == 3, "their silence", 90)

    page = visit()
    expect(page.locator("#crash-highlight .headline")).to_have_text("3 workers vanished with jobs")
    expect(page.locator("#crash-highlight")).not_to_contain_text("0 restarts")
    assert page.evaluate(GREEN) == []
    page.get_by_role("link", name="3 workers crashed or vanished").click()
    expect(page.locator("#vanished")).to_be_in_viewport()
    for name in NAMES:
        expect(page.locator("#vanished")).to_contain_text(f"job-of-{name}")
    expect(page.locator("main")).not_to_contain_text("No crash points")

    page.set_viewport_size(PHONE)
    page.goto("/now")
    expect(page.locator("#workers")).to_contain_text("Last seen in Export")
    assert hidden_width(page, "#workers .scroll") == 0
    page.goto("/fleet")
    expect(page.locator("#problem-count")).to_be_in_viewport(ratio=0.9)


@pytest.mark.parametrize("on_the_same_host", [True, False])
def test_workers_that_restart_under_their_names_are_listed_once(
    metrics, worker_env, visit, tmp_path, on_the_same_host
):
    with three_busy_workers(worker_env):
        pass
    now_when(lambda now: [w.state for w in now.workers] == ["silent"] * 3, "their silence")
    # With a long flush interval, a busy machine cannot make the new ones look silent too.
    env = worker_env | {"HISTOSTORE_FLUSH_INTERVAL": "5"}
    with three_busy_workers(env if on_the_same_host else env | {"TMPDIR": str(tmp_path)}):
        page = visit("/now")
        expect(page.locator("#workers tbody th")).to_have_text(NAMES)
        expect(page.locator("#workers .badge")).to_have_text(["alive"] * 3)


def test_a_home_page_pinned_on_a_past_incident_opens_with_that_incident(night, visit):  # noqa: F811
    night.pass_minutes(3, lambda: night.work(0, None, [("job1", 900)]))
    assert night.pass_minutes(30, night.work) == [("stuck", "recovered")]
    [incident] = night.incidents()
    app = create_app(metrics=night.player.metrics, authorize=lambda: True)
    page = visit(f"/?period=30m&end={iso(incident.ended_at)}", app)

    first_card = page.locator("main .card").first
    expect(first_card).to_contain_text("1 incident in this period")
    expect(first_card).to_contain_text(incident.text)
    expect(page.locator("main")).not_to_contain_text("No problems")
    assert page.evaluate(GREEN) == []
    page.get_by_role("link", name="Back to now").click()
    expect(first_card).to_contain_text("No problems")
    assert page.evaluate(GREEN) != []
