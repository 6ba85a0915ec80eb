"""A Prometheus counter never falls while its series lives, and no names grow without limit."""

import re
import time

import pytest

import histostore
from histostore import settings
from histostore.process.runtime import runtime
from histostore.storage.schema.fleet_tables import FLEET, Usage, usage_rows
from histostore.storage.schema.job_tables import ERRORS, SKIPS
from histostore.storage.schema.live import Waiting
from histostore.storage.schema.tables import JOBS
from histostore.storage.write.live import LiveCommands
from tests.webui.scenes import flush


def scraped(metrics, name):
    lines = re.findall(
        rf"^histostore_{name}\S* (\S+)$", metrics.prometheus().decode(), re.MULTILINE
    )
    return sum(map(float, lines))


def expire(metrics, table, is_chosen):
    snapshot = metrics._store.snapshot()
    series = next(each for each in snapshot.index(table, 0) if is_chosen(each.names))
    index, totals = (
        snapshot.keys.index(table, series.id.shard),
        snapshot.keys.totals(table, series.id),
    )
    snapshot.fetch([("ZREM", index, series.id.index_entry), ("DEL", totals)])


def here():
    raise KeyError


def there():
    raise KeyError


def fail(place, times):
    for _ in range(times):
        with pytest.raises(KeyError), histostore.track("job"):
            place()
    flush()


def test_errors_do_not_fall_when_one_of_two_places_expires_or_returns(metrics):
    fail(here, 100)
    fail(there, 5)
    assert scraped(metrics, "job_errors_total") == 105
    expire(metrics, ERRORS, lambda names: names[-1] == "here")
    fail(there, 1)
    assert scraped(metrics, "job_errors_total") == 106
    fail(here, 2)
    assert scraped(metrics, "job_errors_total") == 108


def test_a_counter_with_no_part_left_ends_and_leaves_nothing_saved(server, metrics_with):
    metrics = metrics_with(url=server.url)
    fail(here, 3)
    assert scraped(metrics, "job_errors_total") == 3 and server.client.keys("*:saved:je")
    expire(metrics, ERRORS, bool)
    assert scraped(metrics, "job_errors_total") == 0 and not server.client.keys("*:saved:je")


def test_skips_do_not_fall_while_their_class_runs(metrics):
    histostore.record("job", 0, outcome="skipped")
    histostore.record("job", 1)
    flush()
    assert scraped(metrics, "skipped_jobs_total") == 1
    expire(metrics, SKIPS, bool)
    assert scraped(metrics, "skipped_jobs_total") == 1


def test_other_does_not_fall_when_one_shards_part_expires(metrics_with):
    metrics = metrics_with(max_series=16)
    for number in range(100):
        histostore.record(f"job{number}", 1)
    flush()
    assert scraped(metrics, "jobs_total") == 100
    expire(metrics, JOBS, lambda names: names[0] == "(other)")
    assert scraped(metrics, "jobs_total") == 100


def test_queue_readings_are_capped_and_known_queues_go_on(server, metrics_with):
    metrics = metrics_with(url=server.url, max_series=32)
    reading, fetch = LiveCommands(settings.current()).reading, metrics._store.snapshot().fetch
    fetch(reading(f"queue{number}", Waiting(1)) for number in range(300))
    fetch([reading("queue0", Waiting(7))])
    depths = {queue.queue: queue.depth for queue in metrics.now().queues}
    assert (len(depths), depths["queue0"]) == (32, 7) and len(server.client.keys()) < 70
    assert "queue names" in metrics.backlog().warnings[0]

    [index] = server.client.keys("*:live:queues")
    assert server.client.delete(index[:-1] + b":" + server.client.zrange(index, 0, 0)[0])
    fetch([reading("new", Waiting(1))])
    names = [queue.queue for queue in metrics.now().queues]
    assert len(names) == 32 and "new" in names


@pytest.mark.parametrize(("max_series", "listed"), [(5000, 101), (32, 33)])
def test_supervisors_are_capped_and_all_their_usage_counts(max_series, listed, metrics_with):
    metrics, minute = (
        metrics_with(insights=True, max_series=max_series),
        time.time() // 60 * 60 - 600,
    )
    for number in range(300):
        for at, row in usage_rows(minute, minute + 60, Usage(1024, 1, 0, 1)):
            runtime().add_row(FLEET, (f"host{number}",), at, row)
    flush()
    report = metrics.fleet(period="15m")
    assert len(report.supervisors) == listed
    assert max(point.workers or 0 for point in report.points) == 300
    assert sum(point.workers or 0 for each in report.supervisors for point in each.points) == 300
