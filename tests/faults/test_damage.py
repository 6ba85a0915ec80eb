"""A damaged key costs its own figures, says why, and blocks nothing."""

import time

import pytest

import histostore
from histostore.storage.schema.keys import Keys, series_id
from histostore.storage.schema.tables import JOBS, MINUTES
from webui import create_app

VICTIM = series_id(("victim", "default"))


def evict(client, key):
    assert client.delete(key)


def truncate(client, key):
    client.set(key, client.get(key)[:-7], keepttl=True)


def retype(client, key):
    assert client.delete(key)
    client.rpush(key, "stranger")


def scribble(client, key):
    assert client.delete(key)
    client.set(key, b"\x01\xff\xfe")


def renumber(client, key):
    client.setrange(key, 0, b"\x02")


@pytest.fixture
def keys(server, configure, namespace, monkeypatch):
    # These tests harm blocks of minutes. tests/storage/test_sums.py reads both tiers.
    monkeypatch.setattr("histostore.storage.read.snapshot._SUMMED_FROM_MINUTES", 10_000)
    configure(url=server.url)
    return Keys(namespace)


def record_both(at):
    histostore.record("victim", 0.1, at=at)
    histostore.record("bystander", 0.1, at=at)
    assert histostore.flush(30)


def executions():
    report = histostore.Metrics().jobs(period="6h")
    return {job.job_class: job.executions for job in report.jobs}, " ".join(report.warnings)


def block_key(keys, at):
    return keys.block(JOBS, MINUTES, VICTIM, int(at // 7200))


@pytest.mark.parametrize(
    ("harm", "cause", "runs_after_next_batch"),
    [
        (evict, "evicted", 1),
        (truncate, "truncated", 1),
        (scribble, "truncated", 1),
        (retype, "wrong type", 1),
        (renumber, "newer format", None),
    ],
)
def test_a_damaged_block(harm, cause, runs_after_next_batch, server, keys, caplog):
    now = time.time()
    record_both(now)
    harm(server.client, block_key(keys, now))

    counts, warnings = executions()
    assert counts == {"bystander": 1}
    assert cause in warnings and "victim" in warnings and "bystander" not in warnings

    record_both(now)
    counts, warnings = executions()
    assert (counts["bystander"], counts.get("victim")) == (2, runs_after_next_batch)
    assert cause in warnings and cause in caplog.text
    assert not histostore.Metrics().job("bystander").warnings


def test_an_evicted_block_is_missed_between_others(server, keys):
    now = time.time()
    for hours_ago in (4, 2, 0):
        record_both(now - 3600 * hours_ago)
    assert executions() == ({"victim": 3, "bystander": 3}, "")
    evict(server.client, block_key(keys, now - 7200))
    counts, warnings = executions()
    assert counts == {"victim": 2, "bystander": 3} and "evicted" in warnings


def test_an_evicted_block_is_missed_though_it_began_before_the_retention(server, keys, configure):
    configure(url=server.url, retention="15m")
    now = time.time()
    record_both(now)
    evict(server.client, block_key(keys, now))
    assert "evicted" in " ".join(histostore.Metrics().jobs(period="10m").warnings)


def test_a_block_whose_steps_are_out_of_order_is_left_out(server, keys):
    start = (time.time() // 7200 - 1) * 7200
    for minute in (1, 2, 3):
        record_both(start + 60 * minute)
    server.client.setrange(block_key(keys, start), 6, b"\xf0")
    counts, warnings = executions()
    assert counts == {"bystander": 3} and "overwritten" in warnings


@pytest.mark.parametrize("harm", [evict, retype])
def test_a_damaged_spill_is_missed(harm, server, keys):
    now = time.time()
    for _ in range(70_000):
        histostore.record("victim", 0.1, at=now)
    assert histostore.flush(30)
    harm(server.client, keys.spill(block_key(keys, now)))
    assert "victim" in executions()[1]


@pytest.mark.parametrize("harm", [evict, retype])
def test_a_damaged_index_hides_a_series_until_it_runs_again(harm, server, keys):
    record_both(time.time())
    harm(server.client, keys.index(JOBS, VICTIM.shard))
    counts, warnings = executions()
    assert "victim" not in counts and warnings
    record_both(time.time())
    assert executions()[0] == {"victim": 2, "bystander": 2}


def test_a_newer_format_in_the_state_is_named(server, keys):
    record_both(time.time())
    server.client.hset(keys.state(VICTIM.shard), "format", 2)
    assert "newer format" in executions()[1]


@pytest.mark.parametrize("harm", [evict, retype, scribble])
def test_no_key_can_block_a_batch_or_break_a_page(harm, server, configure, namespace):
    configure(url=server.url, insights=True, release="v1")
    record_both(time.time())
    browser = create_app(authorize=lambda: True).test_client()
    for number, key in enumerate(sorted(server.client.keys())):
        harm(server.client, key)
        for path in ("/", "/job?job_class=victim", "/deploys", "/fleet", "/metrics"):
            assert browser.get(path).status_code == 200, (key, path)
        before = executions()[0].get("victim", 0)
        record_both(time.time())
        assert executions()[0]["victim"] > before, key
        histostore.mark_deploy(f"after {number}")
        assert histostore.Metrics().deploys().deploys[-1].label == f"after {number}"
