"""A process that cannot send its runs leaves them on the host, and another delivers them once."""

import json
import math
import os
import subprocess
import sys
import time
import zlib
from array import array

import pytest

from histostore import settings
from histostore.journal import layout, reader, records
from histostore.storage.write.writer import store_key
from tests.faults.test_outages import frozen, out_of_memory, stopped
from tests.journal.conftest import FLUSH
from tests.support.proxy import LossyProxy

RECORD = "import histostore\nfor n in range(7): histostore.record(f'job{n}', 0.1)\n"


@pytest.mark.parametrize("fault", [stopped, frozen, out_of_memory])
def test_the_next_process_delivers_what_earlier_ones_left(fault, server, host):
    with fault(server, None):
        logs = [host.run(RECORD).stderr for _ in range(2)]
    assert "leaves 7 unsent runs in" in logs[0] and "may be lost" not in logs[1]
    host.collect()
    assert (host.runs_and_drops(), host.files()) == ((14, 0), [])


def test_a_process_that_is_killed_after_it_has_adopted_runs_passes_them_on(server, host):
    with server.frozen():
        host.run("for n in range(5000): histostore.record('job', 0.1)")
        [first] = host.files()
        host.run(f"""
            histostore.record("other", 1)
            while os.path.exists({str(first)!r}):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
        """)
    host.collect()
    assert (host.counts(), host.files()) == ({"job": (5000, 0), "other": (1, 0)}, [])


def test_a_batch_that_arrived_unconfirmed_is_not_counted_again(server, host):
    with LossyProxy(server.port) as proxy:
        host.env["HISTOSTORE_URL"] = proxy.url
        host.run(RECORD)
        proxy.loses_replies = True
        host.run("histostore.record('job', 1)")
        assert host.files()
        proxy.loses_replies = False
        host.collect()
    assert (host.runs_and_drops(), host.files()) == ((8, 0), [])


def test_processes_that_race_for_the_files_deliver_each_once(server, host):
    for source in (RECORD + "import os; os._exit(0)", FLUSH):
        workers = [subprocess.Popen([sys.executable, "-c", source], env=host.env) for _ in range(4)]
        assert [worker.wait() for worker in workers] == [0] * 4
    assert host.runs_and_drops() == (28, 0)


def test_a_journal_goes_only_to_its_own_database_and_namespace(server, host):
    host.run(RECORD + "os._exit(0)")
    [path] = host.files()
    host.run(FLUSH, namespace="another")
    host.run(FLUSH, url=server.url.replace("/0", "/1"))
    assert (host.files(), server.client.info("keyspace")) == ([path], {})


def test_a_collector_s_own_retention_costs_no_run_that_the_store_would_keep(host):
    host.run(RECORD)
    at = time.time() - 4 * 86_400
    host.run(f"histostore.record('old', 1, at={at}); os._exit(0)")
    reader.note(str(host.files()[0]), {layout.SEEN_AT: at})
    host.run(FLUSH, trend_retention="1m")
    assert host.runs_and_drops() == (7, 0)
    assert host.metrics.job("old", period="7d").executions == 1


def test_the_runs_of_a_script_that_never_reached_redis_wait_until_the_next_night(server, host):
    with stopped(server, None):
        host.run("now = time.time; time.time = lambda: now() - 86_400\n" + RECORD)
    host.collect()
    assert host.runs_and_drops() == (7, 0)


def test_a_damaged_journal_is_reported_and_costs_no_other_run(host):
    host.run(RECORD + "os._exit(0)")
    os.truncate(host.files()[0], layout.MAPPED_BYTES + 20)
    assert "damaged file" in host.run(RECORD).stderr
    assert (host.runs_and_drops(), host.files()) == ((7, 0), [])


def test_a_journal_with_an_impossible_time_is_damaged_too(host):
    host.run(RECORD + "os._exit(0)")
    with host.files()[0].open("r+b") as file:
        file.seek(layout.RING)
        file.write(records.pack_end(1, math.inf, time.time()))
    assert "damaged file" in host.run(RECORD).stderr
    assert (host.runs_and_drops(), host.files()) == ((7, 0), [])


def test_a_worker_that_stops_while_it_folds_sends_its_own_runs_first(host):
    host.run(
        """
        import threading
        from histostore.storage.write.writer import Writer
        is_folding = threading.Event()
        Writer.fold_if_due = lambda writer: (is_folding.set(), time.sleep(600))
        histostore.record("job", 1)
        is_folding.wait()
        histostore.record("job", 1)
        """,
        flush_interval="0.05",
    )
    assert (host.counts(), host.files()) == ({"job": (2, 0)}, [])


def key_of(server, namespace):
    return store_key(settings.load(url=server.url, namespace=namespace))


def test_the_unsent_batches_of_format_1_are_delivered_once(server, namespace, host):
    minute = int(time.time() // 60) * 60
    batch = [[["j", ["old", "default"], minute, [3], [5]]], []]
    call = ["0123456789abcdef01", 1, time.time(), batch]
    name = f"histostore-unsent-1-{os.geteuid()}-{key_of(server, namespace)}-"
    for number in range(2):  # a numbered batch may be in two files
        document = {"unnumbered": batch, "calls": [call], "commands": [], "drops": 0}
        (host.folder / f"{name}{number}").write_text(json.dumps(document))
    host.collect()
    assert (host.counts(), host.files()) == ({"old": (15, 0)}, [])


def test_the_status_files_of_format_1_give_their_crash_and_lost_job(server, namespace, host):
    tag = zlib.crc32(repr((key_of(server, namespace), "pool", "mail")).encode())
    cells = array("I", bytes(58_880))
    cells[0], cells[1], cells[16] = 4242, 4241, 1
    slot = cells.tobytes() + b'\n[1, "resize", "mail"]\n'
    (host.folder / "histostore-1-77-slot-4242-of-4241-abcd").write_bytes(slot)
    (host.folder / f"histostore-1-77-owner-4241-{tag}-abcd").touch()
    host.run(
        "from histostore.fleet import Reporter; Reporter('pool', queues='mail').start()",
        insights="true",
    )
    [crash] = host.metrics.restarts().recent
    assert (crash.reason, crash.job_class) == ("crashed", "resize")
    assert (host.counts(), host.files()) == ({"resize": (0, 1)}, [])
