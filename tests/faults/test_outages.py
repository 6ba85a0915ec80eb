"""Redis fails under a working process. In the end every run is there once, in its own minute."""

import contextlib
import os

import pytest
import redis

import histostore
from tests.support.programs import SteadyWorker, run_program, stored_runs_by_minute
from tests.support.proxy import LossyProxy
from tests.support.servers import free_port
from tests.support.waiting import wait_until


@contextlib.contextmanager
def stopped(server, proxy):
    # A restart also forgets every script.
    server.client.shutdown(save=True)
    server.process.wait()
    yield
    server.start()


def frozen(server, proxy):
    return server.frozen()


@contextlib.contextmanager
def out_of_memory(server, proxy):
    server.client.config_set("maxmemory", 1)
    yield
    server.client.config_set("maxmemory", 0)


@contextlib.contextmanager
def read_only(server, proxy):
    server.client.replicaof("127.0.0.1", free_port())
    yield
    server.client.replicaof("no", "one")


@contextlib.contextmanager
def bitfield_denied(server, proxy):
    server.client.execute_command("ACL", "SETUSER", "default", "-bitfield")
    yield
    server.client.execute_command("ACL", "SETUSER", "default", "+bitfield")


@contextlib.contextmanager
def replies_lost(server, proxy):
    proxy.loses_replies = True
    yield
    wait_until(lambda: proxy.lost_replies >= 3, "the batch to be sent again")
    proxy.loses_replies = False


@pytest.fixture
def proxy(server):
    with LossyProxy(server.port) as lossy:
        yield lossy


@pytest.mark.parametrize(
    "fault", [stopped, frozen, out_of_memory, read_only, bitfield_denied, replies_lost]
)
def test_jobs_go_on_and_every_run_arrives_once(
    fault, server, proxy, worker_env, namespace, tmp_path
):
    url = proxy.url if fault is replies_lost else server.url
    with SteadyWorker({**worker_env, "HISTOSTORE_URL": url}, tmp_path) as worker:
        wait_until(lambda: stored_runs_by_minute(server.url, namespace), "the first batch")
        with fault(server, proxy):
            wait_until(lambda: worker.log_lines, "the trouble to be logged")
            worker.work_on(300)
        wait_until(lambda: len(worker.log_lines) > 1, "the recovery to be logged")
        worker.work_on()
        sent = worker.finish()

    assert stored_runs_by_minute(server.url, namespace) == sent
    began, ended = worker.log_lines
    assert began.startswith("histostore cannot write.")
    assert ended.startswith("histostore writes again") and "no runs were dropped" in ended


def test_lost_scripts_are_loaded_again_without_a_word(server, worker_env, namespace, tmp_path):
    with SteadyWorker({**worker_env, "HISTOSTORE_URL": server.url}, tmp_path) as worker:
        for _ in range(3):
            worker.work_on(200)
            server.client.script_flush()
        sent = worker.finish()
    assert stored_runs_by_minute(server.url, namespace) == sent
    assert worker.log_lines == []


def test_a_client_that_retries_by_itself_counts_nothing_twice(server, proxy, configure, caplog):
    class GiveWay(redis.backoff.NoBackoff):
        def compute(self, failures):
            proxy.loses_replies = False
            return 0

    retry = {"retry": redis.retry.Retry(GiveWay(), 3), "retry_on_error": [redis.ConnectionError]}
    configure(client=redis.Redis("127.0.0.1", proxy.port, **retry))
    histostore.record("job", 0.1)
    assert histostore.flush(30)
    proxy.loses_replies = True
    histostore.record("job", 0.1)
    assert histostore.flush(30)
    assert proxy.lost_replies == 1
    assert "cannot write" not in caplog.text  # so it was the client that sent it again
    assert histostore.Metrics(server.url).job("job").executions == 2


def test_a_server_that_lost_everything_takes_later_batches(server, configure):
    configure(url=server.url)
    for _ in range(3):
        histostore.record("job", 0.1)
        assert histostore.flush(30)
    server.client.flushall()
    histostore.record("job", 0.1)
    assert histostore.flush(30)
    assert histostore.Metrics().job("job").executions == 1


EXITING_WORKER = """
import atexit, resource
# Registered before the import, so that it runs after histostore's own hook.
atexit.register(lambda: print(sum(waits)))
import histostore
from histostore.process.sender import _Flush

# Adds up the waits that ran out, which unlike elapsed time does not depend on the machine's load.
waits, wait = [], _Flush.wait
def counted_wait(request, seconds):
    result = wait(request, seconds)
    waits.append(max(seconds, 0) if result is None else 0)
    return result
_Flush.wait = counted_wait

if not CAN_WRITE:
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
for _ in range(7):
    histostore.record("job", 0.1)
histostore.report_exit("memory")
histostore.record("job", 0.1)
"""


@pytest.mark.parametrize("fault", [stopped, frozen])
def test_with_no_writable_folder_exit_is_brief_and_names_the_loss(fault, server, worker_env):
    with fault(server, None):
        env = {**worker_env, "HISTOSTORE_URL": server.url}
        worker = run_program(f"CAN_WRITE = False{EXITING_WORKER}", env)
    assert 0 < float(worker.stdout) <= 1.5
    assert "stops with 8 runs unconfirmed" in worker.stderr
    assert os.listdir(env["TMPDIR"]) == []


def test_exit_does_not_wait_for_a_server_that_refuses(server, worker_env):
    with out_of_memory(server, None):
        env = {**worker_env, "HISTOSTORE_URL": server.url}
        worker = run_program(f"CAN_WRITE = True{EXITING_WORKER}", env)
    # Once a write has failed, a later exit hook allows its own try a fifth of a second.
    assert float(worker.stdout) <= 0.2
    assert "leaves 8 unsent runs" in worker.stderr


def test_flush_says_false_and_mark_deploy_raises_without_the_password(configure, caplog):
    configure(url=f"redis://user:hunter2@127.0.0.1:{free_port()}")
    histostore.record("job", 0.1)
    assert histostore.flush(0.3) is False
    with pytest.raises(histostore.StoreError, match="Start Redis") as raised:
        histostore.mark_deploy("v1")
    wait_until(lambda: "cannot write" in caplog.text, "the warning")
    assert "hunter2" not in str(raised.value) + caplog.text
