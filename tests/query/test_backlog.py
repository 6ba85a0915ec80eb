"""Arrivals and the slots that they need, from depths and finished runs."""

import time
from types import SimpleNamespace

import pytest

import histostore
from benchmarks.simulation.fleet import put_worker
from histostore.process.runtime import runtime
from histostore.storage.schema import live


def put_minutes(depths, runs, end=None):
    """The first depth is that before the first minute. Each run takes 3 s, and a third fail."""
    start = ((end or time.time()) // 60 - len(depths)) * 60
    for minute, depth in enumerate(depths):
        for second, waiting in ((5, live.Waiting(depth + 500)), (55, live.Waiting(depth))):
            at = start + 60 * minute + second
            row = live.backlog_row(waiting, live.QueueLoad())
            runtime().add_row(live.BACKLOG, ("mail",), at, row)
            runtime().add_row(live.LEVELS, ("mail",), at, live.level_row(waiting, 4, at))
        for run in range(runs if minute else 0):
            outcome = "success" if run % 3 else "failure"
            histostore.record("send", 3, queue="mail", outcome=outcome, at=at)
    assert histostore.flush(timeout=60)


@pytest.mark.parametrize(
    ("depths", "runs", "arrived", "needed", "drain_seconds"),
    [
        ([0, 0, 0], 30, 30, 1.5, None),
        ([0, 60, 120], 60, 120, 6, None),
        ([400, 360, 320], 60, 20, 1, 480),
        ([0, 10, 20], 0, 10, None, None),
    ],
)
def test_slots_needed_follow_arrivals(metrics, depths, runs, arrived, needed, drain_seconds):
    put_minutes(depths, runs)

    [queue] = metrics.backlog(period="10m").queues
    first, *later = [(p.arrived, p.finished, p.slots, p.slots_needed) for p in queue.points]
    assert (first, later) == ((None, 0, 4, None), [(arrived, runs, 4, needed)] * 2)
    assert (queue.arrived_per_minute, queue.slots_needed) == (arrived, needed)
    assert queue.drain_seconds == drain_seconds


def test_the_rates_are_those_of_the_last_five_minutes(metrics):
    put_minutes([0, 600, *[1200] * 9], 60)

    [queue] = metrics.backlog(period="1h").queues
    assert (queue.points[1].arrived, queue.arrived_per_minute, queue.slots_needed) == (660, 60, 3)


def test_metrics_has_the_slots_needed_only_while_the_queue_is_measured(metrics):
    gauge = b'histostore_queue_slots_needed{queue="mail"}'
    put_minutes([0, 60, 120], 60)
    assert gauge not in metrics.prometheus()
    histostore.record_queue("mail", 120)
    assert histostore.flush(timeout=60)
    assert gauge in metrics.prometheus()


@pytest.mark.parametrize("is_running", [True, False])
def test_a_long_run_needs_its_slot_in_each_step_that_it_lasts(metrics, is_running):
    now = time.time() // 60 * 60 - 30
    store = metrics._store
    store.now = store.live.now = lambda: now
    player = SimpleNamespace(store=store, keys=metrics._take().keys)
    put_worker(player, "other", "video", now, [("encode", 900)])
    put_worker(player, "pod", "mail", now, [("send", 510)] * 3 * is_running)
    for seconds in [] if is_running else [510] * 3:
        histostore.record("send", seconds, queue="mail", at=now - 15)
    put_minutes([0] * 12, 0, now)

    [queue] = metrics.backlog(period="1h").queues
    # A row tells only in which step its runs ended, so these are taken to end at its middle.
    needed = [0, 0, 0 if is_running else 0.75, *[3] * 8]
    assert [each.slots_needed for each in queue.points[1:]] == needed
    assert queue.slots_needed == 3


def test_one_long_run_among_short_ones_of_its_class_is_no_burst_of_work(metrics):
    end = time.time() // 60 * 60
    for seconds in [600] + [0.6] * 100:
        histostore.record("send", seconds, queue="mail", at=end - 30)
    put_minutes([0] * 4, 0, end)

    [queue] = metrics.backlog(period="1h").queues
    assert [each.slots_needed for each in queue.points[1:]] == [1, 1, 1.5]
