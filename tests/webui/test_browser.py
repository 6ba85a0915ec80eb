"""Every test here also fails on a console error, a CSP violation or a request to another host."""

import itertools
import re
from datetime import datetime, timedelta, timezone

import flask
import pytest
from playwright.sync_api import expect

import histostore
import webui
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until
from tests.webui import scenes


def rows(page):
    return page.locator("#table a[data-row]")


def time_range(page, chart="total"):
    return page.locator(f"#plot-{chart}").evaluate("plot => plot.layout.xaxis.range")


def drag_across(page, chart):
    area = page.locator(f"#plot-{chart} .nsewdrag").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 50, steps=3)
    page.mouse.up()
    page.wait_for_url(re.compile("end="))


def test_from_home_to_a_class_to_its_deploy_under_a_prefix(bad_deploy, visit):
    app = flask.Flask("host")
    app.register_blueprint(webui.create_blueprint(authorize=lambda: True), url_prefix="/ops/jobs")
    page = visit("/ops/jobs/", app)
    expect(page.locator("#plot-total .scatterlayer .js-line")).to_have_count(3)
    rows(page).get_by_text("Report").click()

    expect(page.locator("#plot-histogram .bars .point")).not_to_have_count(0)
    expect(page.locator("#plot-bubbles .xy .scatterlayer .point")).not_to_have_count(0)
    line = page.locator("#plot-bubbles .shapelayer path")
    expect(line).to_have_css("stroke", "rgb(220, 38, 38)")
    page.locator("#plot-bubbles").scroll_into_view_if_needed()
    box = line.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] * 5 / 6)
    expect(page.locator("#plot-bubbles .hoverlayer")).to_contain_text(scenes.DEPLOY)

    page.locator("#plot-bubbles .annotation", has_text=scenes.DEPLOY).click()
    expect(page.locator("h1")).to_have_text(scenes.DEPLOY)
    expect(page.locator("#plot-change-0 .trace.bars")).to_have_count(2)
    page.get_by_role("link", name="Fleet").click()
    expect(page.locator(".plot .shapelayer path")).to_have_count(6)


def test_names_that_look_like_markup_stay_text(configure, visit):
    configure(insights=True)
    label = "v2 <b>#7</b> %{x} & <i>co"
    scenes.record_a_bad_deploy(label, scenes.MARKUP_NAMES[0], queue=scenes.MARKUP_NAMES[1])
    for name in scenes.MARKUP_NAMES:
        histostore.record(name, 50.0, at=scenes.minutes_ago(40))
        scenes.record_usage(name, 100e6, 1.0)
        scenes.record_restart("crashed", name, supervisor=name)
    page = visit()
    page.locator("#plot-total .nsewdrag").first.hover()
    for name in scenes.MARKUP_NAMES:
        expect(rows(page).get_by_text(name, exact=True)).to_be_visible()
        expect(page.locator("#total .key")).to_contain_text(name)
        expect(page.locator("#plot-total .hoverlayer")).to_contain_text(name)
    job_url = rows(page).first.get_attribute("href")
    page.locator("#plot-total .annotation", has_text=label).click()
    expect(page.locator("h1")).to_have_text(label)

    for path in ("/", "/errors", "/queues", "/fleet", "/deploys?job_class=Mail", job_url):
        page.goto(path)
        expect(page.locator(".plot .main-svg").first).to_be_visible()
        expect(page.locator("main :is(img, b, a[href='/elsewhere'])")).to_have_count(0)
    expect(page.locator("h1")).to_have_text(scenes.MARKUP_NAMES[0])


def test_from_a_spike_to_its_error_and_a_link_for_a_colleague(configure, visit):
    configure(job_url="https://logs.example.org/?q={job_id}")
    for minute in range(60):
        histostore.record("Sync", 0.1, queue="crm", at=scenes.minutes_ago(minute))
    for minute in (20, 55):
        at, error = scenes.minutes_ago(minute), scenes.raised(KeyError if minute == 20 else OSError)
        histostore.record(
            "Sync", 5, queue="crm", outcome="failure", at=at, error=error, job_id="a&b"
        )
    scenes.flush()
    page = visit("/?queue=crm&tz=utc", permissions=["clipboard-read", "clipboard-write"])
    failures = page.locator("#failure-highlight")
    expect(failures).to_contain_text("2 of 62 runs")
    drag_across(page, "total")
    expect(failures).to_contain_text(re.compile("1 of 3[12] runs"))
    page.go_back()
    expect(failures).to_contain_text("2 of 6")
    page.go_forward()
    expect(failures).to_contain_text("1 of 3")
    page.get_by_role("link", name="see why").click()
    page.wait_for_url(re.compile("/errors"))  # and for its scripts
    expect(page.locator(".error strong").first).to_have_text("KeyError")
    page.locator(".error summary").click()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "a&b"

    assert "queue=crm" in page.url and "tz=utc" in page.url
    colleague = visit(f"/errors?{page.url.partition('?')[2]}")
    expect(colleague.locator(".frames .own")).to_contain_text("tests/webui/scenes.py")
    expect(colleague.locator(".job-id a")).to_have_attribute(
        "href", "https://logs.example.org/?q=a%26b"
    )


def test_a_window_can_be_typed_in_the_pages_zone_or_come_from_an_old_link(bad_deploy, visit):
    start = int(scenes.minutes_ago(20)) - 30
    page = visit(timezone_id="Asia/Kolkata")
    page.get_by_text("Range").click()
    for label, at in (("From", start), ("To", start + 180)):
        local = datetime.fromtimestamp(at + 19_800, timezone.utc)
        page.get_by_label(label, exact=True).fill(f"{local:%Y-%m-%dT%H:%M}")
    page.keyboard.press("Enter")
    expect(page.locator("#table header")).to_contain_text("180 runs")


