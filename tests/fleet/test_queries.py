import time

import pytest

import histostore
from histostore.process.runtime import runtime
from histostore.query.fleet import latest_usage
from histostore.storage.schema.fleet_tables import (
    CRASH_EVENTS,
    FLEET,
    SAMPLE_EVENTS,
    RestartEvent,
    Sample,
    Usage,
    usage_rows,
)
from histostore.storage.schema.tables import Event
from tests.support.waiting import wait_until

GB = 1 << 30
HOST = Usage(memory_bytes=GB, cpu_cores=2, supervisor_memory_bytes=GB // 8, workers=4)


@pytest.fixture
def past():
    """The start of a ten-minute step about half an hour ago."""
    return int(time.time() - 1800) // 600 * 600


def book(start, end, usage=HOST, supervisor="pool"):
    for at, row in usage_rows(start, end, usage):
        runtime().add_row(FLEET, (supervisor,), at, row)


def report_until(reporter, start, end, supervisor="pool", **options):
    book(start, end, supervisor=supervisor)
    options = {"valid_until": time.time() + 60, **options}
    runtime().add_item(Sample(reporter, supervisor, start, end, HOST, **options).to_event())


def restart(at, reason, *running, supervisor="pool"):
    event = RestartEvent(
        at=at, supervisor=supervisor, queue_group="mail", reason=reason, running=running
    )
    for table, names, row in event.rows():
        runtime().add_row(table, names, at, row)
    runtime().add_item(event.to_event())


def figures(stored):
    return [(point.memory_bytes / GB, point.cpu_cores) for point in stored.points()]


def test_hosts_and_supervisors_add_up_and_are_shown_by_name(stored, past):
    for supervisor in ("web", "web", "batch"):
        book(past, past + 60, supervisor=supervisor)
    assert figures(stored) == [(3, 6)]

    document = stored.metrics.fleet(period="119s", end=past + 119).to_dict()
    assert [each["supervisor"] for each in document["supervisors"]] == ["batch", "web"]
    assert document["supervisors"][1]["points"][0] == {
        "at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(past)),
        "memory_bytes": 2 * GB,
        "cpu_cores": 4,
        "supervisor_memory_bytes": GB // 4,
        "workers": 8,
    }


def test_a_step_without_a_sample_is_a_gap(stored, past):
    book(past + 50, past + 60)
    book(past + 120, past + 125)
    assert histostore.flush(30)
    points = stored.metrics.fleet(period="239s", end=past + 239).points
    assert [point.memory_bytes for point in points] == [GB, None, GB, None]
    assert [point.cpu_cores for point in points] == [2, None, 2, None]


@pytest.mark.parametrize("successor", ["pool", "renamed"])
def test_a_rolling_replacement_of_hosts_does_not_double_the_total(stored, past, successor):
    book(past, past + 85)
    book(past + 85, past + 180, supervisor=successor)
    assert figures(stored) == [(1, 2)] * 3


def test_memory_is_the_mean_held_during_the_step(stored, past):
    book(past, past + 60)
    book(past + 45, past + 60)
    assert figures(stored) == [(1.25, 2.5)]


def test_a_day_comes_in_the_steps_of_the_job_charts(stored, past):
    book(past, past + 120)
    book(past + 300, past + 420, Usage(memory_bytes=3 * GB))
    restart(past + 599, "memory")
    assert histostore.flush(30)

    end = time.time()
    fleet, restarts = stored.metrics.fleet(end=end), stored.metrics.restarts(end=end)
    jobs = stored.metrics.series(period="24h", end=end)
    assert {(r.start, r.end, r.step_seconds) for r in (fleet, restarts)} == {
        (jobs.start, jobs.end, 600)
    }
    assert [p.at for p in fleet.points] == [p.at for p in restarts.points]
    assert [(p.at.timestamp(), p.memory_bytes) for p in fleet.points if p.memory_bytes] == [
        (past, 2 * GB)
    ]
    assert [p.at.timestamp() for p in restarts.points if p.memory] == [past]


def test_a_fleet_too_large_for_the_counters_is_still_exact(stored, past):
    for _ in range(3):
        book(past, past + 60, Usage(memory_bytes=4096 * GB, cpu_cores=10_000, workers=50_000))
        assert histostore.flush(30)
    assert figures(stored) == [(3 * 4096, 30_000)]


@pytest.mark.parametrize("slow_supervisor", ["pool", "other"])
def test_the_newest_step_does_not_dip_while_a_host_has_yet_to_report(stored, slow_supervisor):
    now = time.time()
    report_until("prompt", now - 100, now)
    report_until("slow", now - 100, now - 45, slow_supervisor)
    assert set(figures(stored)) == {(2, 4)}


def test_a_row_that_arrives_before_its_sample_makes_no_spike(stored):
    now = time.time()
    report_until("prompt", now - 100, now)
    report_until("slow", now - 100, now - 45)
    book(now - 45, now)
    assert set(figures(stored)) == {(2, 4)}


@pytest.mark.parametrize("is_last", [True, False], ids=["stopped", "silent"])
def test_a_host_that_has_gone_is_not_carried_forward(stored, is_last):
    now = time.time()
    report_until("staying", now - 200, now)
    valid_until = now + 60 if is_last else now - 1
    report_until("gone", now - 200, now - 70, is_last=is_last, valid_until=valid_until)

    assert figures(stored)[0] == (2, 4)
    assert figures(stored)[-1] == (1, 2)
    assert [usage.memory_bytes for usage in latest_usage(stored.metrics._store.snapshot())] == [GB]


def test_real_reporters_on_two_hosts_add_up_in_the_unfinished_step(start_supervisor, stored):
    hosts = [start_supervisor(HISTOSTORE_SAMPLE_INTERVAL=interval) for interval in ("0.1", "60")]
    for host in hosts:
        host.spawn_ready()
        host.run_here("from histostore.fleet import Reporter; Reporter('pool').start()")
    # The second host sends one early sample and then nothing for a minute.
    wait_until(lambda: (points := stored.points()) and points[-1].workers > 1.8, "both hosts")
    assert stored.points()[-1].workers <= 2


def test_restarts_are_counted_by_supervisor_reason_and_step(stored, past):
    restart(past + 1, "memory")
    restart(past + 1, "memory")
    restart(past + 61, "crashed", "resize", supervisor="images")
    restart(past + 62, "timeout", "slow")
    restart(past + 120, "max_jobs")
    assert histostore.flush(30)

    document = stored.metrics.restarts(period="119s", end=past + 119).to_dict()
    assert [tuple(each.values()) for each in document["counts"]] == [
        ("pool", "mail", "memory", 2),
        ("images", "mail", "crashed", 1),
        ("pool", "mail", "timeout", 1),
    ]
    assert [(p["memory"], p["crashed"], p["timeout"]) for p in document["points"]] == [
        (2, 0, 0),
        (0, 1, 1),
    ]
    assert [each["job_class"] for each in document["recent"]] == ["slow", "resize", None, None]
    assert document["killers"] == [{"job_class": "resize", "count": 1}]


def test_counts_stay_exact_past_the_list_and_recycling_hides_no_crash(stored, past):
    restart(past, "crashed", "rare")
    for number in range(500):
        restart(past + 1 + number / 10, "max_jobs")
    assert stored.reasons() == {"max_jobs": 500, "crashed": 1}
    assert len(stored.restarts().recent) == 51
    assert stored.restarts().recent[-1].job_class == "rare"

    for number in range(300):
        restart(past + 60 + number / 10, "crashed", "common")
    killers = [(each.job_class, each.count) for each in stored.restarts().killers]
    assert killers == [("common", 300), ("rare", 1)]


def test_damaged_events_are_left_out_with_a_warning(stored, past):
    restart(past, "crashed", "resize")
    runtime().add_item(Event(CRASH_EVENTS, past, "[1"))
    runtime().add_item(Event(SAMPLE_EVENTS, time.time() + 60, "7"))

    assert len(stored.restarts().recent) == 1
    assert "damaged" in stored.restarts().warnings[0]
    assert "damaged" in stored.metrics.fleet().warnings[0]


def test_an_empty_namespace_has_gaps_and_no_restarts(stored):
    fleet, restarts = stored.metrics.fleet(), stored.metrics.restarts()
    assert {point.memory_bytes for point in fleet.points} == {None}
    assert (fleet.supervisors, restarts.counts, restarts.recent) == ((), (), ())
    assert len(fleet.points) == len(restarts.points) == 145
