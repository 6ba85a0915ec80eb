import html
import re
import time

import flask
import plotly.graph_objects as go
import pytest
import redis

import histostore
import webui
from histostore.process.runtime import runtime
from histostore.storage.schema.tables import DROPS
from tests.webui import scenes
from tests.webui.scenes import figures_of, minutes_ago, row_names, text_of

PAGES = ("/", "/now", "/errors", "/queues", "/job?job_class=Report", "/deploys", "/fleet")


def line_names(response):
    return [trace["name"] for trace in figures_of(response)["total"]["data"]]


def test_an_empty_store_shows_an_example_that_records_a_job(client):
    example = re.search(r"<pre>(.*?)</pre>", client.get("/").text, re.DOTALL)[1]
    assert [client.get(path).status_code for path in PAGES] == [200] * len(PAGES)
    exec(html.unescape(example), {"__name__": "billing"})
    scenes.flush()
    assert row_names(client.get("/")) == ["billing.send_invoice"]


def test_a_quiet_period_is_not_taken_for_an_empty_store(client):
    histostore.record("Nightly", 1.0, at=minutes_ago(180))
    scenes.flush()
    assert "Nothing ran in this period" in text_of(client.get("/"))
    assert row_names(client.get("/?period=4H")) == ["Nightly"]


def test_home_names_the_slower_job_its_deploy_and_the_job_that_kills_workers(insights_client):
    scenes.record_a_bad_deploy()
    scenes.record_restart("crashed", "Sync", signal="SIGKILL")
    scenes.record_restart("crashed", "Sync", signal="SIGKILL")
    scenes.record_restart("crashed")
    scenes.record_restart("memory")
    home = insights_client.get("/?q=mail")
    assert re.search(
        rf"1 class regressed after {scenes.DEPLOY}.* Report p95 .+ → .+ over 200 runs",
        text_of(home, "deploy-highlight"),
    )
    crashes = text_of(home, "crash-highlight")
    assert "3 crashes among 4 restarts" in crashes
    assert "1 restart for memory, which no single class explains" in crashes
    assert re.search(
        r"Sync 2 crashes, the latest .* \(killed\) No single job to name 1 crash", crashes
    )
    assert "Sync 42 runs (10%)" in text_of(home, "failure-highlight")


def test_a_harmless_deploy_does_not_hide_the_harmful_one_before_it(client):
    scenes.record_a_bad_deploy(minutes=30)
    histostore.mark_deploy("Fix a typo", at=minutes_ago(2))
    assert f"regressed after {scenes.DEPLOY}" in text_of(client.get("/"), "deploy-highlight")


def test_a_regression_that_a_later_deploy_mended_is_no_longer_an_alarm(client):
    scenes.record_a_bad_deploy(minutes=30)
    histostore.mark_deploy("Revert", at=minutes_ago(19))
    for run in range(300):
        histostore.record("Report", 0.4, queue="reports", at=minutes_ago(9 + run % 10))
    scenes.flush()
    assert "No regression after Revert" in text_of(client.get("/"), "deploy-highlight")


def test_the_table_sorts_and_filters_with_unmeasured_figures_last(insights_client):
    scenes.record_a_bad_deploy()
    for query, expected in [
        ("", ["Report", "Sync", "Mail"]),
        ("sort=name", ["Mail", "Report", "Sync"]),
        ("sort=-failure_rate", ["Sync", "Report", "Mail"]),
        ("sort=peak_memory_bytes", ["Report", "Sync", "Mail"]),
        ("sort=failed_seconds", ["Report", "Mail", "Sync"]),
        ("sort=-failed_seconds", ["Sync", "Report", "Mail"]),
        ("q=+REP+", ["Report"]),
        ("queue=default", ["Sync", "Mail"]),
    ]:
        assert row_names(insights_client.get(f"/?{query}")) == expected
    assert row_names(insights_client.get("/queues")) == ["reports", "default"]
    mail = text_of(insights_client.get("/?q=Mail"), "table")
    assert re.search(r"( [45][.\d]* ms){4} Not enough data$", mail)


