"""Scrolling, refreshing and going back, in which browsers differ: in Chromium and in Firefox."""

import re
import threading

import flask
import pytest
from playwright.sync_api import expect

import histostore
import webui
from tests.support.browser import chromium
from tests.support.now import now_when
from tests.webui import scenes
from tests.webui.firefox import firefox
from tests.webui.test_browser import rows
from tests.webui.test_browser_controls import LAPTOP

NAMES = [f"Job{number:03}" for number in range(300)]
# Browsers anchor the scrolling when they next draw, so the place is read after that.
PLACE = """async () => {
  for (const frame of [1, 2]) await new Promise(requestAnimationFrame);
  return [document.querySelector("#table .scroll").scrollTop, scrollY];
}"""


@pytest.fixture(scope="module", params=[chromium, firefox])
def browser(request):
    with request.param() as launched:
        yield launched


@pytest.fixture
def at_row_92(configure, visit):
    configure()
    scenes.record_classes(NAMES)
    page = visit(viewport=LAPTOP)
    rows(page).nth(92).scroll_into_view_if_needed()
    assert min(page.evaluate(PLACE)) > 300
    return page


def test_a_long_table_stays_at_its_row_through_eight_refreshes(at_row_92):
    page, place = at_row_92, at_row_92.evaluate(PLACE)
    for turn in range(8):
        # The rows in sight rise to the top, and a browser that follows one of them would go too.
        for name in rows(page).all_inner_texts()[80:104]:
            histostore.record(name, 1000.0 * 3**turn)
        histostore.record(f"New{turn}", 2000.0 * 3**turn)
        scenes.flush()
        page.keyboard.press("r")
        expect(rows(page).first).to_have_text(f"New{turn}")
        assert page.evaluate(PLACE) == place


def test_back_from_a_class_returns_to_its_row(at_row_92):
    page, row = at_row_92, rows(at_row_92).nth(92)
    table_top, _ = page.evaluate(PLACE)
    row.click()
    expect(page.locator("#plot-histogram .main-svg").first).to_be_visible()
    page.evaluate("setTimeout(() => history.back())")
    expect(row).to_be_in_viewport()
    assert page.evaluate(PLACE)[0] == table_top


def test_sorting_from_the_sticky_heading_shows_the_first_rows(at_row_92):
    page = at_row_92
    page.locator("#table").get_by_role("link", name="Class", exact=True).click()
    expect(rows(page).first).to_have_text("Job000")
    expect(rows(page).first).to_be_in_viewport()


def test_a_copied_id_stays_under_its_button_when_a_slower_run_comes(configure, visit):
    configure()
    histostore.record("Sync", 1.0, job_id="copied", at=scenes.minutes_ago(5))
    scenes.flush()
    page = visit("/job?job_class=Sync")
    page.get_by_label("Copy job id copied").click()
    expect(page.locator("#slowest button")).not_to_have_text("Copy")

    histostore.record("Sync", 9.0, job_id="slower", at=scenes.minutes_ago(2))
    scenes.flush()
    page.keyboard.press("r")
    expect(page.locator("#slowest code")).to_have_text(["slower", "copied"])
    expect(page.get_by_label("Copy job id slower")).to_have_text("Copy")
    expect(page.get_by_label("Copy job id copied")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "copied"


def test_a_running_jobs_open_stack_outlasts_a_refresh_and_a_reload(configure, visit):
    configure(flush_interval=2)
    with histostore.track("Import", job_id="first"):
        now_when(lambda now: now.running[0].stack, "the job's stack")
        page = visit("/now")
        page.locator("#running summary").click()
        page.wait_for_url(re.compile("error="))
        scenes.record_status("mailer", "mail", slots=1, waiting=3)
        for step in (lambda: page.keyboard.press("r"), page.reload):
            step()
            expect(page.locator("#queues-now")).to_contain_text("mail")
            expect(page.locator("#running .frames")).to_be_visible()


def test_a_refresh_brings_new_runs_and_keeps_sort_lines_and_the_focused_row(bad_deploy, visit):
    page = visit(refreshes=True)
    page.get_by_role("link", name="Class", exact=True).click()
    expect(rows(page)).to_have_text(["Mail", "Report", "Sync"])
    page.get_by_label("Draw Report").uncheck()
    expect(page.locator("#plot-total .scatterlayer .js-line")).to_have_count(2)
    histostore.record("Archive", 0.1)
    scenes.flush()
    for step in (lambda: None, page.reload):  # first the timer, then the URL alone
        step()
        # On a slow machine, a page rests for up to two minutes.
        expect(rows(page)).to_have_text(["Archive", "Mail", "Report", "Sync"], timeout=150_000)
        expect(page.locator("#plot-total .scatterlayer .js-line")).to_have_count(2)

    page.goto("/")
    rows(page).first.focus()
    histostore.record("Mail", 9000.0)
    scenes.flush()
    page.keyboard.press("r")
    expect(rows(page).first).to_have_text("Mail")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Report")


def test_a_chosen_queue_is_applied_whole_and_back_undoes_it(bad_deploy, visit):
    page = visit("/queues")
    page.locator("#queue").focus()
    page.locator("#queue").select_option("reports")
    expect(rows(page)).to_have_text(["reports"])
    page.go_back()
    expect(rows(page)).to_have_text(["reports", "default"])
    expect(page.locator("#queue")).to_have_value("")


def test_an_open_error_outlasts_a_reload_and_an_old_one_dates_its_example(configure, visit):
    configure()
    for minutes in (200, 2):
        error, at = scenes.raised(KeyError), scenes.minutes_ago(minutes)
        histostore.record("Sync", 1.0, outcome="failure", error=error, at=at)
    scenes.flush()
    page = visit(f"/errors?end={scenes.minutes_ago(180):.0f}")
    page.locator(".error summary").click()
    page.wait_for_url(re.compile("error="))
    page.reload()
    expect(page.get_by_text("From after this period")).to_be_visible()


def test_an_expired_sign_in_offers_a_link(bad_deploy, visit):
    app, is_signed_in = flask.Flask("host"), True
    app.register_blueprint(webui.create_blueprint(authorize=lambda: True))
    app.add_url_rule("/login", "login", lambda: "<h1>Sign in</h1>")

    @app.before_request
    def require_sign_in():
        is_open = is_signed_in or flask.request.endpoint == "login"
        return None if is_open else flask.redirect("/login")

    page = visit("/", app)
    expect(page.locator("#plot-total .main-svg").first).to_be_visible()
    is_signed_in = False
    page.keyboard.press("r")
    page.get_by_role("link", name="Sign in again").click()
    expect(page.locator("h1")).to_have_text("Sign in")


def test_keys_and_clicks_before_the_reply_act_on_what_was_typed(bad_deploy, visit):
    app, may_reply = webui.create_app(authorize=lambda: True), threading.Event()

    @app.before_request
    def hold_filtered_pages():
        if "q" in flask.request.args:
            may_reply.wait(60)

    page = visit("/", app)
    page.keyboard.press("/")
    page.keyboard.type("syn")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    may_reply.set()
    expect(page.locator("h1")).to_have_text("Sync")

    page.goto("/")
    may_reply.clear()
    page.locator("#filter").fill("mai")
    page.get_by_role("link", name="Class", exact=True).click()
    may_reply.set()
    expect(page.locator("#table th[aria-sort]")).to_have_text("Class")
    expect(rows(page)).to_have_text(["Mail"])
