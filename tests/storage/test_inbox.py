"""Flushes wait in the inbox until a worker or a reader folds them."""

import itertools
import time
from dataclasses import replace

import pytest

import histostore
from histostore import settings
from histostore.storage.schema.keys import Keys
from histostore.storage.schema.live import WorkerStatus
from histostore.storage.schema.tables import JOBS, MINUTES
from histostore.storage.write import batches, fold, inbox
from histostore.storage.write.batches import Row
from histostore.storage.write.live import LiveCommands
from histostore.storage.write.server_clock import ServerClock
from histostore.storage.write.writer import Writer
from tests.support.waiting import wait_until


@pytest.fixture
def keys(server, configure, namespace):
    configure(url=server.url, flush_interval="1h")
    return Keys(namespace)


def writer_with(**changes):
    return Writer(replace(settings.current(), **changes), lambda damages: None)


def leave(writer, classes=1, at=None):
    """Put one run of each class in the inbox, as a flush in the background does."""
    minute = int((at or time.time()) // 60 * 60)
    rows = [Row(JOBS, (f"job{n}", "default"), minute, {0: 1}) for n in range(classes)]
    calls = writer.seal(rows, [])
    writer.send(calls, [], is_urgent=False)
    return calls


def send_again(writer, calls):
    writer.send([replace(call, is_confirmed=False) for call in calls], [], is_urgent=True)


def in_rows():
    """Count without folding the inbox."""
    store = histostore.Metrics()._store
    store._inboxes = []
    unfolded = store.snapshot()
    rows = unfolded.read(JOBS, MINUTES, 0, time.time())
    return int(rows.column("bucket_0").sum())


def shown():
    report = histostore.Metrics().jobs()
    return sum(job.executions for job in report.jobs), " ".join(report.warnings)


@pytest.fixture
def folded(keys):
    """The first batch of a namespace is due at once. Later ones wait."""
    writer = writer_with()
    leave(writer)
    writer.fold_if_due()
    assert in_rows() == 1


def test_a_later_flush_with_its_status_runs_no_script_and_touches_no_row(
    server, folded, monkeypatch
):
    # On a busy machine, a slow reading of the server's clock would be repeated.
    monkeypatch.setattr("histostore.storage.write.server_clock._TOLERANCE_SECONDS", 600)
    writer, live = writer_with(), LiveCommands(settings.current())
    status = WorkerStatus("worker", "host", 7, ["q"], None, 9, 1, 0, {}, [], 0, {}, "id")
    leave(writer)
    server.client.config_resetstat()
    rows = [Row(JOBS, (f"job{n}", "q"), int(time.time() // 60 * 60), {0: 1}) for n in range(200)]
    writer.send(writer.seal(rows, []), [live.status(status, {}, 0, is_new=False)], is_urgent=False)
    writer.fold_if_due()
    used = {name.removeprefix("cmdstat_") for name in server.client.info("commandstats")}
    assert {name for name in used if "config" not in name} == {"zadd", "expire", "get", "set"}
    assert [worker.state for worker in histostore.Metrics().now().workers] == ["alive"]
    assert in_rows() == 1


def test_a_batch_that_comes_again_counts_once_wherever_the_first_has_got(server, keys, folded):
    writer = writer_with()
    for runs, progress in enumerate((lambda: None, writer.inbox.look, writer.catch_up), 2):
        calls = leave(writer)
        progress()
        send_again(writer, calls)
        assert writer.catch_up() and in_rows() == runs
    assert server.client.zcard(keys.inbox()[1]) == 1 and shown() == (4, "")


def test_a_second_copy_may_wait_for_longer_than_its_guard_lasts(server, keys, folded):
    writer = writer_with()
    calls = leave(writer)
    assert writer.catch_up()
    send_again(writer, calls)
    server.client.zincrby(keys.inbox()[2], -24 * 2**32, calls[0].writer_id)
    assert writer.catch_up() and shown() == (2, "")
    assert server.client.zscore(keys.inbox()[2], calls[0].writer_id) is None


def test_more_batches_than_one_call_admits_are_all_shown(folded):
    writers = [writer_with(flush_interval=0) for _ in range(3)]
    for writer in writers * 150:
        leave(writer)
    assert shown() == (451, "")


def test_a_batch_is_dated_when_it_was_sent_and_not_when_it_is_admitted(keys, monkeypatch):
    monkeypatch.setattr(ServerClock, "now", lambda clock: time.time() - 3600)
    leave(writer_with())
    last_run_at = histostore.Metrics().contents().last_run_at
    assert last_run_at.timestamp() == pytest.approx(time.time() - 3600, abs=120)


def test_a_confirmed_batch_that_redis_lost_is_reported_by_the_next(server, keys, folded):
    writer = writer_with(flush_interval=0)
    leave(writer)
    assert shown() == (2, "")
    leave(writer)
    server.client.zpopmin(keys.inbox()[1])  # as a failover would
    leave(writer)
    runs, warnings = shown()
    assert runs == 3 and "failover" in warnings


def test_flush_puts_the_runs_of_others_in_the_rows_too(folded):
    leave(writer_with(), 5)
    histostore.record("job", 0.001)
    assert histostore.flush(30)
    assert in_rows() == 7


def test_a_worker_with_nothing_more_to_send_comes_back_to_fold(server, folded, configure):
    configure(url=server.url, flush_interval=0.1)
    for runs in (2, 3):
        histostore.record("job", 0.001)
        wait_until(lambda: in_rows() == runs, "a fold")  # noqa: B023


def test_a_reader_folds_what_has_waited_for_the_shortest_interval(folded):
    leave(writer_with())
    assert shown() == (1, "")
    leave(writer_with(flush_interval=0.05))
    time.sleep(0.05)
    assert shown() == (3, "")


def test_many_rows_are_due_at_once(folded, monkeypatch):
    monkeypatch.setattr(inbox, "_DUE_ROWS", 10)
    writer = writer_with()
    for expected in (1, 1, 19):
        leave(writer, 6)
        writer.fold_if_due()
        assert in_rows() == expected
        writer.inbox.look()  # rows count from when they are admitted


def test_a_reader_that_cannot_fold_says_so(server, folded, monkeypatch):
    monkeypatch.setattr(inbox, "_OVERDUE_MICROSECONDS", 0)
    leave(writer_with(flush_interval=0))
    server.client.config_set("maxmemory", 1)
    runs, warnings = shown()
    assert runs == 1 and "could not write" in warnings
    server.client.config_set("maxmemory", 0)
    assert shown() == (2, "")


@pytest.mark.parametrize("is_admitted", [False, True])
@pytest.mark.parametrize("harm", ["evict", "retype", "scribble"])
def test_a_damaged_inbox_is_reported_and_blocks_nothing(
    harm, is_admitted, server, keys, folded, caplog
):
    leave(writer := writer_with())
    if is_admitted:
        writer.inbox.look()
    [(_, serial)] = server.client.zpopmin(keys.inbox()[1])
    if harm == "evict":
        server.client.delete(keys.inbox()[1])
    elif harm == "retype":
        server.client.set(keys.inbox()[1], "stranger")
    else:
        server.client.zadd(keys.inbox()[1], {"stranger": serial})
    histostore.record("job", 0.001)
    assert histostore.flush(30)
    runs, warnings = shown()
    assert runs == 2 and "evicted" in warnings and "evicted" in caplog.text


def test_a_full_inbox_refuses_batches_until_it_is_folded(server, keys, folded):
    server.client.setrange(keys.inbox()[0], 16, (400_000).to_bytes(8, "big"))
    writer = writer_with()
    calls = writer.seal([Row(JOBS, ("job", "q"), int(time.time() // 60 * 60), {0: 1})], [])
    with pytest.raises(histostore.StoreError, match="inbox is full"):
        writer.send(calls, [], is_urgent=True)
    writer.send(calls, [], is_urgent=True)
    assert writer.catch_up() and in_rows() == 2


def test_the_inbox_has_room_for_a_minute_s_samples_of_a_thousand_workers(server, keys, folded):
    waiting = 99_000 + 1000 * 300
    server.client.setrange(keys.inbox()[0], 16, waiting.to_bytes(8, "big"))
    writer = writer_with()
    [call] = writer.seal([Row(JOBS, ("job", "q"), int(time.time() // 60 * 60), {0: 1})], [])
    writer.send([call], [], is_urgent=False)
    assert call.is_confirmed


@pytest.mark.parametrize("other_stops_after", [4, 5, 1000])
def test_a_fold_may_pause_anywhere_while_another_takes_over(
    other_stops_after, server, keys, monkeypatch
):
    monkeypatch.setattr(batches, "_WEIGHT_PER_CALL", 1)
    monkeypatch.setattr(fold, "_BATCHES_PER_ROUND_TRIP", 2)
    monkeypatch.setattr(fold, "_CALLS_PER_ROUND_TRIP", 7)

    def before_round_trip(writer, number, step):
        counter, pipelined = itertools.count(), writer.connection.pipelined

        def hooked(commands):
            if next(counter) == number:
                step()
            return pipelined(commands)

        writer.connection.pipelined = hooked

    def end_the_lease():
        server.client.setrange(keys.inbox()[0], 40, bytes(8))

    def stop():
        raise InterruptedError

    def take_over():
        other = writer_with()
        leave(other, 40)
        end_the_lease()
        before_round_trip(other, other_stops_after, stop)
        try:
            other.catch_up()
        except InterruptedError:
            end_the_lease()

    for pause_at in range(10):
        slow = writer_with()
        for _ in range(3):
            leave(slow, 40)
        state = slow.inbox.look()
        before_round_trip(slow, pause_at, take_over)
        slow.inbox.fold(state)
        end_the_lease()
        assert slow.inbox.catch_up(slow.inbox.look())
        assert in_rows() == (pause_at + 1) * 160
    assert shown() == (1600, "")
