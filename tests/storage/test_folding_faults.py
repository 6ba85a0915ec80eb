"""A fold counts nothing twice when keys are evicted, and no entry can stop it."""

import contextlib
import itertools
import json
import time
import zlib

import pytest

import histostore
from histostore import settings
from histostore.storage.schema.keys import RELEASED_INBOX, SHARDS, Keys
from histostore.storage.schema.tables import (
    JOBS,
    RUN_TIERS,
    Attachment,
    Event,
    Field,
    Stream,
    Table,
)
from histostore.storage.write import batches, fold
from histostore.storage.write.batches import Batch, Row
from histostore.storage.write.writer import Call, Writer
from tests.storage.support import job_row, runs, write
from webui import create_app

STATED = [0, 28_800, 259_200, 1_296_000, 5000]


@pytest.fixture(autouse=True)
def keys(server, configure, namespace):
    configure(url=server.url)
    return Keys(namespace)


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("evicted", ["marks", "inbox state", "marks and inbox state", "batches"])
def test_a_key_that_is_evicted_during_a_fold_counts_nothing_twice(
    evicted, dies, server, keys, monkeypatch
):
    monkeypatch.setattr(batches, "_WEIGHT_PER_CALL", 1)
    monkeypatch.setattr(fold, "_CALLS_PER_ROUND_TRIP", 9)
    doomed = [*map(keys.state, SHARDS)] if "marks" in evicted else []
    doomed += [keys.inbox()[0]] * ("state" in evicted) + [keys.inbox()[1]] * (evicted == "batches")

    for evict_at in range(11):
        server.client.flushall()
        write((job_row(f"job{n}") for n in range(40)), fold=False)
        folder, round_trips = Writer(settings.current(), lambda damages: None), itertools.count()
        state, pipelined = folder.inbox.look(), folder.connection.pipelined

        def evicting(commands, at=evict_at, counter=round_trips, pipelined=pipelined):
            if next(counter) == at:
                server.client.delete(*doomed)
                if dies:
                    raise InterruptedError
            return pipelined(commands)

        folder.connection.pipelined = evicting
        with contextlib.suppress(InterruptedError):
            folder.inbox.fold(state)
        if server.client.exists(keys.inbox()[0]):
            server.client.setrange(keys.inbox()[0], 40, bytes(8))  # ends the lease
        write([job_row("next")])

        report = histostore.Metrics().jobs()
        assert {job.executions for job in report.jobs} == {1}, evict_at
        assert len(report.jobs) == 41 or report.warnings, evict_at