def test_the_chart_draws_the_picked_lines_in_steady_colours(client):
    scenes.record_a_bad_deploy()
    assert line_names(client.get("/")) == ["Mail", "Report", "Sync"]
    picked = client.get("/?show=&show=&show=Sync")
    assert line_names(picked) == ["Sync"]
    line = figures_of(picked)["total"]["data"][0]
    assert line["line"]["color"] == "var(--series-2)"
    usual = figures_of(client.get("/"))["total"]["data"][0]["line"]
    assert figures_of(client.get("/?q=mail"))["total"]["data"][0]["line"] == usual
    assert max(filter(None, line["y"])) == 1800
    assert figures_of(picked)["total"]["layout"]["yaxis"]["ticksuffix"] == " ms"


def test_two_thousand_classes_come_a_screenful_at_a_time_and_can_all_be_reached(client):
    for number in range(2000):
        histostore.record(f"Job{number:04}", 1 + number / 1000)
    scenes.flush()
    home = client.get("/")
    assert (len(row_names(home)), len(line_names(home))) == (250, 6)
    assert "The first 250 of 2,000" in text_of(home)
    assert row_names(client.get("/?q=0007")) == ["Job0007"]
    assert row_names(client.get("/?sort=total_seconds"))[0] == "Job0000"
    assert len(row_names(client.get("/?rows=all"))) == 2000


@pytest.mark.parametrize("seconds", [0.001, 0.015, 0.02, 0.05, 400])
def test_bars_and_bubbles_give_a_run_the_same_label(client, seconds):
    histostore.record("Report", seconds)
    scenes.flush()
    figures = figures_of(client.get("/job?job_class=Report"))
    bars, bubbles = figures["histogram"]["data"][0], figures["bubbles"]["data"][0]
    label = {0.001: "< 1.2 ms", 0.015: "< 20 ms", 0.02: "< 30 ms", 0.05: "< 65 ms", 400: "< 8 min"}[
        seconds
    ]
    assert html.unescape(bars["x"][bars["y"].index(1)]) == label
    assert [html.unescape(each) for each in bubbles["y"]] == [label]


def test_a_class_that_only_fails_has_runs_but_no_times(client):
    histostore.record("Report", 1.0, outcome="failure")
    scenes.flush()
    page = client.get("/job?job_class=Report")
    assert list(figures_of(page)) == ["errors", "runs"]
    assert "No successful run to time" in text_of(page, "histogram")


def test_every_figure_is_valid_plotly_and_every_time_chart_has_the_deploy(insights_client):
    scenes.record_a_bad_deploy()
    scenes.record_usage("main", 400e6, 1.5)
    scenes.record_restart("memory")
    figures = [each for path in PAGES for each in figures_of(insights_client.get(path)).values()]
    assert len(figures) == 1 + 1 + 1 + 8 + 1 + 6
    for figure in figures:
        layout = go.Figure(figure).layout
        if layout.xaxis.type == "date":
            [line] = layout.meta["deploys"]
            assert line["label"] == scenes.DEPLOY
            assert line["url"].startswith("/deploys?deploy=d0f12ab3")


def test_crowded_deploys_share_lines_and_none_is_left_uncounted(client):
    histostore.record("Mail", 0.1)
    scenes.flush()
    for number in range(200):
        histostore.mark_deploy(f"v{number}", at=scenes.minutes_ago(402 - 2 * number))
    lines = figures_of(client.get("/?period=8h"))["total"]["layout"]["meta"]["deploys"]
    assert 45 < len(lines) <= 61 and lines[-1]["label"] == "v199"
    assert sum(1 + each["earlier"] for each in lines) == 200


def test_the_deploys_page_shows_what_changed_appeared_and_vanished(client):
    scenes.record_a_bad_deploy()
    histostore.record("Old", 1.0, at=minutes_ago(18))
    histostore.record("New", 1.0, at=minutes_ago(12))
    scenes.flush()
    page = client.get("/deploys")
    assert "1 regressed, 0 improved, 2 unchanged, 2 without" in text_of(page, "verdict")
    assert text_of(page, "change-0").startswith("Report regressed p95")
    assert [bars["name"] for bars in figures_of(page)["change-0"]["data"]] == ["Before", "After"]
    assert text_of(page, "appeared").endswith("New")
    assert text_of(page, "vanished").endswith("Old")
    assert text_of(client.get("/deploys?job_class=Mail"), "change-0").startswith("Mail unchanged")
    assert client.get("/deploys?deploy=unknown").status_code == 404


