import time
import uuid

import pytest
from click.testing import CliRunner

import histostore
import webui
from histostore.cli.main import commands
from histostore.journal import endings
from histostore.journal.unsent import Unsent
from histostore.process.runtime import runtime
from histostore.storage.schema.lines import FAILED_RUNS, PLACES
from histostore.storage.schema.tenants import TENANTS, tally
from histostore.storage.write.batches import Row


@pytest.mark.parametrize("job_id", [uuid.uuid4(), 42, 'a "b" <é>'])
def test_a_job_s_attempts_are_found_by_its_id_however_old(metrics, job_id):
    at = time.time() - 2 * 86_400
    facts = {"job_id": job_id, "queue": "mail", "tenant": "acme"}
    histostore.record("send", 1, outcome="retry", error=OSError(), at=at, **facts)
    assert histostore.flush(30)
    second = int(time.time()) - 1
    histostore.record("send", 3, outcome="retry", error=KeyError(), at=second + 0.5, **facts)
    histostore.record("next", 2, at=second + 0.6, **facts)
    histostore.record("send", 1, error=KeyError(), job_id=f"{job_id}0")
    assert histostore.flush(30)

    found = metrics.runs(job_id=job_id).runs
    assert [(run.job_class, run.outcome, run.seconds, run.error_type) for run in found] == [
        ("next", "success", 2, None),
        ("send", "retry", 3, "KeyError"),
        ("send", "retry", 1, "OSError"),
    ]
    assert {(run.job_id, run.queue, run.tenant) for run in found} == {(str(job_id), "mail", "acme")}
    assert len({run.worker for run in found}) == 1 and found[0].worker
    assert metrics.runs(job_id=f" {job_id}\n").runs == found
    assert len(metrics.runs("send").runs) == 2


def test_a_class_keeps_its_latest_hundred_failures_and_its_slowest(metrics):
    at = time.time() // 60 * 60 - 120
    for number in range(250):
        histostore.record(
            "job", 1 + (not number), error=OSError(), job_id=number, at=at + number / 9
        )
        if number % 70 == 0:
            assert histostore.flush(30)
    assert histostore.flush(30)
    assert [int(run.job_id) for run in metrics.runs().runs] == [*range(249, 149, -1), 0]


def test_of_too_many_runs_exactly_the_latest_are_listed(metrics):
    now = int(time.time())
    ends = [now - 120 - 3600 * hours - number for hours in range(70) for number in range(30)]
    for place, at in enumerate(ends):
        histostore.record(f"job{place % 30}", 1, at=at, job_id=place)
    assert histostore.flush(30)
    report = metrics.runs(period="7d")
    assert [run.at.timestamp() for run in report.runs] == ends[:1000]
    assert "Only the latest 1,000" in report.warnings[0]


def test_a_running_job_is_found(metrics_with):
    metrics = metrics_with(flush_interval="1m")
    with histostore.track("job", job_id="8f3a") as run:
        run.tenant = "acme"
        assert histostore.flush(30) and metrics.now().running[0].tenant == "acme"
        [found] = metrics.runs(job_id="8f3a").runs
    assert (found.outcome, found.tenant) == ("running", "acme")


@pytest.mark.parametrize("job_id", ["line-7\n", " línea-7 ", b"line-7\r\n"])
def test_an_id_that_was_recorded_with_spaces_around_it_is_found(metrics, job_id):
    histostore.record("send", 1, error=KeyError(), job_id=job_id)
    assert histostore.flush(30)
    typed = job_id.decode() if isinstance(job_id, bytes) else job_id
    assert [run.job_id for run in metrics.runs(job_id=typed).runs] == [typed.strip()]


@pytest.mark.parametrize("job_id", ["счёт-" * 20, "x" * 126 + " y"], ids=["bytes", "space"])
def test_a_lost_job_is_found_by_its_long_id_and_by_what_is_shown_of_it(metrics, job_id):
    run = histostore.begin("send", job_id=job_id)
    lost = endings.lost_jobs(runtime().journal.status())
    run.discard()
    runtime().add_item(*lost)
    assert histostore.flush(30)
    [found] = metrics.runs(job_id=job_id).runs
    assert found.error_type.endswith("WorkerLost") and found.job_id == run.job_id
    assert metrics.runs(job_id=found.job_id).runs == (found,)


def test_an_id_that_is_not_kept_is_not_said_to_have_not_run(metrics):
    now = time.time()  # Each minute keeps its own slowest run.
    histostore.record("job", 1, job_id="quick", at=now)
    histostore.record("job", 9, job_id="<slow>", at=now)
    assert histostore.flush(30)
    client = webui.create_app(authorize=lambda: True).test_client()

    for text in (
        client.get("/runs?job_id=quick").text,
        CliRunner().invoke(commands, "runs --id quick").output,
    ):
        assert "is not among the runs that are kept" in text and "Kept are" in text
    page = client.get("/runs?job_id=<slow>").text
    assert "1 kept attempt" in page and "<slow>" not in page
    assert client.get("/api/runs?job_id=<slow>").json["runs"][0]["seconds"] == 9
    assert "&lt;slow&gt;" in client.get("/runs?job_class=job").text


def test_in_an_outage_failed_runs_samples_and_tenants_take_few_rows_while_unsent():
    unsent = Unsent()
    for at in range(6000, 9600, 60):
        runs = [[at * 1000 + n, 1, "failure", "", "worker", "", ""] for n in range(30)]
        unsent.add(Row(FAILED_RUNS, ("job", "mail"), at, {1: runs}))
        unsent.add(Row(PLACES, ("job", "mail"), at, PLACES.row({"place": [1, 200]})))
        unsent.add(Row(TENANTS, ("job", "mail"), at, tally([("acme", "success", 1)])))

    rows, _ = unsent.take(1000)
    [failed] = (row for row in rows if row.table is FAILED_RUNS)
    assert (failed.at, len(failed.values[1]), failed.values[1][-1][0]) == (9540, 100, 9_540_029)
    assert [row.values[2]["place"][0] for row in rows if row.table is PLACES] == [10] * 6
    assert [row.values[2]["acme"][0] for row in rows if row.table is TENANTS] == [10] * 6
