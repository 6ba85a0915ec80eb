import json
import time
from collections import defaultdict

import numpy as np
import pytest
from click.testing import CliRunner

import histostore
from histostore.cli.main import commands
from histostore.detect.problems.tenants import tenant_sentence
from histostore.journal.records import details_of
from histostore.process.runtime import runtime
from histostore.storage.connection import Connection
from histostore.storage.schema.tenants import TENANTS, tally
from histostore.storage.write.batches import Row
from histostore.storage.write.fold import Fold
from histostore.storage.write.tallies import StoredTallies
from tests.storage.support import client, write
from tests.support.waiting import wait_until
from webui import create_app

HOUR, DAY = 3600, 86_400


def hour(ago):
    return int(time.time() // HOUR - ago) * HOUR


def row(runs, at, name="job"):
    return Row(TENANTS, (name, "default"), at, tally(runs))


def figures(report):
    return {
        t.tenant: (t.executions, t.failures, t.retries, t.total_seconds) for t in report.tenants
    }


def test_tenants_are_listed_by_time_everywhere_but_in_prometheus(metrics):
    for _ in range(3):
        histostore.record("export", 2, tenant="<b>acme")
    histostore.record("export", 9, tenant=7, queue="slow")
    histostore.record("export", 5, tenant="<b>acme", outcome="failure")
    histostore.record("export", 5, tenant=7, outcome="retry")
    histostore.record("export", 100)
    histostore.record("mail", 1, tenant=7)
    assert histostore.flush(timeout=60)

    own = figures(metrics.tenants("export"))
    assert [*own.items()] == [("7", (2, 0, 1, 9)), ("<b>acme", (4, 1, 0, 6))]
    assert figures(metrics.tenants())["7"] == (3, 0, 1, 10)
    assert figures(metrics.tenants(queue="slow")) == {"7": (1, 0, 0, 9)}
    assert b"acme" not in metrics.prometheus()
    web = create_app(authorize=lambda: True).test_client()
    assert web.get("/api/tenants?job_class=export").json["tenants"][0]["tenant"] == "7"


def test_runs_without_a_tenant_store_nothing_for_it(metrics, namespace):
    histostore.record("export", 1)
    assert histostore.flush(timeout=60)
    assert metrics.tenants().tenants == ()
    assert not [key for key in client().scan_iter(f"{namespace}:*") if b"tenants" in key]


def test_the_heaviest_of_100_000_are_within_a_tenth_and_the_totals_are_exact(metrics):
    """The failing tenants are others than the busy ones, and two become heavy only late."""
    random, start = np.random.default_rng(30), hour(2)
    shares = np.cumsum(1 / np.arange(1, 100_001) ** 1.05)
    truth = defaultdict(lambda: np.zeros(4))
    for minute in range(60):
        rows = []
        for _ in range(50):
            ranks = np.searchsorted(shares, random.random(44) * shares[-1]).tolist()
            runs = [(f"t{n}", "success", round(random.lognormal(), 3)) for n in ranks[:40]]
            runs += [(f"t{99_999 - n}", "failure", 1) for n in ranks[40:]]
            runs += [("late", "success", 12), ("broken", "failure", 1)] * (minute >= 50)
            for tenant, outcome, seconds in runs:
                truth[tenant] += (1, 0, 0, seconds) if outcome == "success" else (1, 1, 0, 0)
            rows.append(row(runs, start + 60 * minute))
        write(rows)
    whole = sum(truth.values())
    heavy = [(t, n) for t, own in truth.items() for n in (1, 3) if own[n] >= 0.02 * whole[n]]
    assert {"late", "broken", "t0", "t99999"} <= dict(heavy).keys()

    for _ in ("while the hour is the latest", "and once it is over"):
        found = figures(metrics.tenants("job", start=start, period="1h"))
        assert np.sum([*found.values()], axis=0) == pytest.approx(whole, rel=1e-9)
        for tenant, n in heavy:
            assert 0.9 * truth[tenant][n] <= found[tenant][n] <= truth[tenant][n] + 1e-6
        write([row([("next", "success", 1)], hour(1))])
    assert len(found) < 25


def test_late_runs_join_their_hour_and_old_hours_their_day(metrics):
    day = hour(5 * 24) // DAY * DAY
    for at in (hour(2), day, hour(0), hour(2), day + 5 * HOUR):
        write([row([("acme", "success", 1)], at)])
    assert figures(metrics.tenants(start=hour(2), period="1h")) == {"acme": (2, 0, 0, 2)}
    old = metrics.tenants(start=day, period="1h")
    assert (figures(old), old.end.timestamp()) == ({"acme": (2, 0, 0, 2)}, day + DAY)
    assert "per day" in old.notes[0]
    assert figures(metrics.tenants(period="7d")) == {"acme": (5, 0, 0, 5)}


def test_one_failure_keeps_a_tenant_listed_for_a_day_and_two_for_longer(metrics):
    runs = [(f"t{n}", "failure", 1) for n in [0, *range(30)]]
    write([row(runs, hour(ago)) for ago in (30, 2, 0)])
    recent, old = (figures(metrics.tenants(start=hour(ago), period="1h")) for ago in (2, 30))
    assert (len(recent), old) == (30, {"t0": (2, 2, 0, 0), "(other)": (29, 29, 0, 0)})


def test_a_fold_that_another_overtakes_counts_nothing_twice(metrics, monkeypatch):
    """The other pauses after one of three calls, and makes its second between this one's reads."""
    read, fetch, made = StoredTallies.read, Connection.fetch, []

    def stop_before_applying(self, commands):
        commands = list(commands)
        calls = [each for each in commands if any("jt" in str(part)[:8] for part in each[3:])]
        if calls and not made:
            fetch(self, calls[:1])
            made.extend(calls[1:])
            return [None] * len(commands)
        return fetch(self, commands)

    def read_after_the_other(self, connection, *arguments):
        if len(made) > 1:
            fetch(connection, made[:1])
            del made[1:]
            overtaken.append(True)
        read(self, connection, *arguments)

    overtaken = []
    with monkeypatch.context() as patch:
        patch.setattr(Fold, "run", lambda *_: None)
        write([row([("acme", "success", 1)], hour(4) + 60 * n) for n in range(170)], fold=False)
    monkeypatch.setattr(Connection, "fetch", stop_before_applying)
    monkeypatch.setattr(StoredTallies, "read", read_after_the_other)
    wait_until(
        lambda: sum(t.executions for t in metrics.tenants(period="8h").tenants) >= 170, "all"
    )
    assert overtaken
    assert figures(metrics.tenants(period="8h")) == {"acme": (170, 0, 0, 170)}


def test_a_damaged_tally_is_reported_and_then_replaced(metrics, namespace):
    write([row([("acme", "success", 1)], hour(0))])
    [key] = client().scan_iter(f"{namespace}:*:tenants:*")
    client().hset(key, 0, json.dumps("no tally"))
    assert "tenants of job are missing" in metrics.tenants().warnings[0]
    write([row([("acme", "success", 1)], hour(0))])
    assert figures(metrics.tenants()) == {"acme": (1, 0, 0, 1)}


@pytest.mark.parametrize("has_past", [True, False])
@pytest.mark.parametrize("kind", ["slow", "failing"])
@pytest.mark.parametrize(("troubled", "blamed"), [({3}, "t3"), (range(10), None)])
def test_a_tenant_is_blamed_only_if_the_others_are_well(metrics, has_past, kind, troubled, blamed):
    """The first tenant always has half of the runs."""
    for at, is_now in [(hour(2), False)] * has_past + [(time.time(), True)]:
        for tenant in [*range(10), *[0] * 8] * 10:
            is_bad = is_now and tenant in troubled
            outcome = "failure" if is_bad and kind == "failing" else "success"
            histostore.record(
                "job", 60 if is_bad else 1, outcome=outcome, tenant=f"t{tenant}", at=at
            )
    assert histostore.flush(timeout=60)
    sentence = tenant_sentence(metrics._take(), kind, "job", at)
    assert (sentence and sentence.split()[1]) == blamed


def test_a_failing_problem_names_the_tenant(metrics):
    now = time.time()
    for second in range(0, 7200, 2):
        tenant = second // 2 % 4
        outcome = "failure" if tenant == 1 and second < 900 else "success"
        histostore.record("hook", 1, outcome=outcome, tenant=f"t{tenant}", at=now - second)
    assert histostore.flush(timeout=60)
    [problem] = metrics.problems().problems
    assert "; tenant t1 has 100% of its errors since" in problem.text


def test_one_failure_does_not_blame_a_tenant_for_the_errors_that_all_log(metrics):
    now, own = time.time(), runtime()
    logged = own.describe("hook", "failure", OSError())
    for second in range(0, 7200, 2):
        details = details_of(tenant=f"t{second // 2 % 4}", error=logged if second < 900 else None)
        own.add_run("hook", "default", "success", 0, 1, now - second, details)
    histostore.record("hook", 1, outcome="failure", tenant="t1", at=now)
    assert histostore.flush(timeout=60)
    [problem] = metrics.problems().problems
    assert "log" in problem.text and "tenant" not in problem.text


def test_now_names_the_tenant_of_a_running_job(metrics_with):
    metrics_with(flush_interval=0.2)
    with histostore.track("export", tenant="acme"):
        wait_until(
            lambda: "export for acme" in CliRunner().invoke(commands, "now").output,
            "the running job",
        )
