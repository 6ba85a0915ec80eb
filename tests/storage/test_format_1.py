"""Data that format 1 wrote opens whole. Never regenerate the dump or change these figures."""

import json
from pathlib import Path

import pytest

import histostore
from histostore.query.fleet import latest_usage
from histostore.storage.read.live import LiveReader
from histostore.storage.schema.fleet_tables import RESTARTS
from histostore.storage.schema.tables import DROPS, JOBS

DUMP = json.loads(Path(__file__).with_name("format_1.json").read_text(encoding="utf-8"))
NOW = DUMP["read_at"]
ODD_NAME = "App::Job {x} Отчёт 📨"
MIB = 2**20


@pytest.fixture
def dumped(server, configure, monkeypatch):
    for key, content in DUMP["keys"].items():
        if "string" in content:
            server.client.set(key, bytes.fromhex(content["string"]))
        elif "hash" in content:
            server.client.hset(key, mapping=content["hash"])
        else:
            server.client.zadd(key, content["zset"])
    configure(url=server.url, namespace="histostore", insights=True)
    monkeypatch.setattr(LiveReader, "now", lambda reader: NOW)
    return histostore.Metrics()


def minutes_ago(at):
    return (NOW - at.timestamp()) // 60


@pytest.mark.parametrize("period", ["8h", "72h", "7d"])
def test_every_field_of_a_job_row(period, dumped):
    report = dumped.job(ODD_NAME, queue="mail", period=period)
    assert list(report.histogram) == [1, 1, 0, 1] + [0] * 22
    assert (report.successes, report.failures, report.retries) == (3, 1, 1)
    assert (report.total_seconds, report.max_seconds, report.mean_wait_seconds) == (0.09, 0.05, 2)
    assert (report.mean_cpu_seconds, report.cpu_share) == pytest.approx((0.01, 1 / 3))
    assert (report.peak_memory_bytes, report.heap_growth_bytes) == (64 * MIB, -3072)


def test_steps_spills_and_both_tiers(dumped):
    steps = dumped.job(ODD_NAME, period="8h").series
    assert [(minutes_ago(s.at), s.executions) for s in steps] == [(120, 1), (2, 3), (1, 1)]
    recent, long = (dumped.job("busy", period=period) for period in ("8h", "72h"))
    assert (recent.histogram[5], recent.histogram[25], recent.total_seconds) == (100_000, 0, 12_500)
    assert (long.histogram[5], long.histogram[25], long.max_seconds) == (100_000, 1, 400)
    assert recent.peak_memory_bytes is recent.heap_growth_bytes is recent.mean_cpu_seconds is None


def test_the_index_and_the_dropped_runs(dumped):
    report = dumped.jobs(period="72h")
    assert [job.job_class for job in report.jobs] == ["busy", ODD_NAME]
    [warning] = report.warnings
    assert "dropped 7 runs" in warning


def test_running_totals(dumped):
    jobs = dict(dumped._store.snapshot().totals(JOBS))
    assert jobs["busy", "default"]["bucket_5"] == 100_000
    assert jobs[ODD_NAME, "mail"]["heap_bytes"] == -3072
    assert dumped._store.snapshot().totals(DROPS) == [((), {"runs": 7})]
    assert dict(dumped._store.snapshot().totals(RESTARTS)) == {
        ("mailers", "mail", "crashed"): {"count": 1},
        ("mailers", "mail", "memory"): {"count": 1},
    }


def test_deploys(dumped):
    [deploy] = dumped.deploys().deploys
    assert (deploy.label, deploy.at.timestamp()) == ("d0f12ab3 Add foo to bar", NOW - 240)


def test_fleet_usage(dumped):
    [supervisor] = dumped.fleet(period="1h").supervisors
    point = next(point for point in supervisor.points if minutes_ago(point.at) == 5)
    assert (supervisor.supervisor, point.cpu_cores, point.workers) == ("mailers", 1.5, 2)
    assert (point.memory_bytes, point.supervisor_memory_bytes) == (256 * MIB, 32 * MIB)
    assert [usage.memory_bytes for usage in latest_usage(dumped._store.snapshot())] == [256 * MIB]


def test_fleet_usage_by_the_hour(dumped):
    [point] = (point for point in dumped.fleet(period="7d").points if point.workers)
    assert (point.cpu_cores, point.workers, point.memory_bytes) == (1.5, 2, 256 * MIB)


@pytest.mark.parametrize("period", ["24h", "7d"])
def test_restarts(period, dumped):
    report = dumped.restarts(period=period)
    assert {(count.reason, count.count) for count in report.counts} == {
        ("crashed", 1),
        ("memory", 1),
    }
    assert [(killer.job_class, killer.count) for killer in report.killers] == [("busy", 1)]
    assert [(r.reason, r.job_class, r.signal, r.memory_bytes) for r in report.recent] == [
        ("memory", None, None, None),
        ("crashed", "busy", "SIGKILL", 128 * MIB),
    ]
