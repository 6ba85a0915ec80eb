import json
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from string import Template
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

import histostore
from histostore import settings
from histostore.buckets import FINE_EDGES_SECONDS, bucket_of
from histostore.process.runtime import runtime
from histostore.prometheus import exposition
from histostore.storage.read.store import Store
from histostore.storage.schema.fleet_tables import RESTARTS, Sample, Usage
from histostore.storage.schema.tables import DROPS
from tests.cli.support import fetch, fetch_json
from tests.support.browser import serving
from tests.support.servers import RedisServer, free_port
from tests.support.waiting import wait_until
from webui import create_app

DOCS = Path(__file__).parents[2] / "docs"
ODD_NAME = 'a"b\\c\nd\r{x} Привет 🚀'
ALWAYS = {
    "histostore_has_recent_data",
    "histostore_jobs",
    "histostore_skipped_jobs",
    "histostore_job_duration_seconds",
    "histostore_job_wait_seconds",
    "histostore_job_errors",
    "histostore_job_failed_seconds",
    "histostore_job_last_success_timestamp_seconds",
    "histostore_queue_wait_seconds",
    "histostore_dropped_runs",
    "histostore_last_deploy_timestamp_seconds",
}


def scrape():
    """A scrape by a new reader, as after a restart of the web process."""
    assert histostore.flush(timeout=60)
    store = Store(settings.current())
    try:
        return exposition(store.snapshot()).decode()
    finally:
        store.close()