def entry(stated=STATED, row=None, event=None, declarations=()):
    minute = int(time.time() // 60 * 60)
    rows = [["j", ["good", "default"], minute, [0], [1]], *([row] if row else [])]
    document = [stated, [rows, [event] if event else [], *declarations], "host"]
    stamp = b"aa 0000000001 %d 2 0 " % minute
    return stamp + zlib.compress(json.dumps(document).replace('"NOW"', str(minute)).encode())


@pytest.mark.parametrize(
    "damaged",
    [
        {"stated": [0, None, 259_200, 1_296_000, 5000]},
        {"stated": [0, 28_800, float("inf"), 1_296_000, 5000]},
        {"stated": [0, 28_800]},
        {"row": ["j", ["a", "b"], "NOW", [0], [None]]},
        {"row": ["j", ["a", "b"], "NOW", [0], [10**30]]},
        {"row": ["j", ["a", "b"], "NOW", [0], [1.5]]},
        {"row": ["j", ["a", "b"], "NOW", [38], ["not hexadecimal"]]},
        {"row": ["j", ["a", "b"], "NOW", [99], [1]]},
        {"row": ["j", ["a"], "NOW", [0], [1]]},
        {"row": ["j", ["a", 7], "NOW", [0], [1]]},
        {"row": ["j", ["a", "\ud800"], "NOW", [0], [1]]},
        {"row": ["j", ["a", "b"], None, [0], [1]]},
        {"row": ["undeclared", [], "NOW", [0], [1]]},
        {"event": [["c", None, None], "NOW", "text"]},
        {"event": [["c", 5, "no_such_setting"], "NOW", "text"]},
        {"event": [["c", 5, None], float("nan"), "text"]},
        {"declarations": [{"code": "half"}]},
    ],
    ids=ascii,
)
def test_an_entry_that_cannot_be_folded_is_set_aside(damaged, server, keys):
    write([job_row()], fold=False)
    server.client.zadd(keys.inbox()[1], {(packed := entry(**damaged)): 0})
    write([job_row()], fold=False)

    report = histostore.Metrics().jobs()
    assert [(job.job_class, job.executions) for job in report.jobs] == [("job", 2)]
    [warning] = report.warnings
    assert "set aside" in warning and server.client.zrange(keys.inbox()[4], 0, -1) == [packed]
    assert create_app(authorize=lambda: True).test_client().get("/").status_code == 200


def test_the_same_entry_undamaged_is_folded(server, keys):
    server.client.zadd(keys.inbox()[1], {entry(): 0})
    assert runs() == 1


def test_a_released_workers_entry_with_a_null_retention_is_set_aside(server, keys):
    packed = entry(stated=[False, None, 259_200.0, 5000])
    server.client.zadd(keys.inbox(RELEASED_INBOX)[1], {packed: 0})
    assert "set aside" in histostore.Metrics().jobs().warnings[0]


def test_a_folder_stores_a_table_that_it_does_not_know(monkeypatch):
    def declare():
        example = Attachment("example", "zexample", "series")
        fields, names = (Field("runs", 16),), (*JOBS.names, "tenant")
        options = {"parent": JOBS, "most_per_parent": 2, "attachments": (example,)}
        return Table("zz", names, fields, RUN_TIERS, totals=True, **options)

    monkeypatch.setattr(Table, "by_code", dict(Table.by_code))
    parent, table = job_row(), declare()
    rows = [Row(table, (*parent.names, name), parent.at, {0: 2, 1: "00" * 7}) for name in "abcd"]
    write([parent, *rows], fold=False)
    del Table.by_code["zz"]

    report = histostore.Metrics().jobs()
    assert (report.jobs[0].executions, report.warnings) == (1, ())
    totals = histostore.Metrics()._store.snapshot().totals(declare())
    assert {names[2]: sums["runs"] for names, sums in totals} == {"a": 2, "b": 2, "(other)": 4}


def test_a_batch_that_a_released_worker_left_on_its_host_counts_once(server, keys):
    released_id, inbox = "ab" * 9, keys.inbox(RELEASED_INBOX)
    # Its first batch had arrived and was folded, though the worker never heard so.
    server.client.zadd(inbox[2], {released_id: (int(time.time() // 3600) << 32) + 1})
    calls = [Call(Batch([job_row(runs=10**n)], []), released_id, n, time.time()) for n in (1, 2)]
    writer = Writer(settings.current(), lambda damages: None)
    writer.send(calls, [], is_urgent=True)

    [packed, _] = server.client.zrangebyscore(inbox[1], 0, 0)
    stated, _ = json.loads(zlib.decompress(packed.split(b" ", 5)[5]))
    assert stated == [0, 28_800, 259_200, 5000]
    assert writer.catch_up() and runs() == 100


def test_a_named_stream_keeps_the_latest_of_each_name_and_caps_its_names():
    stream, now = Stream("zn", keep=3600, latest=3), int(time.time())
    write([], [Event(stream, now - age, f"run {age}", name) for age in range(5) for name in "ab"])
    snapshot = histostore.Metrics()._store.snapshot()
    assert snapshot.latest_events(stream, ["a", "none"], 9) == {
        "a": [(now - age, f"run {age}") for age in (2, 1, 0)],
        "none": [],
    }
    snapshot.connection.client.flushall()
    write([], [Event(stream, now, "run", f"name{n}") for n in range(200)], max_series=32)
    assert len(snapshot.event_names(stream)) == 32
    assert "max_series" in histostore.Metrics().jobs().warnings[0]
