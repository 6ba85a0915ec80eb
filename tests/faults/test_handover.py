"""A process that cannot send its runs leaves them on the host, and another delivers them once."""

import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

import histostore
from histostore.storage.schema.tables import DROPS
from tests.faults.test_outages import frozen, out_of_memory, stopped
from tests.support.programs import run_program
from tests.support.proxy import LossyProxy

RECORD = "import histostore\nfor n in range(7): histostore.record(f'job{n}', 0.1)\n"
FLUSH = "import histostore; assert histostore.flush(30)"


@pytest.fixture
def env(server, worker_env):
    return {**worker_env, "HISTOSTORE_URL": server.url, "HISTOSTORE_FLUSH_INTERVAL": "1h"}


@pytest.fixture
def stored(server, namespace):
    def runs_and_drops():
        metrics = histostore.Metrics(server.url, namespace=namespace)
        drops = sum(totals["runs"] for _, totals in metrics._store.snapshot().totals(DROPS))
        return sum(job.executions for job in metrics.jobs().jobs), drops

    return runs_and_drops


def left_files(env):
    return list(Path(env["TMPDIR"]).glob("histostore-unsent-*"))


@pytest.mark.parametrize("fault", [stopped, frozen, out_of_memory])
def test_the_next_process_delivers_what_earlier_ones_left(fault, server, env, stored):
    with fault(server, None):
        logs = [run_program(RECORD, env).stderr for _ in range(2)]
    assert "leaves 7 unsent runs in" in logs[0] and "may be lost" not in logs[1]
    run_program(FLUSH, env)
    assert stored() == (14, 0)
    assert left_files(env) == []


def test_a_batch_that_arrived_unconfirmed_is_not_counted_again(server, env, stored):
    with LossyProxy(server.port) as proxy:
        env = {**env, "HISTOSTORE_URL": proxy.url}
        run_program(RECORD, env)
        proxy.loses_replies = True
        run_program("import histostore; histostore.record('job', 1)", env)
        assert stored() == (8, 0) and left_files(env)
        proxy.loses_replies = False
        run_program(FLUSH, env)
    assert stored() == (8, 0)
    assert left_files(env) == []


def test_processes_that_race_for_the_files_deliver_each_once(server, env, stored):
    with out_of_memory(server, None):
        for worker in [subprocess.Popen([sys.executable, "-c", RECORD], env=env) for _ in range(4)]:
            assert worker.wait() == 0
    for worker in [subprocess.Popen([sys.executable, "-c", FLUSH], env=env) for _ in range(4)]:
        assert worker.wait() == 0
    assert stored() == (28, 0)


def test_files_are_private_to_the_user_the_store_and_the_namespace(server, env, stored):
    with stopped(server, None):
        run_program("import os; os.umask(0)\n" + RECORD, env)
    [path] = left_files(env)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    run_program(FLUSH, {**env, "HISTOSTORE_NAMESPACE": "another"})
    run_program(FLUSH, {**env, "HISTOSTORE_URL": server.url.replace("/0", "/1")})
    assert left_files(env) == [path]
    assert server.client.info("keyspace") == {}


def test_runs_that_waited_past_their_retention_are_counted_as_dropped(server, env, stored):
    with stopped(server, None):
        run_program(RECORD + "histostore.flush(0.3)\n" + RECORD, env)
    [path] = left_files(env)
    os.utime(path, (0, time.time() - 73 * 3600))
    # The first seven were numbered a moment ago, and their age is their own.
    assert "dropped 7 runs" in run_program(FLUSH, env).stderr
    assert stored() == (7, 7)


def test_the_children_of_a_collecting_parent_leave_few_files_and_count_the_excess(env, stored):
    source = """
        import os, histostore
        from histostore.journal import backlog
        from histostore.process.runtime import runtime
        backlog.LIMIT_ROWS = 30
        runtime().handover.collect_from_children()
        for number in range(100):
            if not os.fork():
                histostore.record(f"job{number}", 1)
                histostore.report_exit("max_jobs")
                os._exit(0)
            os.wait()
            assert 0 < len(runtime().handover.waiting()) <= 20
        assert histostore.flush(30)
    """
    run_program(source, env)
    runs, drops = stored()
    assert runs + drops == 100 and 0 < drops < 100


def test_a_parent_frees_the_guards_of_the_child_that_it_sends_for(server, env, stored):
    source = """
        import os, histostore
        from histostore.process.runtime import runtime
        runtime().handover.collect_from_children()
        if not os.fork():
            histostore.record("job", 1)
            histostore.flush(30)
            histostore.record("job", 1)
            histostore.report_exit("max_jobs")
            os._exit(0)
        os.wait()
        assert runtime().handover.waiting() and histostore.flush(30)
    """
    run_program(source, env)
    assert stored() == (2, 0)
    assert server.client.keys("*:guards") == []


def test_a_damaged_file_is_reported_and_costs_no_other_run(server, env, stored):
    with stopped(server, None):
        run_program(RECORD, env)
    left_files(env)[0].write_text('{"unnumbered": [')
    assert "damaged file" in run_program(RECORD, env).stderr
    assert stored() == (7, 0)
