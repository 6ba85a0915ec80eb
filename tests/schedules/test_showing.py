import time
from datetime import timedelta, timezone

from playwright.sync_api import expect

import webui
from tests.support.browser import chromium, serving, watched_page

MARKUP = "<b>nightly</b>"


def week_of_nights(world):
    world.declare_cron(MARKUP, "0 3 * * *")
    far_month = time.gmtime(world.now + 180 * 86_400).tm_mon
    world.declare_cron("yearly", f"0 0 1 {far_month} *", "Europe/Berlin")
    world.now += 3 * 3600
    for seconds, outcome in [(4, "success"), (40, "success"), (1, "failure"), (0, None)]:
        if outcome:
            world.run(MARKUP, outcome, seconds=seconds)
        world.now += 86_400
    world.now -= 3600
    world.schedules()
    return webui.create_app(metrics=world.metrics, authorize=lambda: True)


def test_the_page_has_a_strip_and_the_next_due_time_in_the_viewers_zone(world):
    app = week_of_nights(world)
    due = world.schedules()[MARKUP].next_due_at.astimezone(timezone(timedelta(hours=9)))
    with (
        serving(app) as origin,
        chromium() as browser,
        watched_page(browser, origin, timezone_id="Asia/Tokyo") as page,
    ):
        page.goto("/")
        page.get_by_role("link", name="did not run when it was due").click()
        first = page.locator(".schedule").first
        expect(first.locator("strong")).to_have_text(MARKUP)
        expect(first.locator(".next")).to_contain_text(f"{due.day}, 12:00")
        bars = first.locator(".strip b").all()
        titles = [bar.get_attribute("title") for bar in bars]
        assert titles == ["success, 4 s", "success, 40 s", "failure, 1 s", "missed"]
        assert bars[0].bounding_box()["height"] < bars[1].bounding_box()["height"] / 2
        page.get_by_label("Filter schedules").fill("YEAR")
        expect(page.locator(".schedule")).to_have_count(1)


def test_the_route_and_the_scrape_have_state_and_last_success(world):
    client = week_of_nights(world).test_client()
    first = client.get("/api/schedules").json["schedules"][0]
    assert (first["state"], first["recent"][0]["outcome"]) == ("missed", "missed")
    scrape, labels = client.get("/metrics").text, f'job_class="{MARKUP}",schedule="{MARKUP}"'
    assert f'histostore_schedule_state{{{labels},state="missed"}} 1.0' in scrape
    assert f'histostore_schedule_state{{{labels},state="ok"}} 0.0' in scrape
    success_at = world.schedules()[MARKUP].last_success_at.timestamp()
    [line] = [each for each in scrape.splitlines() if each.startswith("histostore_schedule_last")]
    assert float(line.split()[-1]) == success_at
