"""Small things that a reader does all day, in a real browser."""

import re

from playwright.sync_api import expect

import histostore
from tests.support.waiting import wait_until
from tests.webui import scenes
from tests.webui.test_browser import rows

PHONE = {"width": 390, "height": 800}
LAPTOP = {"width": 1280, "height": 800}


def hidden_width(page, selector):
    return page.locator(selector).first.evaluate("each => each.scrollWidth - each.clientWidth")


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
    scenes.record_classes(["shop.billing.tasks.send_the_monthly_statement"])
    page = visit(viewport=LAPTOP)
    assert hidden_width(page, "#table .scroll") == 0
    assert hidden_width(page, ".tabs") == 0
    assert page.locator(".masthead").bounding_box()["height"] < 60
    page.set_viewport_size(PHONE)
    assert hidden_width(page, ".tabs") == 0
    assert page.locator(".masthead").bounding_box()["height"] < 100


def test_the_main_figures_of_now_and_of_a_deploy_fit_a_phone(bad_deploy, visit):
    queue = "customer_notifications"
    scenes.record_status("celery@mail-7d9f8b6c4-x2x9k", queue, slots=128, waiting=12_345)
    histostore.record_queue(queue, 12_345)
    scenes.flush()
    page = visit("/now", viewport=PHONE)
    for path, table, headings in (
        ("/now", "#queues-now", ["Queue", "Waiting", "Oldest", "Busy", "Workers"]),
        ("/now", "#workers", ["Worker", "State", "Busy", "Failed"]),
        ("/queues", "#needs", ["Queue", "Slots needed", "Slots", "Waiting", "Gone in"]),
        ("/deploys", "#table", ["Class", "Verdict", "Failure rate", "Mean"]),
    ):
        page.goto(path)
        expect(page.locator(f"{table} thead th:visible")).to_have_text(headings)
        assert hidden_width(page, f"{table} .scroll") == 0, table


def test_a_window_of_one_step_has_a_bar(bad_deploy, visit):
    at = scenes.minutes_ago(100)
    histostore.record("Sync", 1.0, outcome="failure", at=at)
    scenes.flush()
    page = visit(f"/errors?period=1m&end={at + 30:.0f}")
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


def test_a_filter_is_dropped_by_a_page_that_lacks_it_and_a_queue_is_applied(bad_deploy, visit):
    scenes.record_status("mailer", "reports", slots=2, waiting=3)
    page = visit("/?q=mail")
    page.get_by_role("link", name="Errors", exact=True).click()
    expect(page.locator("#error-list")).to_contain_text("Sync")
    assert page.url.endswith("/errors")

    page.goto("/now")
    page.locator("#queues-now").get_by_role("link", name="reports").click()
    page.wait_for_url(re.compile("/queues"))
    expect(rows(page)).to_have_text(["reports"])
    expect(page.locator("#total .key span")).to_have_text(["reports"])
    expect(page.locator("#queue")).to_have_value("reports")
    page.locator("#queue").select_option("")
    expect(rows(page)).to_have_text(["reports", "default"])


def test_an_eleventh_line_is_refused_beside_the_table(configure, visit):
    configure()
    scenes.record_classes("ABCDEFGHIJK")
    page = visit("/?" + "&".join(f"show={name}" for name in "ABCDEFGHIJ"))
    page.get_by_label("Draw K").click()
    expect(page.locator("#table #refusal")).to_contain_text("holds 10 lines")
    expect(page.get_by_label("Draw K")).not_to_be_checked()


def test_camel_case_names_show_where_they_differ(configure, visit):
    configure()
    places = ("Europe", "America", "Asia", "Africa", "Oceania", "Arctic")
    sides = ("North", "South", "East", "West", "Central")
    regions = [side + place for side in sides for place in places]
    scenes.record_classes(
        f"SynchroniseCustomerAccounts{each}WithTheBillingSystemJob" for each in regions
    )
    page = visit("/?sort=name")
    expect(rows(page)).to_contain_text(sorted(regions))


def test_first_jobs_that_hang_are_shown(configure, visit):
    configure()
    with histostore.track("Import"):
        scenes.flush()
        page = visit()
        expect(page.locator("#welcome")).to_contain_text("Import, started")


def test_a_refresh_brings_the_count_of_problems_to_any_page(configure, visit):
    configure()
    page = visit("/errors")
    expect(page.locator("#problem-count")).to_have_count(0)
    for _ in range(30):
        histostore.record("Sync", 1.0, outcome="failure")
    scenes.flush()
    count = page.locator("#problem-count", has_text="1 problem")
    wait_until(lambda: page.keyboard.press("r") or count.is_visible(), "the count", timeout=120)
