"""Small programs, run as real processes."""

import json
import subprocess
import sys
import textwrap
from collections import Counter

import histostore
from tests.support.waiting import wait_until


def run_program(source, env, timeout=120):
    """Run the source to a clean end, and return the finished process."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=env,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert finished.returncode == 0, finished.stderr
    return finished


STEADY_WORKER = """
import collections, json, logging, select, sys, time
import histostore

logging.basicConfig(filename=sys.argv[1], format="%(message)s")
runs = collections.Counter()
while not select.select([sys.stdin], [], [], 0.002)[0]:
    at = time.time() - 60 * (sum(runs.values()) % 3)
    histostore.record(f"job{sum(runs.values()) % 64}", 0.03, at=at)
    runs[int(at // 60) * 60] += 1
    if sum(runs.values()) % 20 == 0:
        print(file=sys.stderr, flush=True)
assert histostore.flush(60)
print(json.dumps(runs))
"""


class SteadyWorker:
    """Records runs of 64 classes in three minutes, and keeps its own count of them."""

    def __init__(self, env, folder):
        folder.mkdir(exist_ok=True)
        self._log, self._ticks = folder / "log", folder / "ticks"
        self._log.touch()
        with self._ticks.open("w") as ticks:
            self._process = subprocess.Popen(
                [sys.executable, "-c", STEADY_WORKER, self._log],
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=ticks,
            )

    @property
    def log_lines(self):
        return self._log.read_text().splitlines()

    def work_on(self, runs=100):
        """Return once that many more runs have been made."""
        goal = self._ticks.stat().st_size + runs // 20
        wait_until(lambda: self._ticks.stat().st_size >= goal, "the worker to run more jobs")

    def finish(self):
        """Stop the worker, and return its runs by minute."""
        output, _ = self._process.communicate(b"\n", timeout=90)
        assert self._process.returncode == 0, self._ticks.read_text().strip()
        return Counter({int(minute): runs for minute, runs in json.loads(output).items()})

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()


def stored_runs_by_minute(url, namespace):
    report = histostore.Metrics(url, namespace=namespace).series()
    assert not report.warnings
    return Counter({int(step.at.timestamp()): step.executions for step in report.series})
