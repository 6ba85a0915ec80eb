"""Hour rows hold what finer rows do, and finer rows stand in where released workers wrote."""

import random
import time
from dataclasses import replace

import pytest

import histostore
from histostore.process.runtime import runtime
from histostore.storage.schema.fleet_tables import FLEET, RestartEvent, Usage, usage_rows
from histostore.storage.schema.live import BACKLOG, QueueLoad, Waiting, backlog_row
from tests.storage.support import age_statements, as_released_worker, job_row, runs, write
from tests.webui.scenes import flush, raised

HOUR, DAY = 3600, 86_400


@pytest.fixture(autouse=True)
def metrics(metrics_with):
    return metrics_with(insights=True)


def record_everything(start, seed):
    """Fill most of the three hours from `start`."""
    chance = random.Random(seed)
    for _ in range(300):
        outcome = chance.choice(("success", "success", "failure", "retry", "skipped"))
        histostore.record(
            f"job{chance.randrange(3)}",
            chance.choice((0.001, 0.3, 400)) * chance.uniform(1, 2),
            outcome=outcome,
            error=raised(KeyError) if outcome == "failure" else None,
            wait_seconds=chance.random(),
            cpu_seconds=0.001,
            peak_memory_bytes=chance.randrange(10**9),
            heap_growth_bytes=chance.randrange(-99, 99),
            at=start + chance.uniform(100, 3 * HOUR - 100),
        )
    for minute in (10, 20):  # together they overflow an hour's counter
        runtime().add_item(
            job_row("job0", start + 60 * minute, 40_000)._replace(values={5: 40_000})
        )
    for at, row in usage_rows(start + 930, start + 2 * HOUR + 75, Usage(2**30, 1.5, 2**20, 4)):
        runtime().add_row(FLEET, ("main",), at, row)
        waiting = Waiting(chance.randrange(100), None, chance.randrange(50))
        runtime().add_row(BACKLOG, ("default",), at, backlog_row(waiting, QueueLoad(1, 3, 4)))
    restart = RestartEvent(
        at=start + 700, supervisor="main", queue_group="a", reason="crashed", running=("job1",)
    )
    for table, names, row in restart.rows():
        runtime().add_row(table, names, restart.at, row)
    runtime().add_item(restart.to_event())
    flush()


def figures(metrics, shift=0, **window):
    """All that does not depend on the step, with instants moved by `shift` seconds."""
    restarts, [backlog] = metrics.restarts(**window), metrics.backlog(**window).queues
    jobs, fleet = metrics.jobs(**window), metrics.fleet(**window)
    assert jobs.warnings == fleet.warnings == restarts.warnings == ()
    return {
        "jobs": jobs.jobs,
        "queues": metrics.queues(**window).queues,
        "histogram": metrics.job("job0", **window).fine_histogram,
        "errors": [
            (e.job_class, e.count, e.first_at.timestamp() + shift, e.last_at.timestamp() + shift)
            for e in metrics.errors(**window).errors
        ],
        "backlog": [
            max(getattr(p, name) for p in backlog.points) for name in ("depth", "busy_share")
        ],
        "fleet": {replace(point, at=None) for point in fleet.points if point.workers},
        "restarts": (restarts.counts, restarts.killers, len(restarts.recent)),
    }


def test_two_weeks_later_the_figures_are_those_of_the_minutes(metrics):
    start = (time.time() // HOUR - 4) * HOUR
    for age in (0, 14 * DAY):
        record_everything(start - age, seed=1)
    then = {"period": "3h", "end": start + 3 * HOUR - 14 * DAY}
    assert metrics.jobs(**then).step_seconds == HOUR
    assert figures(metrics, 14 * DAY, **then) == figures(metrics, period="3h", end=start + 3 * HOUR)


@pytest.mark.parametrize("writers", ["released", "released new", "new released new"])
def test_hours_in_which_released_workers_wrote_are_whole(writers, metrics):
    start = (time.time() // HOUR - 4) * HOUR
    for seed, writer in enumerate(writers.split()):
        if writer == "released":
            with as_released_worker():
                record_everything(start, seed)
        else:
            record_everything(start, seed)
    assert figures(metrics, period="7d") == figures(metrics, period="8h")


def test_the_week_after_an_upgrade_joins_both_tiers(metrics):
    now = time.time()
    with as_released_worker(written_at=int(now - 2 * DAY)):
        write(job_row(at=now - hours * HOUR) for hours in range(48, 72))
    assert write(job_row(at=now - hours * HOUR) for hours in range(49)) == []
    report = metrics.job("job", period="7d")
    assert [step.executions for step in report.series] == [1] * 23 + [2] + [1] * 48
    assert report.warnings == () and "earlier release" in " ".join(report.notes)


def test_hour_rows_outlast_the_finer_rows_of_a_mixed_fleet(metrics):
    now = time.time()
    write(job_row(at=now - days * DAY) for days in (10, 5, 1))
    age_statements(10 * DAY)
    with as_released_worker():
        write([job_row(at=now - DAY)])
    assert [runs(period) for period in ("72h", "7d", "14d")] == [2, 3, 4]


def test_an_evicted_block_of_hours_is_missed(server, configure):
    configure(url=server.url)
    write([job_row()])
    server.client.delete(*server.client.keys("*:jh:*"))
    assert "evicted" in histostore.Metrics().jobs(period="7d").warnings[0]