def values(text):
    """Map (name, label values in the order of their names) to each sample's value."""
    return {
        (sample.name.removeprefix("histostore_"), *map(sample.labels.get, sorted(sample.labels))): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def record_everything():
    cost = {"cpu_seconds": 0.01, "peak_memory_bytes": 5000, "heap_growth_bytes": -30}
    for seconds in (0.015, 0.025, 0.05, 400):
        histostore.record("mail", seconds, queue="q", wait_seconds=2, **cost)
    for outcome in ("failure", "retry", "retry"):
        histostore.record("mail", 9, queue="q", outcome=outcome)
    histostore.record(ODD_NAME, 1)
    histostore.mark_deploy("v1", at=time.time() - 600)
    now, recorder = time.time(), runtime()
    recorder.add_row(DROPS, (), now, {"runs": 7})
    recorder.add_row(RESTARTS, ("celery", "q", "crashed"), now, {"count": 2})
    for host in "ab":
        usage = Usage(memory_bytes=1000, cpu_cores=0.75, supervisor_memory_bytes=50, workers=4)
        recorder.add_item(Sample(host, "celery", now - 10, now, usage, now + 600).to_event())


def test_counts_histogram_wait_drops_and_deploy_are_what_was_recorded(configure):
    configure()
    record_everything()
    marked_at = int(time.time())
    histostore.mark_deploy("v2", at=marked_at)
    found = values(scrape())
    outcomes = [found["jobs_total", "mail", each, "q"] for each in ("success", "failure", "retry")]
    buckets = [
        (key[2], count)
        for key, count in found.items()
        if key[:2] == ("job_duration_seconds_bucket", "mail")
    ]
    assert outcomes == [4, 1, 2]
    assert [float(bound) for bound, _ in buckets] == [*FINE_EDGES_SECONDS[15:], float("inf")]
    assert [count for _, count in buckets] == [1, 2, 2, *[3] * 22, *[4] * 18]
    assert found["job_failed_seconds_total", "(unknown)", "mail", "q"] == 27
    assert marked_at - 60 < found["job_last_success_timestamp_seconds", "mail"] <= marked_at
    assert found["job_duration_seconds_sum", "mail", "q"] == pytest.approx(400.09)
    assert found["job_wait_seconds_sum", "mail", "q"] == 8
    assert found["job_wait_seconds_count", "mail", "q"] == 4
    assert found["dropped_runs_total",] == 7
    assert found["last_deploy_timestamp_seconds",] == marked_at
    assert found["jobs_total", ODD_NAME, "failure", "default"] == 0


def test_insights_add_cost_fleet_and_restarts_with_no_host_or_pid(configure):
    configure(insights=True)
    record_everything()
    histostore.record("tidy", 1, heap_growth_bytes=0)
    text = scrape()
    found = values(text)
    assert found["job_cpu_seconds_sum", "mail", "q"] == 0.04
    assert found["job_peak_memory_bytes", "mail", "q"] == 5000
    assert found["job_heap_growth_bytes", "mail", "q"] == -120
    assert found["job_heap_growth_bytes", "tidy", "default"] == 0
    assert found["worker_memory_bytes", "celery"] == 2000
    assert found["worker_cpu_cores", "celery"] == 1.5
    assert found["worker_restarts_total", "q", "crashed", "celery"] == 2
    unmeasured = {key[0] for key in found if ODD_NAME in key}
    assert all(
        name.startswith(("jobs_total", "job_duration", "job_last", "skipped"))
        for name in unmeasured
    )

    families = list(text_string_to_metric_families(text))
    labels = {label for family in families for each in family.samples for label in each.labels}
    assert labels == {
        "job_class",
        "queue",
        "outcome",
        "le",
        "supervisor",
        "queue_group",
        "reason",
        "error_type",
    }
    page = (DOCS / "prometheus.rst").read_text()
    assert [family.name for family in families if family.name not in page] == []

    configure(insights=False)
    assert {family.name for family in text_string_to_metric_families(scrape())} == ALWAYS | {
        "histostore_job_expected",
        "histostore_worker_restarts",
    }


def test_an_empty_store_says_that_it_has_no_data(configure):
    configure(insights=True)
    assert values(scrape()) == {("dropped_runs_total",): 0, ("has_recent_data",): 0}


def test_counters_hold_when_rows_expire(configure):
    with RedisServer() as server:
        configure(url=server.url, retention="1m", trend_retention="1m")
        histostore.record("mail", 1)
        before = values(scrape())
        # Whatever would expire within the hour expires now.
        rows = [key for key in server.client.scan_iter() if server.client.ttl(key) < 3600]
        assert server.client.delete(*rows) >= 2
        assert histostore.Metrics().jobs().jobs == ()
        assert values(scrape()) == before
        histostore.record("mail", 1)
        assert values(scrape())["jobs_total", "mail", "success", "default"] == 2
        configure()


def test_a_scrape_needs_only_permission_to_read(configure):
    with RedisServer() as server:
        configure(url=server.url, insights=True)
        record_everything()
        expected = scrape()
        server.client.execute_command("ACL SETUSER reader on >secret ~* +@read +@connection")
        configure(url=server.url.replace("//", "//reader:secret@"), insights=True)
        assert scrape() == expected
        configure()


def promtool(*arguments, text=""):
    result = subprocess.run(["promtool", *arguments], input=text.encode(), capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def test_promtool_accepts_the_output(configure):
    configure(insights=True)
    record_everything()
    promtool("check", "metrics", text=scrape())


def test_the_alert_rules_pass_their_promtool_tests():
    promtool("test", "rules", DOCS / "alerts-test.yml")


@pytest.mark.parametrize(("problems", "is_recent"), [(2, 1), (0, 1), (2, 0), (0, 0)])
def test_the_dashboard_has_one_count_of_problems_and_no_zero_while_blind(
    tmp_path, problems, is_recent
):
    [target] = json.loads((DOCS / "grafana.json").read_text())["panels"][0]["targets"]
    series = {f'histostore_problem{{job="j",subject="{n}"}}': 1 for n in range(problems)}
    series['histostore_has_recent_data{job="j"}'] = is_recent
    expected = [{"labels": "{}", "value": problems}] if problems or is_recent else []
    query = {"expr": target["expr"].replace("$job", "j"), "exp_samples": expected}
    inputs = [{"series": name, "values": str(value)} for name, value in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [query]}
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_the_dashboard_s_rates_allow_for_a_scrape_a_minute():
    """That is Prometheus's default. Grafana assumes 15 s, and its rates would span one sample."""
    panels = json.loads((DOCS / "grafana.json").read_text())["panels"]
    rates = [each for panel in panels for each in panel["targets"] if "rate(" in each["expr"]]
    assert {each.get("interval") for each in rates} == {"1m"}


@contextmanager
def real_prometheus(folder):
    """Yield a function that gives a query's series, from a server that scrapes the UI."""
    with serving(create_app()) as origin:
        job = {
            "job_name": "histostore",
            "scrape_interval": "2s",
            "basic_auth": {"username": "me", "password": "pw"},
            "static_configs": [{"targets": [origin.removeprefix("http://")]}],
        }
        config = {"scrape_configs": [job], "rule_files": [str(DOCS / "alerts.yml")]}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        options = "--config.file=prometheus.yml", f"--web.listen-address={address}"
        data = "--storage.tsdb.path=data"  # Debian's default is the machine's own database
        server = subprocess.Popen(["prometheus", *options, data], cwd=folder)

        def ask(query):
            assert server.poll() is None
            try:
                is_ready = fetch(f"http://{address}/-/ready")[0] == 200
            except OSError:
                return []
            url = f"http://{address}/api/v1/query?{urlencode({'query': query})}"
            found = fetch_json(url)["data"]["result"] if is_ready else []
            return [each for each in found if each["value"][1] != "NaN"]

        try:
            yield ask
        finally:
            server.kill()
            server.wait()


def test_a_real_prometheus_finds_p95_and_answers_every_query_of_the_dashboard(
    metrics_with, tmp_path
):
    metrics = metrics_with(insights=True, auth="me:pw", flush_interval=0.2)
    record_everything()
    for number in range(1, 401):
        histostore.record("squares", number**2 / 50_000, queue="ab"[number % 2])
    histostore.record("long", 26 * 60)
    histostore.record_queue("q", 3, oldest_age_seconds=5)
    assert histostore.flush(timeout=60)
    dashboard = json.loads((DOCS / "grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    queries = {each["expr"] for each in (*targets, *dashboard["annotations"]["list"])}
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.add(f"count by ({label}) ({series}) unless on ({label}) vector(1)")
    chosen = {"job": "histostore", "queue": ".*", "job_class": ".*", "__range": "1h"}
    empty = {Template(query).substitute(chosen, __rate_interval="5m") for query in queries}

    def all_have_data():
        record_everything()  # A rate needs counters that move.
        empty.difference_update([query for query in empty if ask(query)])
        return not empty

    with real_prometheus(tmp_path) as ask, histostore.track("running"):
        try:
            wait_until(lambda: ask("up == 1"), "Prometheus to scrape", timeout=120)
            wait_until(all_have_data, "every query to have data", timeout=120)
        finally:
            assert empty == set()
        buckets = "sum by (job_class, le) (histostore_job_duration_seconds_bucket)"
        found = ask(f"histogram_quantile(0.95, {buckets})")
    p95 = {each["metric"]["job_class"]: float(each["value"][1]) for each in found}
    ours = metrics.job("squares").p95_seconds
    assert bucket_of(p95["squares"]) == bucket_of(ours) == bucket_of(380**2 / 50_000)
    assert 18 * 60 < p95["long"] < 27 * 60
    assert ODD_NAME in p95
