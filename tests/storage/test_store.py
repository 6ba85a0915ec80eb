import re
import time
from pathlib import Path

import pytest

import histostore
from histostore.process import runtime
from histostore.storage.schema.keys import SHARDS, Keys, series_id
from histostore.storage.schema.tables import HOURS, JOBS, MINUTES, TEN_MINUTES, Event, Stream

SERIES = series_id(("job", "default"))


@pytest.fixture
def keys(server, configure, namespace):
    configure(url=server.url, flush_interval="1h")
    return Keys(namespace)


def documented_fields():
    page = (Path(__file__).parents[2] / "docs" / "storage.rst").read_text()
    return re.findall(r"^``(\w+)``[a-z ]+(\d+) +([ui]\d+) ", page, re.MULTILINE)


def test_plain_bitfield_reads_each_field_where_the_docs_say(server, keys):
    now = time.time()
    cost = {"cpu_seconds": 0.004, "peak_memory_bytes": 9000, "heap_growth_bytes": -70}
    histostore.record("job", 0.015, wait_seconds=2, at=now, **cost)
    for outcome in ("failure", "retry", "retry"):
        histostore.record("job", 1, outcome=outcome, at=now)
    assert histostore.flush()

    key = keys.block(JOBS, MINUTES, SERIES, int(now // 7200))
    assert server.client.getrange(key, 0, 5) == bytes([1, 1, 0, 0, 0, int(now // 60 % 120)])
    assert {
        name: server.client.bitfield(key).get(encoding, (6 + int(offset)) * 8).execute()[0]
        for name, offset, encoding in documented_fields()
    } == {
        "bucket_0": 1,
        "failures": 1,
        "retries": 2,
        "total_us": 15_000,
        "longest_us": 15_000,
        "wait_count": 1,
        "wait_us": 2_000_000,
        "cpu_count": 1,
        "cpu_us": 4000,
        "cpu_run_us": 15_000,
        "peak_bytes": 9001,
        "heap_bytes": -70,
        "heap_measured": 1,
    }


def test_a_block_expires_its_retention_after_its_last_step(server, keys):
    hour = int(time.time() // 3600) - 2
    for minute in (20, 45, 10):
        histostore.record("job", 1, at=hour * 3600 + minute * 60)
        assert histostore.flush()
    last = hour * 3600 + 45 * 60
    for tier, expires_at in (
        (MINUTES, last + 60 + 8 * 3600),
        (TEN_MINUTES, last + 300 + 72 * 3600),
        (HOURS, last + 900 + 15 * 86_400),
    ):
        ttl = server.client.ttl(keys.block(JOBS, tier, SERIES, last // tier.block_seconds))
        assert time.time() + ttl == pytest.approx(expires_at, abs=5)


def test_every_key_expires_and_starts_with_the_namespace(server, configure, namespace):
    configure(url=server.url, release="v1")
    for _ in range(70_000):
        histostore.record("job", 1)
    histostore.record("job", 1, outcome="failure", wait_seconds=1)
    runtime.runtime().add_item(Event(Stream("x", 10), time.time(), "event"))
    assert histostore.flush()
    stored = server.client.keys()
    kinds = {key.decode().split("}:")[1].split(":")[0] for key in stored}
    assert kinds == {
        "jm",
        "jt",
        "jh",
        "j",
        "index",
        "state",
        "inbox",
        "deploys",
        "release",
        "notes",
        "last_success",
    } | {
        *(
            "last_failure",
            "failed",
            "jem",
            "jet",
            "jeh",
            "wh",
            "je",
            "example",
            "kinds",
            "sm",
            "sh",
            "wm",
            "wt",
            "w",
        )
    }
    assert all(key.startswith(namespace.encode()) and server.client.ttl(key) > 0 for key in stored)


def test_old_runs_reach_only_the_tiers_that_still_cover_them(keys):
    for hours_ago in (1, 9, 80, 400):
        histostore.record("job", 1, at=time.time() - hours_ago * 3600)
    assert histostore.flush()
    metrics = histostore.Metrics()
    assert [metrics.job("job", period=period).executions for period in ("8h", "72h", "15d")] == [
        1,
        2,
        3,
    ]
    assert metrics._store.snapshot().totals(JOBS)[0][1]["total_us"] == 4_000_000


def test_nothing_scans(server, keys):
    for number in range(201):
        histostore.record(f"job{number}", 1)
    assert histostore.flush()
    assert len(histostore.Metrics().jobs().jobs) == 201
    assert not {"cmdstat_scan", "cmdstat_keys"} & server.client.info("commandstats").keys()


def test_a_table_is_read_although_the_state_that_tells_of_it_was_evicted(server, keys):
    histostore.record("job", 1, outcome="failure", error=KeyError())
    assert histostore.flush()
    assert server.client.delete(*map(keys.state, SHARDS))
    assert [each.error_type for each in histostore.Metrics().errors().errors] == ["KeyError"]


def test_a_clean_exit_removes_the_guards(server, keys):
    for _ in range(2):
        histostore.record("job", 1)
        assert histostore.flush()
        assert server.client.keys("*:guards")
        histostore.report_exit("shutdown")
        assert server.client.keys("*:guards") == []
    assert histostore.Metrics().job("job").executions == 2


def test_notes_keep_the_newest_up_to_their_cap(keys):
    stream, hour = Stream("x", cap_per_hour=3), time.time() // 3600 * 3600 - 3600
    for second in (5, 1, 4, 4, 2, 3):
        runtime.runtime().add_item(Event(stream, hour + second, f"ноль{second}"))
    assert histostore.flush()
    events = histostore.Metrics()._store.snapshot().events(stream, hour - 3600, hour + 4)
    assert events == [(hour + 3, "ноль3"), (hour + 4, "ноль4")]


def test_clear_removes_only_its_own_namespace(server, configure):
    server.client.set("app:session", "theirs")
    neighbours = ["app", "app:eu", "app2", "ap?", "*", "[a]pp"]
    for namespace in neighbours:
        configure(url=server.url, namespace=namespace)
        histostore.record("job", 1)
    configure(url=server.url)
    for namespace in reversed(neighbours):
        metrics = histostore.Metrics(namespace=namespace)
        assert metrics.job("job").executions == 1
        assert metrics._store.clear() == 9
    assert server.client.keys() == [b"app:session"]


def test_a_round_maximum_is_stored_as_it_is(metrics):
    """Some servers write the number 300,000,000 as 3e+8, which their own commands refuse."""
    histostore.record("job", 300.0, wait_seconds=1000, peak_memory_bytes=10**9 - 1)
    assert histostore.flush()
    job, [queue] = metrics.job("job"), metrics.queues().queues
    assert (job.max_seconds, queue.max_wait_seconds, job.warnings) == (300, 1000, ())
