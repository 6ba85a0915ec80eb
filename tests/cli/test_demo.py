import os
import re
import signal
import socket
import statistics
import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from playwright.sync_api import expect

from tests.cli.support import announced_url, error_line, fetch, fetch_json
from tests.conftest import PROJECT_ROOT
from tests.integrations.harness import WorkerCommand
from tests.support.browser import chromium, watched_page
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

DEMO = ["-m", "histostore", "demo", "--bind", "127.0.0.1:0"]


def started_by(env):
    """Living processes of the demo that ran in this environment, orphans included."""
    found = []
    for process in psutil.process_iter(["environ", "cwd"]):
        places = ((process.info["environ"] or {}).get("TMPDIR", ""), process.info["cwd"] or "")
        # Redis overwrites its environment with its title, but works in the demo's folder.
        if any(place.startswith(env["TMPDIR"] + os.sep) for place in places):
            found.append(process)
    return found


def wait_for_workers(command):
    """They start only when the demo announces itself."""
    url = announced_url(command)

    def live_workers():
        return [
            each for each in fetch_json(f"{url}/api/now")["workers"] if each["state"] == "alive"
        ]

    wait_until(lambda: len(live_workers()) >= 6, "the demo's workers", timeout=120)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A demo started by someone who has a Redis and settings of their own."""
    with RedisServer() as own_redis:
        env = os.environ | {
            "PYTHONPATH": str(PROJECT_ROOT),
            "TMPDIR": str(tmp_path_factory.mktemp("demo")),
            "HISTOSTORE_URL": own_redis.url,
            "REDIS_URL": own_redis.url,
            "HISTOSTORE_ENABLED": "false",
            "HISTOSTORE_AUTH": "ops:secret",
            "HISTOSTORE_RETENTION": "unreadable",
        }
        connections = own_redis.client.info()["total_connections_received"]
        with WorkerCommand(DEMO, env) as command:
            url = announced_url(command)
            yield SimpleNamespace(
                url=url,
                command=command,
                own_redis=own_redis,
                connections_before=connections,
                started_at=psutil.Process(command.pid).create_time(),
                api=lambda route: fetch_json(f"{url}/api/{route}"),
            )


def test_the_first_page_is_full_and_names_its_sample_data(demo):
    assert len(demo.api("series")["series"]) >= 59
    assert "sample data" in fetch(demo.url)[1]
    assert "sample data" in demo.command.log
    labels = [deploy["label"] for deploy in demo.api("deploys?period=24h")["deploys"]]
    assert labels and all("sample" in label for label in labels)


def test_its_jobs_are_fast_two_humped_failing_and_slower_after_a_deploy(demo):
    jobs = {entry["job_class"]: entry for entry in demo.api("jobs")["jobs"]}
    assert jobs["accounts.touch_session"]["p95_seconds"] < 0.02
    assert jobs["webhooks.deliver"]["failures"] and jobs["webhooks.deliver"]["retries"]
    histogram = demo.api("job?job_class=search.reindex_product")["histogram"]
    assert histogram[0] > 10 * histogram[3] < histogram[8]
    verdicts = {entry["job_class"]: entry["verdict"] for entry in demo.api("compare")["jobs"]}
    regressed = {name for name, verdict in verdicts.items() if verdict == "regressed"}
    assert regressed == {"billing.render_invoice", "webhooks.deliver"}
    assert max(jobs, key=lambda n: jobs[n]["heap_growth_bytes"] or 0) == "media.make_thumbnail"


def test_it_has_a_bad_worker_and_a_line_that_a_deploy_slowed(demo):
    def with_both():
        listed = demo.api("problems")["problems"]
        return {"worker", "slow"} <= {each["kind"] for each in listed} and listed

    def of_kind(kind):
        return [each for each in problems if each["kind"] == kind]

    problems = wait_until(with_both, "the bad worker and the slow class", timeout=120)
    [worker] = of_kind("worker")
    assert worker["subject"].startswith("storefront")
    assert "mail.send_receipt" not in [each["subject"] for each in of_kind("failing")]
    [slow] = [each for each in of_kind("slow") if each["subject"] == "billing.render_invoice"]
    assert slow["evidence"]["place"]["location"]["function"] == "render_invoice"


def test_it_has_a_notice_and_skipped_jobs(demo):
    def notices():
        return [(each["kind"], each["subject"]) for each in demo.api("problems")["notices"]]

    wait_until(lambda: ("slow", "accounts.touch_session") in notices(), "the notice", timeout=120)
    assert demo.api("job?job_class=search.reindex_product")["skipped"] > 10


def test_it_has_tenants_and_a_nightly_job_that_was_missed(demo):
    assert "shop-17" in fetch(f"{demo.url}/job?job_class=webhooks.deliver")[1]

    def states():
        return {each["name"]: each["state"] for each in demo.api("schedules")["schedules"]}

    expected = {"backups.dump_orders": "ok", "billing.close_day": "missed"}
    wait_until(lambda: states() == expected, "the missed run", timeout=120)


def test_real_workers_run_jobs_leak_until_recycled_and_crash(demo):
    def live_restarts():
        return {
            (restart["reason"], restart["job_class"] if restart["reason"] == "crashed" else None)
            for restart in demo.api("restarts")["recent"]
            if datetime.fromisoformat(restart["at"].replace("Z", "+00:00")).timestamp()
            > demo.started_at
        }

    expected = {("memory", None), ("crashed", "media.decode_huge_scan")}
    wait_until(lambda: expected <= live_restarts(), "a recycled and a killed worker", timeout=120)

    def last_success():
        return demo.api("job?job_class=accounts.touch_session")["last_success_at"]

    earlier = last_success()
    wait_until(lambda: last_success() > earlier, "more runs", timeout=120)


@pytest.mark.timeout(600)
def test_two_weeks_fill_in_with_a_mover_an_incident_and_three_harmless_deploys(demo):
    def deploys():
        time.sleep(0.5)  # Asking more often would take the processor from what is waited for.
        return demo.api("deploys?period=24h")["deploys"]

    wait_until(lambda: len(deploys()) == 6, "the last of the history", timeout=400)
    for period in ("24h", "14d"):
        points = demo.api(f"fleet?period={period}")["points"]
        assert all(each["memory_bytes"] for each in points[:-1])
    reasons = {count["reason"] for count in demo.api("restarts")["counts"]}
    assert reasons == {"memory", "max_jobs", "crashed"}
    report = demo.api("report")
    assert all(total["before"] for total in report["totals"])
    assert "reports.export_orders" in [each["job_class"] for each in report["movers"]]
    for path in ("/", "/queues", "/fleet", "/report", "/job?job_class=mail.send_digest"):
        status, text = fetch(demo.url + path)
        assert status == 200 and "sample data" in text

    wait_until(lambda: not demo.api("verdicts")["not_judged"], "every verdict", timeout=120)
    with chromium() as browser, watched_page(browser, demo.url.rstrip("/")) as page:
        page.goto("/deploys")
        # The page may have kept its list from before the last verdicts, for up to a minute.
        harmless = page.locator("#marks li", has_text=re.compile("translations|Reword|Log the"))
        expect(harmless.locator(".badge")).to_have_text(["unchanged"] * 3, timeout=200_000)
        page.goto("/?versus=week")
        expect(page.locator("#table .earlier").first).to_have_text(re.compile("[1-9]"))
        page.goto("/incidents")
        page.get_by_role("link", name="2.7 s, 6× its usual").click()
        expect(page.locator("#plot-percentiles .js-line")).to_have_count(3)


def test_it_has_slots_a_logged_error_and_a_mute(demo):
    def logged():
        return [each for each in demo.api("errors")["errors"] if each["logged"]]

    [error] = wait_until(logged, "a logged error", timeout=120)
    assert error["job_class"] == "mail.send_digest"
    [queue] = demo.api("backlog?queue=default")["queues"]
    assert statistics.mode(point["slots"] for point in queue["points"]) == 3
    [mute] = demo.api("problems")["mutes"]
    assert mute["pattern"] == "missed:billing.close_day"


def test_it_listens_on_loopback_only_and_its_workers_stay_light(demo):
    wait_for_workers(demo.command)
    hosts, workers = set(), 0
    for child in demo.command.children(recursive=True):
        try:
            hosts |= {s.laddr.ip for s in child.net_connections() if s.status == "LISTEN"}
            if "histostore.cli.demo.worker" in child.cmdline():
                workers += 1
                assert "numpy" not in Path(f"/proc/{child.pid}/maps").read_text()
        except (psutil.NoSuchProcess, psutil.AccessDenied, FileNotFoundError, ProcessLookupError):
            continue  # A worker was recycled just now.
    assert hosts == {"127.0.0.1"}
    assert workers >= 3


def test_the_command_it_suggests_works(demo, cli):
    redis_url = re.search(r"histostore top --url (\S+)", demo.command.log)[1]
    result = cli("top", "--url", redis_url, HISTOSTORE_NAMESPACE="")
    assert "billing.render_invoice" in result.stdout


def test_it_never_connects_to_the_users_redis(demo):
    assert demo.own_redis.client.info()["total_connections_received"] == demo.connections_before


@pytest.mark.parametrize(
    ("signal_number", "once_running"),
    [(signal.SIGINT, True), (signal.SIGTERM, True), (signal.SIGTERM, False)],
)
def test_stopping_it_leaves_no_process_and_no_file(worker_env, signal_number, once_running):
    with WorkerCommand(DEMO, worker_env) as command:
        if once_running:
            wait_for_workers(command)
        wait_until(lambda: started_by(worker_env), "the demo's processes", timeout=90)
        os.killpg(command.pid, signal_number)  # As a terminal does.
        assert command.wait() == 0
        assert started_by(worker_env) == []
        assert os.listdir(worker_env["TMPDIR"]) == []
        assert "Traceback" not in command.log


def test_killing_it_outright_leaves_no_process(worker_env):
    with WorkerCommand(DEMO, worker_env) as command:
        wait_for_workers(command)
        command.stop(signal.SIGKILL)
        wait_until(lambda: not started_by(worker_env), "the demo's processes to end", timeout=90)


def test_losing_its_redis_ends_it_with_the_reason(worker_env):
    with WorkerCommand(DEMO, worker_env) as command:
        announced_url(command)
        next(child for child in command.children() if child.name().endswith("-server")).kill()
        assert command.wait() == 2
        assert "error: The demo's Redis server ended" in command.log
        assert started_by(worker_env) == []


def test_without_a_redis_server_it_says_how_to_get_one(cli, tmp_path):
    assert "apt install redis-server" in error_line(cli("demo", PATH=str(tmp_path)))


def test_a_busy_port_or_a_public_address_is_refused_before_anything_starts(cli):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "in use" in error_line(cli("demo", "--bind", busy.getsockname()[1]))
    assert "--no-auth" in error_line(cli("demo", "--bind", "0.0.0.0:0"))
