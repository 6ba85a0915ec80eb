"""The Now page, the backlog charts, and the state of supervisors."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

import histostore
from histostore import settings
from histostore.fleet import Reporter
from histostore.journal import endings, layout
from histostore.journal.layout import Identity, Supervisor
from histostore.journal.reader import Job, Status
from histostore.process.runtime import runtime
from histostore.storage.connection import Connection
from histostore.storage.schema.live import Waiting, WorkerStatus
from histostore.storage.write.live import LiveCommands
from tests.query.test_backlog import put_minutes
from tests.support.now import now_when
from tests.support.waiting import wait_until
from tests.webui import scenes
from tests.webui.scenes import figures_of, text_of

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def incident(insights_client):
    """One worker hangs in an export, another was lost in one, and 46 jobs wait."""
    frame = ["shop/reports.py", 12, "export"]

    def status(name, flush_interval):
        run = ["reports.Export", "mail", f"id-of-{name}", 7, 840, "key"]
        busy = {"reports.Export": 1}
        worker = WorkerStatus(name, "host", 7, ["mail"], "v1", 900, 1, 1, busy, [run], 0, {})
        worker.id = name
        commands = LiveCommands(settings.load(**where, flush_interval=flush_interval))
        return commands.status(worker, {"key": [[frame], frame, 3]}, 0, is_new=True)(time.time())

    current = settings.current()
    where = {"url": current.url, "namespace": current.namespace}
    reading = LiveCommands(current).reading("mail", Waiting(46, 2, 780, {MARKUP: 20}))
    Connection(current).fetch([*status("hung", 600), *status("lost", 0.01), reading])
    now_when(lambda now: now.workers[0].state == "silent", "silence")
    return insights_client


def test_the_page_leads_from_the_queue_to_the_line(incident):
    page = incident.get("/now")

    assert "mail 46 13 min not shrinking 1 of 1 1 2" in text_of(page, "queues-now")
    running = text_of(page, "running")
    assert "shop/reports.py:12 in export" in running and "3 outer frames left out" in running
    assert "id-of-hung" in running and "id-of-lost" not in running
    assert "silent for" in text_of(page, "workers") and "id-of-lost" in text_of(page, "workers")
    assert MARKUP not in page.text
    assert "No job is running" in text_of(incident.get("/now?queue=other"), "running")


def test_a_lost_worker_is_listed_with_the_restarts(incident):
    wait_until(lambda: incident.get("/api/restarts").json["vanished"], "it to vanish")
    assert "id-of-lost" in text_of(incident.get("/fleet"), "vanished")


def test_the_gauges_name_no_host(incident):
    families = text_string_to_metric_families(incident.get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    assert samples["histostore_queue_depth", "mail"] == 46
    assert samples["histostore_queue_oldest_age_seconds", "mail"] == 780
    assert samples["histostore_queue_workers", "mail"] == 1
    assert samples["histostore_live_workers", "silent"] == 1
    assert samples["histostore_oldest_running_job_age_seconds", "reports.Export"] >= 840
    assert not {"host", "hung", "lost"} & {label for key in samples for label in key}


def test_with_no_worker_the_page_says_so(client):
    assert "No worker is running" in text_of(client.get("/now"))
    assert client.get("/api/now").json["workers"] == []


def test_the_queues_page_charts_depth_and_age_under_the_deploys(client):
    histostore.mark_deploy("v2", at=time.time() - 300)
    histostore.record_queue("mail", 46, oldest_age_seconds=30)
    scenes.flush()

    figures = figures_of(client.get("/queues"))
    for chart, value in (("depth", 46), ("age", 30)):
        assert [y for y in figures[chart]["data"][0]["y"] if y is not None] == [value]
        assert figures[chart]["layout"]["meta"]["deploys"][0]["label"] == "v2"


def test_the_queues_page_says_how_many_slots_the_arrivals_need(client):
    put_minutes([400, 360, 320], 60)
    histostore.record_queue("new", 3)
    scenes.flush()

    page = client.get("/queues")
    assert "mail 1 4 20 60 320 8" in text_of(page)
    needed, available = ({*line["y"]} - {None} for line in figures_of(page)["slots"]["data"][:2])
    assert (needed, available) == ({1}, {4})
    assert "flow" in figures_of(client.get("/queues?queue=mail"))
    assert "Arrivals and finishes" in text_of(client.get("/queues?queue=new"))


def test_a_supervisor_is_running_stopped_or_silent(configure, insights_client):
    configure(insights=True, sample_interval=0.1, flush_interval=0.1)
    metrics = histostore.Metrics()

    def states():
        return {each.supervisor: each for each in metrics.fleet().supervisors}

    scenes.record_usage("killed", 400e6, 1.5)
    with Reporter("pool", workers="self"):
        running = wait_until(
            lambda: (pool := states().get("pool")) and pool.current and pool, "a fresh sample"
        )
    scenes.flush()

    assert (running.state, running.since, running.current.workers) == ("running", None, 1)
    assert {name: (each.state, each.current) for name, each in states().items()} == {
        "killed": ("silent", None),
        "pool": ("stopped", None),
    }
    table = text_of(insights_client.get("/fleet"), "supervisors")
    assert "stopped since" in table and "silent since" in table and "MB" not in table


def test_a_worker_that_cannot_see_its_pool_is_not_shown_as_idle(client):
    worker = WorkerStatus("blind", "host", 7, ["mail"], None, 900, 2, 0, {}, [], 0, {})
    worker.id, worker.is_busy_known = "blind", False
    commands = LiveCommands(settings.current()).status(worker, {}, 0, is_new=True)
    Connection(settings.current()).fetch(commands(time.time()))

    page = client.get("/now")
    assert "blind alive not known" in text_of(page, "workers")
    assert "not known" in text_of(page, "queues-now") and "Not known" in text_of(page, "running")


def test_a_crash_is_on_the_pages_with_insights_off(client):
    status = Status(
        cells={layout.DIED_AT: time.time()}, identity=Identity("web-a"), jobs=(Job("Big"),)
    )
    runtime().add_item(*endings.lost_jobs(status))
    runtime().add_item(*endings.restart(Supervisor("web", "mail"), "crashed", [status]))
    assert histostore.flush(30)

    assert "Crashed Big web-a" in text_of(client.get("/fleet"), "crashes")
    assert "1 crash" in text_of(client.get("/"), "crash-highlight")