def test_the_fleet_page_shares_one_axis_and_leaves_gaps_for_missing_samples(insights_client):
    scenes.record_a_bad_deploy()
    scenes.record_usage("main", 400e6, 1.5)
    scenes.record_usage("mail", 100e6, 0.5)
    scenes.record_restart("crashed", "Report", signal="SIGKILL", memory_bytes=512_000_000)
    page = insights_client.get("/fleet")
    figures = figures_of(page)
    assert (
        len(
            {
                (*each["layout"]["xaxis"]["range"], len(each["data"][0]["y"]))
                for each in figures.values()
            }
        )
        == 1
    )
    total = figures["memory"]["data"][0]
    assert total["name"] == "All supervisors"
    assert {value and round(value) for value in total["y"]} == {None, 500}
    assert "Crashed by SIGKILL Report main reports 512 MB" in text_of(page, "crashes")
    assert "No class has kept enough to matter" in text_of(page, "leakers")


def test_with_insights_off_cost_is_hidden_behind_one_line(configure):
    configure(insights=True)
    scenes.record_a_bad_deploy()
    scenes.record_usage("main", 400e6, 1.5)
    configure(insights=False)
    client = webui.create_app(authorize=lambda: True).test_client()
    for path in PAGES:
        text = text_of(client.get(path))
        assert not re.search("Peak memory|Heap growth|Worker memory|Restarts", text)
        assert text.count("HISTOSTORE_INSIGHTS=true") == (
            path not in ("/deploys", "/errors", "/now")
        )
    assert list(figures_of(client.get("/fleet"))) == ["runs", "wait"]


def test_dropped_runs_are_announced(client):
    histostore.record("Report", 1.0)
    runtime().add_row(DROPS, (), minutes_ago(1), {"runs": 1234})
    scenes.flush()
    for path in ("/", "/queues", "/job?job_class=Report", "/fleet"):
        assert "dropped 1,234 runs" in text_of(client.get(path), "warnings")


def test_a_damaged_key_costs_its_own_figures_and_is_announced(client, redis_url, namespace):
    server = redis.Redis.from_url(redis_url)
    histostore.record("Broken", 1.0, at=minutes_ago(1))
    scenes.flush()
    for key in server.scan_iter(f"{namespace}:*", _type="string"):
        server.set(key, b"short", keepttl=True)
    histostore.record("Report", 1.0)
    scenes.flush()
    home = client.get("/")
    assert row_names(home) == ["Report"]
    assert "Broken" in text_of(home, "warnings")
    assert [client.get(path).status_code for path in PAGES] == [200] * len(PAGES)


def test_under_a_prefix_every_link_stays_inside_it_and_leads_somewhere(configure):
    configure(insights=True)
    scenes.record_a_bad_deploy()
    scenes.record_restart("crashed", "Report")
    app = flask.Flask("host")
    app.register_blueprint(
        webui.create_blueprint(authorize=lambda: True), url_prefix="/a/b", name="renamed"
    )
    client = app.test_client()
    markup = "".join(client.get(f"/a/b{path}").text for path in PAGES)
    links = {html.unescape(url) for url in re.findall(r'(?:href|src)="(/[^"]*)"', markup)}
    assert len(links) > 30
    for url in links:
        assert url.startswith("/a/b/")
        assert client.get(url).status_code == 200, url


def test_the_period_picker_offers_only_what_is_kept(configure):
    configure(retention="1h", trend_retention="3h")
    histostore.record("Report", 1.0)
    scenes.flush()
    page = webui.create_app(authorize=lambda: True).test_client().get("/?period=90m")
    assert "‹ 5m 15m 1h 90m 3h ›" in text_of(page)


def test_no_key_of_the_wrong_type_breaks_a_page(insights_client, redis_url, namespace):
    scenes.record_a_bad_deploy()
    scenes.record_usage("main", 400e6, 1.5)
    scenes.record_restart("crashed", "Report")
    server = redis.Redis.from_url(redis_url)
    for key in list(server.scan_iter(f"{namespace}:*")):
        server.delete(key)
        server.rpush(key, "not ours")
    for path in PAGES:
        assert insights_client.get(path).status_code == 200, path
    assert "wrong type" in text_of(insights_client.get("/"), "warnings")


