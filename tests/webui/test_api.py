import gzip
import re

import pytest

import histostore
import webui
from tests.support.servers import RedisServer
from tests.webui import scenes

PAGES = ("/", "/queues", "/job?job_class=Report", "/deploys", "/fleet")


def test_each_route_answers_with_the_document_of_its_method(insights_client):
    scenes.record_a_bad_deploy()
    scenes.record_usage("main", 400e6, 1.5)
    scenes.record_restart("crashed", "Report")
    window = {"period": "2h", "end": str(int(scenes.minutes_ago(2)))}
    metrics = histostore.Metrics()
    for name, arguments, filled in [
        ("jobs", {**window, "q": "rep", "queue": "reports"}, "jobs"),
        ("queues", window, "queues"),
        ("job", {**window, "job_class": "Report", "queue": "reports"}, "series"),
        ("series", {**window, "queue": "reports"}, "series"),
        ("deploys", window, "deploys"),
        ("fleet", window, "supervisors"),
        ("restarts", window, "recent"),
    ]:
        document = insights_client.get(f"/api/{name}", query_string=arguments).json
        assert document == getattr(metrics, name)(**arguments).to_dict()
        assert document[filled]
    comparison = insights_client.get("/api/compare?deploy=d0f1").json
    assert comparison["deploy"]["label"] == scenes.DEPLOY
    assert comparison["jobs"][0]["verdict"] == "regressed"


def test_any_name_comes_back_as_typed(client):
    for name in scenes.MARKUP_NAMES:
        histostore.record(name, 0.1, queue=name)
    scenes.flush()
    for name in scenes.MARKUP_NAMES:
        job = client.get("/api/job", query_string={"job_class": name, "queue": name}).json
        assert (job["job_class"], job["successes"]) == (name, 1)


@pytest.mark.parametrize("path", ["/api/fleet"])
def test_insights_routes_are_not_found_while_insights_are_off(client, path):
    response = client.get(path)
    assert response.status_code == 404
    assert "HISTOSTORE_INSIGHTS" in response.json["error"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/api/compare?deploy=nothing", "no deploy"), ("/api/_window", "jobs, queues")],
)
def test_what_does_not_exist_is_404_with_the_reason(client, path, cause):
    response = client.get(path)
    assert response.status_code == 404
    assert cause in response.json["error"]


@pytest.fixture
def stopped_redis(configure):
    with RedisServer() as server:
        configure(url=server.url.replace("//", "//default:s3cret@"))
        server.stop()
        yield webui.create_app(authorize=lambda: True).test_client()


def test_bad_input_gets_400_before_redis_is_asked(stopped_redis):
    for path, cause in [
        ("/api/jobs?period=soon", "period"),
        ("/api/jobs?period=-1h", "period"),
        ("/api/jobs?period=91d", "never over 90d"),
        ("/api/series?period=" + "9" * 3000, "period"),
        ("/api/queues?end=yesterday", "ISO 8601"),
        ("/api/jobs?q=" + "x" * 513, "limit is 512"),
        ("/api/job", "job_class"),
        ("/api/compare?at=noon", "ISO 8601"),
        ("/?period=nan", "period"),
        ("/?sort=colour", "sort must be"),
        ("/?q=" + "x" * 513, "limit is 512"),
        ("/?queue=" + "x" * 513, "limit is 512"),
        ("/queues?" + "show=a&" * 11, "at most 10"),
        ("/job?job_class=" + "x" * 513, "limit is 512"),
        ("/deploys?deploy=" + "x" * 513, "limit is 512"),
        ("/fleet?end=99999999999999999999", "end"),
    ]:
        response = stopped_redis.get(path)
        assert response.status_code == 400, path
        assert cause in response.text
        assert response.is_json == path.startswith("/api/")


def test_redis_being_down_is_503_everywhere_and_shows_no_password(stopped_redis):
    for path in (*PAGES, "/api/jobs", "/metrics", "/healthz"):
        response = stopped_redis.get(path)
        assert response.status_code == 503, path
        assert "Redis" in response.text
        assert "s3cret" not in response.text
    assert "127.0.0.1" not in stopped_redis.get("/healthz").text


def test_health_and_prometheus_answer(client):
    histostore.record("Mail", 0.1)
    scenes.flush()
    assert client.get("/healthz").status_code == 200
    scrape = client.get("/metrics")
    assert scrape.mimetype == "text/plain"
    assert re.search(r'histostore_jobs_total\{.*job_class="Mail".*\} 1', scrape.text)


def test_every_route_is_read_only(client):
    for rule in client.application.url_map.iter_rules():
        assert rule.methods <= {"GET", "HEAD", "OPTIONS"}
    assert client.post("/api/jobs").status_code == 405


def test_errors_and_pages_alike_carry_the_content_security_policy(client):
    for path in ("/", "/api/jobs", "/?period=x", "/nowhere"):
        policy = client.get(path).headers["Content-Security-Policy"]
        assert "default-src 'none'; script-src 'self';" in policy


def test_plotly_is_served_from_the_package_compressed_and_cached(client):
    url = re.search(r'src="([^"]*plotly[^"]*)"', client.get("/").text)[1]
    packed = client.get(url, headers={"Accept-Encoding": "gzip"})
    assert "immutable" in packed.headers["Cache-Control"]
    assert gzip.decompress(packed.data) == client.get(url).data
    assert b"plotly.js" in client.get(url).data[:200]
    assert client.get("/assets/older/main.js").headers["Cache-Control"] == "no-store"
    assert client.get(url.replace("plotly.min.js", "app.py")).status_code == 404
