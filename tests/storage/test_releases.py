"""A deploy is marked when the fleet's release changes, and only then."""

import time
from dataclasses import replace

import pytest

import histostore
from histostore import settings
from histostore.storage.connection import Connection
from histostore.storage.schema.keys import Keys
from histostore.storage.write.marks import ReleaseReporter
from tests.support.waiting import wait_until


@pytest.fixture
def connection(metrics):
    connection = Connection(settings.current())
    yield connection
    connection.close()


@pytest.fixture
def start(connection):
    def start_worker(release, flush_interval=60, **options):
        time.sleep(0.002)  # Marks are kept to the millisecond.
        chosen = replace(settings.current(), release=release, flush_interval=flush_interval)
        worker = ReleaseReporter(chosen, connection, **options)
        worker.report()
        return worker

    return start_worker


def labels(metrics):
    return [deploy.label for deploy in metrics.deploys().deploys]


def test_a_quick_rollback_is_marked(start, metrics):
    for release in ("v1", "v2", "v1"):
        start(release).leave()
    assert labels(metrics) == ["v1", "v2", "v1"]


def test_a_restart_after_a_long_pause_is_no_deploy(start, metrics, connection, namespace):
    start("v1").leave()
    time.sleep(0.002)  # Two marks in one millisecond have no order.
    histostore.mark_deploy("a migration")
    connection.client.delete(Keys(namespace).release("v1"))
    start("v1")
    assert labels(metrics) == ["v1", "a migration"]


def test_a_roll_out_with_overlap_and_restarts_is_one_mark(start, metrics):
    old = start("v1")
    canary = start("v2")
    old.leave()
    start("v1")
    canary.leave()
    start("v1")
    start("v2")
    assert labels(metrics) == ["v1", "v2"]


@pytest.mark.parametrize("orderly", [True, False])
def test_a_withdrawn_canary_marks_the_old_release_when_it_left(start, metrics, orderly):
    old = start("v1", flush_interval=0.01)
    canary = start("v2", flush_interval=0.01)
    if orderly:
        canary.leave()
    left_at = time.time()
    wait_until(lambda: old.report() or len(labels(metrics)) == 3, "the rollback")
    marks = metrics.deploys().deploys
    assert [mark.label for mark in marks] == ["v1", "v2", "v1"]
    assert marks[-1].at.timestamp() <= left_at + 0.006


def test_a_release_that_the_pipeline_marked_is_not_marked_again(start, metrics):
    histostore.mark_deploy("v1", at=time.time() - 300)
    start("v1")
    assert labels(metrics) == ["v1"]


def test_a_forked_child_and_a_release_that_older_workers_run_mark_nothing(
    start, metrics, connection, namespace
):
    connection.client.set(Keys(namespace).release("v1"), 1, ex=600)
    start("v1")
    start("v0", is_new=False)
    assert labels(metrics) == []


def test_a_release_stays_known_between_the_reports_of_a_slow_worker(start, connection, namespace):
    start("v1", flush_interval=300)
    assert connection.client.ttl(Keys(namespace).release("v1")) > 12 * 300


def test_a_worker_whose_clock_is_ahead_marks_the_present(start, metrics, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda ahead=time.time() + 3600: ahead)  # noqa: B008
        start("v1")
    assert labels(metrics) == ["v1"]


def test_damaged_keys_are_replaced(start, metrics, connection, namespace):
    for suffix in ("release", "workers"):
        connection.client.hset(f"{Keys(namespace).deploys}:{suffix}", "wrong", "type")
    for release in ("v1", "v2", "v1"):
        start(release).leave()
    assert labels(metrics) == ["v1", "v2", "v1"]