def test_a_reader_follows_the_workers_retentions_and_may_hide_insights(configure):
    def contents(**settings):
        configure(**settings)
        found = webui.create_app(authorize=lambda: True).test_client().get("/api/contents").json
        return found["insights"], found["retention_seconds"], found["trend_retention_seconds"]

    configure(insights=True, retention="24h", trend_retention="10d")
    histostore.record("Old", 1, at=minutes_ago(5 * 1440), cpu_seconds=0.5)
    assert contents() == (True, 86_400, 864_000)
    [old] = histostore.Metrics().jobs(period="7d").jobs
    assert old.mean_cpu_seconds == 0.5
    assert contents(insights=False, trend_retention="2h") == (False, 86_400, 864_000)
    assert contents(retention="20d") == (True, 86_400, 864_000)
    configure()
    histostore.record("From a script with default settings", 1)
    assert contents() == (True, 86_400, 864_000)


def test_crashes_that_nobody_watches_for_are_not_measured_rather_than_absent(configure):
    configure()
    histostore.record("Mail", 1)
    configure(insights=True)
    client = webui.create_app(authorize=lambda: True).test_client()
    card = text_of(client.get("/"), "crash-highlight")
    assert "Crashes are not measured" in card and "HISTOSTORE_INSIGHTS=true" in card
    assert "No restart recorded" not in text_of(client.get("/fleet"))
    scenes.record_usage("main", 1e8, 1)
    assert "No crash recorded" in text_of(client.get("/"), "crash-highlight")


def test_routine_restarts_bury_no_crash_and_a_cut_list_says_so(insights_client):
    scenes.record_restart("crashed", "Report")
    for _ in range(70):
        scenes.record_restart("max_jobs")
    page = insights_client.get("/fleet")
    assert "Crashed Report" in text_of(page, "crashes")
    assert text_of(page, "recent").endswith("The latest 10 of 70. Show 50")


def test_long_names_keep_the_part_that_differs(client):
    for part in ("eu", "us"):
        histostore.record(
            f"acme_platform.billing.invoices.{part}.tasks.periodic.send_all_reminders", 1
        )
    scenes.flush()
    home = client.get("/?sort=name")
    for labels in (row_names(home), line_names(home)):
        assert ["eu" in labels[0], "us" in labels[1], len(labels[0]) <= 44] == [True] * 3


def test_absent_choices_lock_no_checkbox_and_a_chosen_queue_hides_no_other(client):
    for queue in ("mail", "bulk"):
        histostore.record("Send", 1, queue=queue)
    scenes.flush()
    gone = client.get("/?" + "&".join(f"show=Gone{n}" for n in range(10)))
    assert "data-shown='{}'" in gone.text
    assert "All queues bulk mail" in text_of(client.get("/job?job_class=Send&queue=mail"))


def test_the_step_in_progress_is_not_drawn_as_a_fall(client):
    now = minutes_ago(0)
    for at, seconds in ((now, 100), (now + 60, 1)):
        histostore.record("Send", seconds, at=at)
    scenes.flush()
    line = figures_of(client.get(f"/?end={now + 90:.0f}"))["total"]["data"][0]
    assert line["y"][-2:] == [100, None]


def test_the_heading_states_the_range_that_was_counted(client):
    end = int(minutes_ago(60)) // 600 * 600
    times = re.findall(r'<time datetime="(.*?)"', client.get(f"/fleet?end={end - 45}").text)
    counted = client.get(f"/api/series?period=24h&end={end - 45}").json
    assert times[:2] == [counted["start"], counted["end"]]


def test_an_age_is_rounded_as_in_sentences_and_counts_from_rediss_clock(client, monkeypatch):
    histostore.record("Sync", 1, outcome="failure", at=time.time() - 3.4 * 3600)
    scenes.flush()
    monkeypatch.setattr(time, "time", lambda true_time=time.time: true_time() + 86_400)
    assert "last seen 3.5 h ago" in text_of(client.get("/errors?period=8h"))
