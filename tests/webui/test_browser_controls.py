"""Small things that a reader does all day, in a real browser."""

import re

import flask
from playwright.sync_api import expect

import histostore
import webui
from tests.webui import scenes
from tests.webui.test_browser import rows

PHONE = {"width": 390, "height": 800}
LAPTOP = {"width": 1280, "height": 800}


def record_classes(names):
    for place, name in enumerate(names):
        histostore.record(name, 1.0 + place, at=scenes.minutes_ago(3))
    scenes.flush()


def hidden_width(page, selector):
    return page.locator(selector).first.evaluate("each => each.scrollWidth - each.clientWidth")


def table_top(page):
    return page.locator("#table .scroll").evaluate("each => each.scrollTop")


def test_a_long_table_keeps_its_place_until_it_is_sorted(configure, visit):
    configure()
    names = [f"Job{number:03}" for number in range(200)]
    record_classes(names)
    page = visit(viewport=LAPTOP)
    rows(page).nth(92).scroll_into_view_if_needed()
    place = (table_top(page), page.evaluate("scrollY"))
    assert place[0] > 1000

    for name in names[80:120]:
        histostore.record(name, 1000.0)
    scenes.flush()
    page.keyboard.press("r")
    expect(rows(page).first).to_have_text("Job119")
    assert (table_top(page), page.evaluate("scrollY")) == place

    rows(page).nth(92).click()
    expect(page.locator("#plot-histogram")).to_be_visible()
    page.go_back()
    page.wait_for_function("() => document.querySelector('#table .scroll')?.scrollTop > 1000")

    page.get_by_role("link", name="Class", exact=True).click()
    expect(rows(page).first).to_have_text("Job000")
    assert table_top(page) == 0


def test_range_fits_a_phone_closes_and_refuses_beside_itself(bad_deploy, visit):
    page = visit("/?period=37m", viewport=PHONE, tolerate="400")
    button = page.locator("#range summary")
    button.click()
    box = page.locator("#range form").bounding_box()
    assert 0 <= box["x"] <= box["x"] + box["width"] <= PHONE["width"]
    page.keyboard.press("Escape")
    expect(page.locator("#range form")).to_be_hidden()
    expect(button).to_be_focused()

    button.click()
    page.locator("#range [name=from]").fill("2020-01-01T00:00")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#toolbar #refusal")).to_contain_text("period")
    expect(rows(page)).to_have_count(3)
    expect(button).to_be_focused()
    assert "period=37m" in page.url


def test_the_tables_and_the_navigation_fit(bad_deploy, visit):
    record_classes(["shop.billing.tasks.send_the_monthly_statement"])
    page = visit(viewport=LAPTOP)
    assert hidden_width(page, "#table .scroll") == 0
    assert hidden_width(page, ".tabs") == 0
    assert page.locator(".masthead").bounding_box()["height"] < 60

    page.set_viewport_size(PHONE)
    page.goto("/deploys")
    expect(page.locator(".pairs")).to_be_visible()
    assert hidden_width(page, ".scroll:has(.pairs)") == 0


def test_a_window_of_one_step_has_a_bar(bad_deploy, visit):
    histostore.record("Sync", 1.0, outcome="failure", at=scenes.minutes_ago(100))
    scenes.flush()
    page = visit(f"/errors?period=1m&end={scenes.minutes_ago(100) + 30:.0f}")
    bar = page.locator("#plot-errors .bars .point path")
    expect(bar).to_have_count(1)
    assert bar.bounding_box()["width"] > 20


def test_lines_found_by_two_filters_stand_side_by_side(bad_deploy, visit):
    page = visit()
    for name in ("Mail", "Sync"):
        page.locator("#filter").fill(name)
        expect(rows(page)).to_have_text([name])
        page.get_by_label(f"Draw {name}").check()
        page.wait_for_url(re.compile(f"show={name}"))
    expect(page.locator("#total .key span")).to_have_text(["Mail", "Sync"])

    page.get_by_role("link", name="Errors", exact=True).click()
    page.wait_for_url(re.compile(r"/errors$"))


def test_an_eleventh_line_is_refused_beside_the_table(configure, visit):
    configure()
    record_classes("ABCDEFGHIJK")
    page = visit("/?" + "&".join(f"show={name}" for name in "ABCDEFGHIJ"))
    page.get_by_label("Draw K").click()
    expect(page.locator("#table #refusal")).to_contain_text("holds 10 lines")
    expect(page.get_by_label("Draw K")).not_to_be_checked()


def test_keys_and_clicks_before_the_reply_act_on_what_was_typed(bad_deploy, visit):
    page = visit()
    page.keyboard.press("/")
    page.keyboard.type("syn\n\n")
    expect(page.locator("h1")).to_have_text("Sync")

    page.goto("/")
    page.locator("#filter").fill("mai")
    page.get_by_role("link", name="Class", exact=True).click()
    page.wait_for_url(re.compile("sort=name"))
    expect(rows(page)).to_have_text(["Mail"])


def test_camel_case_names_show_where_they_differ(configure, visit):
    configure()
    regions = ["Europe", "America", "Asia"]
    record_classes(f"SynchroniseCustomerAccounts{each}WithTheBillingSystemJob" for each in regions)
    page = visit("/?sort=name")
    expect(rows(page)).to_contain_text(sorted(regions))


def test_a_chosen_queue_is_applied_whole_and_back_undoes_it(bad_deploy, visit):
    page = visit("/queues")
    count = rows(page).count()
    page.locator("#queue").focus()
    page.locator("#queue").select_option("reports")
    expect(rows(page)).to_have_text(["reports"])
    page.go_back()
    expect(rows(page)).to_have_count(count)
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


def test_first_jobs_that_hang_are_shown(configure, visit):
    configure()
    with histostore.track("Import"):
        scenes.flush()
        page = visit()
        expect(page.locator("#welcome")).to_contain_text("Import, started")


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
