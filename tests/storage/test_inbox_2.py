"""What the second inbox holds is folded whole. Never change these bytes or figures.

They are spelled out and not dumped, since rows with old dates would expire as they are folded.
"""

import json
import struct
import time
import zlib

import pytest

import histostore
from histostore.storage.schema.schedules import SCHEDULE_RUNS, ScheduledRun
from histostore.storage.schema.tables import Table

# Both classes are in the tag "dt", in this order.
FIRST, SECOND = "App::Job {x} Отчёт 📨", "billing.Send11"
SERIES, ERROR = [SECOND, "mail"], ["KeyError", "app.py", "run from OSError"]
PLACE = "app.py\n7\nsend\napp.py\n3\nrun\nsmtplib\n1f2e"
DECLARED = json.loads("""{
    "code": "zz", "names": ["job_class", "queue"], "totals": true, "attachments": [],
    "fields": [{"name": "runs", "bits": 16, "signed": false, "merge": "sum", "edge": null,
                "span_seconds": 0, "units_per_second": 1}],
    "tiers": [{"code": "m", "step_seconds": 60, "setting": "retention", "steps_per_block": 120}],
    "parent": "j", "most_per_parent": 0}""")


@pytest.fixture
def minute():
    return int(time.time() // 60 * 60) - 120


@pytest.fixture
def folded(server, configure, monkeypatch, minute):
    """A reader finishes a fold that was left half done, and then folds a second batch."""
    serial, at = int(time.time() - 100) * 10**6, f"{minute * 1000:012x}"
    facts = b'["id-8", "host", null, 3, [["app.py", 3, "run"]], true, "acme"]'
    example = at + zlib.compress(facts).hex()
    slowest = f"0000000493e0{minute % 3600 << 4 | 8:04x}aabbcc04" + b"acmeid-7".hex()
    failed = [minute * 1000, 5000, "failure", "id-8", "host", "KeyError", "acme"]
    first = ["j", [FIRST, "mail"], minute, [0], [1]]
    second = [
        ["j", SERIES, minute, [7, 26, 28, 29], [1, 2, 300_000, 300_000]],
        ["j", SERIES, minute, [38, 39, 40], [slowest, at, at]],
        ["je", [*SERIES, *ERROR], minute, [0, 1, 4], [2, 9000, example]],
        ["ji", [*SERIES, *ERROR, "3"], minute, [0], [2]],
        ["jl", [*SERIES, "shop.mail", "app.py", "send"], minute, [0, 4], [1, example]],
        ["jx", SERIES, minute, [0], [2]],
        ["jn", SERIES, minute, [0, 1], [100_000, 4000]],
        ["jt", SERIES, minute, [2], [{"acme": [3, 2, 0, 300_000, 2, 0, 300_000]}]],
        ["jp", SERIES, minute, [2], [{PLACE: [4, 800, 800]}]],
        ["jr", SERIES, minute, [1], [[failed]]],
    ]
    later = [
        first,
        ["jt", SERIES, minute, [2], [{"acme": [1, 0, 1, 0, 0, 1, 0]}]],
        ["b", ["mail"], minute, [0], [43]],
        ["bl", ["mail"], minute, [0, 1], [(minute % 3600 << 40) + 41, 9]],
        ["zz", SERIES, minute, [0], [6]],
    ]
    run = json.dumps([minute - 2, 0.5, "id-9", "success", 2, False, True, SECOND])
    event = [["sr", 0, 34_560_000, 100], minute, run, "nightly"]
    documents = (
        [[1, 28_800, 259_200, 1_296_000, 5000], [[first, *second], []], "pod-1"],
        [[0, 28_800, 259_200, 2_592_000, 4000], [later, [event], DECLARED], "pod-2"],
    )
    stamps = b"aa 0000000001 %d 11 5000000 ", b"bb 0000000007 %d 6 5000000 "
    entries = [
        stamp % (serial // 10**6) + zlib.compress(json.dumps(document).encode())
        for stamp, document in zip(stamps, documents, strict=True)
    ]
    # The first batch has a serial, and has come again. The second has only just arrived.
    again = entries[0].replace(b" 5000000 ", b" 0 ")
    client, inbox, hour = server.client, "histostore:{qp}:inbox:2", serial // 3_600_000_000
    client.zadd(inbox, {entries[0]: serial, again: 0, entries[1]: 0, "end": "+inf"})
    client.zadd(inbox, {"begun": 2**52 + serial})
    client.zadd(f"{inbox}:guards", {"aa": (hour << 32) + 1, "bb": (hour << 32) + 6})
    state = serial - 1, serial, 11, 5_000_000, 5_000_000, 0
    client.set(f"{inbox}:state", struct.pack(">6q", *state))
    # The cursor says that the first class's row of the first batch has been added.
    client.hset("histostore:{dt}:state", "folded:2", f"0 {serial} 1")

    monkeypatch.setattr(Table, "by_code", dict(Table.by_code))
    configure(url=server.url, namespace="histostore")
    metrics = histostore.Metrics()
    assert metrics.jobs().warnings == () and client.zrange(inbox, 0, -1) == [b"end"]
    return metrics


def test_runs(folded, minute):
    job = folded.job(SECOND)
    assert (folded.job(FIRST).executions, job.successes, job.failures) == (1, 1, 2)
    assert (job.expected_failures, job.logged_errors, job.nested_seconds) == (2, 1, 0.104)
    [slowest] = job.slowest
    assert (slowest.job_id, slowest.tenant, slowest.at.timestamp()) == ("id-7", "acme", minute)
    [run] = folded.runs(job_id="id-8").runs
    assert (run.seconds, run.worker, run.error_type) == (0.005, "host", "KeyError")


def test_errors(folded):
    raised, logged = folded.errors().errors
    assert (raised.title, raised.count, raised.expected) == ("KeyError from OSError", 2, True)
    assert [(each.line, each.count) for each in raised.lines] == [(3, 2)]
    assert (logged.title, logged.count, logged.example.tenant) == ("Logged by shop.mail", 1, "acme")


def test_tenants_and_places(folded):
    [own] = folded.tenants().tenants
    assert (own.tenant, own.executions, own.failures, own.retries) == ("acme", 4, 2, 1)
    profile = folded.profile(SECOND)
    [place] = profile.places
    assert (profile.samples, place.where, place.via.line) == (4, "app.py:7, inside smtplib", 3)


def test_queues_and_schedules(folded, minute):
    [queue] = folded.backlog().queues
    assert (queue.points[0].depth, queue.last_depth, queue.points[0].slots) == (42, 40, 8)
    [event] = folded._store.snapshot().latest_events(SCHEDULE_RUNS, ["nightly"], 9)["nightly"]
    assert ScheduledRun.from_event(*event)[:5] == (minute - 2, 0.5, "id-9", "success", 2)


def test_the_writers_settings_and_a_declared_table(folded):
    snapshot = folded._store.snapshot()
    assert {each.host for each in snapshot.state.in_force} == {"pod-1", "pod-2"}
    assert (snapshot.settings.history_retention, snapshot.settings.max_series) == (2_592_000, 5000)
    assert snapshot.totals(Table.by_code["zz"]) == [(tuple(SERIES), {"runs": 6})]
