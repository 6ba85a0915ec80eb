"""A long overview is read from ten-minute rows, and must equal the sum of its minutes."""

import random
import time

import pytest

import histostore
from histostore.storage.read import snapshot
from histostore.storage.schema.keys import Keys, series_id
from histostore.storage.schema.tables import JOBS, MINUTES, TEN_MINUTES
from tests.webui.scenes import flush, raised


def test_every_window_gives_what_its_minutes_give(metrics, monkeypatch):
    chance, now = random.Random(0), time.time()
    for _ in range(3000):
        outcome = chance.choice(("success", "success", "success", "failure", "retry", "skipped"))
        histostore.record(
            f"job{chance.randrange(5)}",
            chance.choice((0.001, 0.3, 400)) * chance.uniform(1, 2),
            queue=chance.choice("ab"),
            outcome=outcome,
            wait_seconds=chance.random(),
            error=raised(KeyError) if outcome == "failure" else None,
            at=now - chance.uniform(-1200, 7 * 3600),
        )
    for _ in range(70_000):
        histostore.record("job0", 0.3, at=now - 7200)
    flush()

    def reports():
        ends = [now - 60 * back for back in (*range(11), 125)]
        windows = [{"period": f"{240 + n}m", "end": end} for end in ends for n in (0, 3)]
        return [(metrics.jobs(**each), metrics.queues(**each)) for each in windows]

    summed = reports()
    monkeypatch.setattr(snapshot, "_SUMMED_FROM_MINUTES", 10_000)
    assert summed == reports()
    assert all(len(jobs.jobs) == 5 and not jobs.warnings for jobs, _ in summed)


@pytest.mark.parametrize(("tier", "runs_left"), [(TEN_MINUTES, None), (MINUTES, 1)])
def test_an_evicted_block_of_either_tier_is_missed(tier, runs_left, server, configure, namespace):
    configure(url=server.url)
    # The window begins in the middle of ten minutes, early in a block.
    start = int(time.time() - 4 * 3600) // 7200 * 7200 + 300
    for at in (start - 60, start, start + 1200):
        histostore.record("job", 1, at=at)
    flush()
    metrics, window = histostore.Metrics(), {"period": "200m", "end": start + 200 * 60}
    assert metrics.jobs(**window).jobs[0].executions == 2

    series = series_id(("job", "default"))
    server.client.delete(Keys(namespace).block(JOBS, tier, series, start // tier.block_seconds))
    report = metrics.jobs(**window)
    assert next((job.executions for job in report.jobs), None) == runs_left
    assert "evicted" in report.warnings[0]
