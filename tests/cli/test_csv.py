import csv
import dataclasses
import html
import io
import re
import time

import pytest

import histostore
from tests.cli.support import error_line
from webui import create_app
from webui.api import ROUTES


@pytest.fixture
def web(metrics):
    return create_app(authorize=lambda: True).test_client()


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_columns_are_the_documents_and_what_was_not_measured_is_empty(shop, cli, web):
    histostore.record("tiny", 0.00002, heap_growth_bytes=-5)
    assert histostore.flush(timeout=60)
    text = cli("top", "--csv", "--sort", "total").stdout
    assert text == web.get("/api/jobs?format=csv").text
    assert text.startswith("job_class,executions,")
    for row, job in zip(rows(text), shop.jobs().to_dict()["jobs"], strict=True):
        assert row.pop("job_class") == job.pop("job_class")
        assert {name: float(row[name]) if row[name] else None for name in job} == job
    assert (row["mean_seconds"], row["mean_wait_seconds"]) == ("0.00002", "")


def test_a_name_stays_text_in_a_spreadsheet(metrics, web):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", ' =A1,"x"']
    for name in [*names, "a=b"]:
        histostore.record(name, 1, tenant=name.strip())
    assert histostore.flush(timeout=60)
    listed = {row["job_class"] for row in rows(web.get("/api/jobs?format=csv").text)}
    assert listed == {"a=b", *(f"'{name}" for name in names)}
    assert "\n'=1+1,1,0,0,1.0\n" in web.get("/api/tenants?format=csv").text


def test_a_data_frame_gets_every_public_figure_and_nothing_private(shop):
    """pandas makes its rows with `dataclasses.asdict`."""
    row = dataclasses.asdict(next(job for job in shop.jobs().jobs if job.failures))
    assert row["failure_rate"] == 1 / 41
    assert row.keys() >= shop.jobs().jobs[0].to_dict().keys()
    assert not [name for name in row if name.startswith("_")]


def test_every_list_of_every_route_has_a_header(metrics_with):
    metrics_with(insights=True)
    histostore.record("a", 1, outcome="failure", error=ValueError(), job_id="1", tenant="t")
    histostore.mark_deploy("v1", at=time.time() - 600)
    assert histostore.flush(timeout=60)
    web = create_app(authorize=lambda: True).test_client()
    for route in set(ROUTES) - {"contents", "incident"}:
        url = f"/api/{route}?format=csv" + "&job_class=a" * (route in ("job", "profile"))
        tables = web.get(f"{url}&table=?").json["error"].removeprefix("table must be one of ")
        for table in tables.split(", "):
            response = web.get(f"{url}&table={table}")
            header, *body = csv.reader(io.StringIO(response.text))
            assert (response.mimetype, len(header)) == ("text/csv", len(set(header))), table
            assert all(len(row) == len(header) for row in body)
    [step] = rows(web.get("/api/errors?format=csv&table=errors.series").text)
    assert (step["job_class"], step["count"]) == ("a", "1")
    assert web.get("/api/contents?format=csv").status_code == 400
    assert web.get("/api/jobs?format=xml").status_code == 400


def test_a_pages_link_gives_the_rows_of_that_page(shop, web):
    [link] = re.findall(r'class="csv" href="(.*?)"', web.get("/?q=shop&queue=mail&period=4h").text)
    assert [row["job_class"] for row in rows(web.get(html.unescape(link)).text)] == [
        "shop.send_email"
    ]


def test_every_table_of_every_page_links_to_its_csv(shop, web):
    histostore.record("shop.ping", 1, tenant="acme", job_id="1", outcome="failure")
    histostore.record_queue("mail", 3)
    assert histostore.flush(timeout=60)
    for path in ("/", "/queues", "/now", "/errors", "/fleet", "/job?job_class=shop.ping"):
        page = web.get(path).text
        for section in page.split("<section")[1:]:
            assert "<table" not in section or 'class="csv"' in section, (path, section[:40])
        for link in re.findall(r'class="csv" href="(.*?)"', page):
            assert web.get(html.unescape(link)).mimetype == "text/csv", link
    assert "Tenants by failures" in page and ">acme<" in page


@pytest.mark.parametrize(
    ("command", "first"),
    [
        ("job shop.ping", "at"),
        ("now --table workers", "name"),
        ("tenants", "tenant"),
        ("report --table totals", "figure"),
        ("deploys", "deploy.at"),
        ("schedules", "name"),
        ("incidents", "id"),
    ],
)
def test_each_command_prints_its_table(shop, cli, command, first):
    assert cli(*command.split(), "--csv").stdout.split(",")[0] == first


def test_top_sorts_by_what_the_page_does(shop, cli):
    heading, first, *_ = cli("top", "--sort", "Failure rate").stdout.splitlines()
    assert (heading.split()[-1], first.split()[0]) == ("fail%", "shop.send_email")
    by_wait = cli("top", "--by-queue", "--sort", "p95_wait_seconds", "--csv").stdout
    assert rows(by_wait)[0]["queue"] == "mail"
    assert "--by-queue" in error_line(cli("top", "--sort", "p95 wait"))
    assert "not both" in error_line(cli("top", "--csv", "--json"))


def test_start_stands_for_the_period_or_the_end(metrics, web, cli):
    start = int(time.time()) // 60 * 60 - 7200
    for minutes in (-1, 0, 29, 30):
        histostore.record("a", 1, at=start + 60 * minutes + 1)
    assert histostore.flush(timeout=60)
    for query, runs in (
        ({}, 3),
        ({"period": "30m"}, 2),
        ({"end": start + 1800}, 2),
        ({"period": "9h"}, 3),
    ):
        assert metrics.jobs(start=start, **query).jobs[0].executions == runs
        page = web.get("/", query_string={"start": start, **query}, follow_redirects=True)
        assert f"<p>{runs} runs;" in page.text
    assert rows(cli("top", "--start", start, "--csv").stdout)[0]["executions"] == "3"
    for wrong in ({"period": "1h", "end": start + 60}, {"end": start}):
        assert web.get("/api/jobs", query_string={"start": start, **wrong}).status_code == 400
    with pytest.raises(histostore.QueryError, match="before now"):
        metrics.jobs(start=time.time() + 600)


def test_deploys_are_listed_and_one_can_be_forgotten(metrics, cli):
    for minutes, label in (30, "v1"), (20, "v1 oops"), (10, "v1"):
        histostore.mark_deploy(label, at=time.time() - 60 * minutes)
    assert len(cli("deploys").stdout.splitlines()) == 4
    assert "2 marks" in cli("deploys", "--forget", "v1").stdout
    assert [each.label for each in metrics.deploys().deploys] == ["v1 oops"]
    assert "no deploy" in error_line(cli("deploys", "--forget", "v1"))
