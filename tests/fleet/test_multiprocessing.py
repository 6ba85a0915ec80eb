"""A supervisor built on multiprocessing, whose helper processes are no workers."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from histostore.fleet import Reporter
from histostore.query.fleet import latest_usage
from tests.support.waiting import wait_until

SUPERVISOR = """
import multiprocessing, sys, time
import histostore

def work(order):
    if order == "recycle":
        return histostore.report_exit("max_jobs")
    with histostore.track(order):
        print(multiprocessing.current_process().pid, flush=True)
        time.sleep(300)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    input()
    for order in ("recycle", "fatal", "next"):
        worker = context.Process(target=work, args=[order])
        worker.start()
        worker.join()
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_workers_and_restarts_are_seen(start_method, stored, worker_env, tmp_path):
    (tmp_path / "pool.py").write_text(SUPERVISOR)
    with subprocess.Popen(
        [sys.executable, tmp_path / "pool.py", start_method],
        env=worker_env | {"HISTOSTORE_INSIGHTS": "true"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as supervisor:
        try:
            with Reporter("pool", pid=supervisor.pid):
                print(file=supervisor.stdin, flush=True)
                os.kill(int(supervisor.stdout.readline()), signal.SIGKILL)
                worker = psutil.Process(int(supervisor.stdout.readline()))

                def is_the_only_worker():
                    only = (1, pytest.approx(worker.memory_info().rss, rel=0.05))
                    usages = latest_usage(stored.metrics._store.snapshot())
                    return [(usage.workers, usage.memory_bytes) for usage in usages] == [only]

                wait_until(is_the_only_worker, "a sample of the worker alone")
                wait_until(lambda: stored.reasons()["crashed"], "the crash")
        finally:
            os.killpg(supervisor.pid, signal.SIGKILL)

    restarts = {(restart.reason, restart.job_class) for restart in stored.restarts().recent}
    assert restarts == {("max_jobs", None), ("crashed", "fatal")}
    assert (stored.reasons().total(), stored.failures()["fatal"]) == (2, 1)