def test_chosen_lines_outlast_a_filter_and_the_deploy_being_read_a_new_mark(bad_deploy, visit):
    page = visit("/?show=Mail")
    page.locator("#filter").fill("syn")
    expect(rows(page)).to_have_text(["Sync"])
    page.get_by_label("Draw Sync").check()
    expect(page.locator("#total .key span")).to_have_text(["Mail", "Sync"])

    page.get_by_role("link", name="Deploys", exact=True).click()
    page.wait_for_url(re.compile("deploy="))
    histostore.mark_deploy("newer")
    page.keyboard.press("r")
    expect(page.locator(".marks")).to_contain_text("newer")
    expect(page.locator("h1")).to_have_text(scenes.DEPLOY)


def test_the_keyboard_filters_and_opens_a_class_and_back_undoes_a_period(bad_deploy, visit):
    page = visit()
    page.get_by_role("link", name="8h", exact=True).click()
    expect(page.locator(".segments [aria-current]")).to_have_text("8h")
    page.go_back()
    expect(page.locator(".segments [aria-current]")).to_have_text("1h")
    page.keyboard.press("/")
    page.keyboard.type("syn")
    expect(rows(page)).to_have_text(["Sync"])
    expect(page.locator("#filter")).to_be_focused()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Sync")


def test_times_are_local_or_utc_with_the_zone_named(bad_deploy, visit):
    end = datetime.fromtimestamp(scenes.minutes_ago(1) - 30, timezone.utc)
    local = end + timedelta(hours=5, minutes=30)
    page = visit(f"/?end={end.timestamp():.0f}", timezone_id="Asia/Kolkata")
    expect(page.locator("#toolbar")).to_contain_text(f"{local:%H:%M} GMT+5:30")
    assert f"{local - timedelta(hours=1):%H:%M}" in time_range(page)[0]
    page.locator("#zone").click()
    expect(page.locator("#toolbar")).to_contain_text(f"{end:%H:%M} UTC")
    assert f"{end - timedelta(hours=1):%H:%M}" in time_range(page)[0]
    page.get_by_role("link", name="Queues").click()
    expect(page.locator("#zone")).to_have_text("UTC")


def test_the_theme_follows_the_system_until_chosen_and_charts_follow_it(bad_deploy, visit):
    page = visit(color_scheme="dark")
    deploy_line = page.locator("#plot-total .shapelayer path").last
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")
    expect(deploy_line).to_have_css("stroke", "rgb(255, 92, 92)")
    page.locator("#theme").click()
    expect(deploy_line).to_have_css("stroke", "rgb(220, 38, 38)")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")


@pytest.mark.parametrize("count", [4, 40])
def test_crowded_deploy_labels_do_not_overlap(configure, visit, count):
    configure()
    histostore.record("Mail", 0.1)
    scenes.flush()
    for number in range(count):
        label = f"{number:08x} Make the checkout a little faster"
        histostore.mark_deploy(label, at=scenes.minutes_ago(1 + number * 9))
    page = visit("/?period=8h")
    expect(page.locator("#plot-total .shapelayer path")).to_have_count(count)
    boxes = page.locator("#plot-total .annotation-text", has_text="000000").evaluate_all(
        "labels => labels.map(label => label.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) == count
    for one, other in itertools.combinations(boxes, 2):
        across = min(one["right"], other["right"]) - max(one["left"], other["left"])
        down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
        assert min(across, down) < 2


def test_no_page_is_wider_than_a_phone(bad_deploy, visit):
    long_name = "a" * 512
    histostore.record(long_name, 1.0, queue=long_name)
    histostore.record(long_name, 1.0, outcome="failure")
    scenes.flush()
    page = visit(viewport={"width": 360, "height": 740})
    for path in ("/", "/errors", "/queues", f"/job?job_class={long_name}", "/deploys", "/fleet"):
        page.goto(path)
        expect(page.locator(".plot .main-svg").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_an_open_page_goes_from_empty_to_charts_and_rides_out_an_outage(configure, visit):
    def refreshed_until(locator):
        wait_until(lambda: page.keyboard.press("r") or locator.is_visible(), str(locator))

    with RedisServer() as server:
        configure(url=server.url)
        page = visit(tolerate="503")
        expect(page.locator("h1")).to_have_text("Record your first job")
        histostore.record("Mail", 0.1)
        scenes.flush()
        refreshed_until(page.locator("#plot-total .main-svg").first)

        server.client.save()
        server.stop()
        refreshed_until(page.locator("#trouble", has_text="Redis is unavailable"))
        expect(rows(page)).to_have_text(["Mail"])
        page.reload()
        expect(page.locator("h1")).to_have_text("Redis is unavailable")

        server.start()
        refreshed_until(rows(page))
        configure(enabled=False)


def test_a_line_that_deploys_share_counts_the_earlier_ones_on_hover(configure, visit):
    configure()
    histostore.record("Mail", 0.1)
    scenes.flush()
    for number in range(70):
        histostore.mark_deploy(f"v{number}", at=scenes.minutes_ago(5) + number / 100)
    page = visit()
    expect(page.locator("#plot-total .shapelayer path").last).to_be_attached()
    texts = page.locator("#plot-total").evaluate("plot => plot.data.at(-1).hovertext")
    counts = {re.fullmatch(r"v\d+(?:, and (\d+) just before it)?", text) for text in {*texts}}
    assert sum(1 + int(each[1] or 0) for each in counts) == 70
