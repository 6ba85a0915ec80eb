import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import histostore
from histostore.storage.schema.tables import DROPS
from tests.support.programs import run_program

FLUSH = "import histostore; assert histostore.flush(30)"


class Host:
    """A folder for journals and a Redis of the test's own. Nothing is sent unless asked for."""

    def __init__(self, env, metrics):
        self.env, self.metrics = env, metrics
        self.folder = Path(env["TMPDIR"])

    def run(self, source, **settings):
        """Run a program that may end in any way."""
        env = self.env | {f"HISTOSTORE_{name.upper()}": value for name, value in settings.items()}
        source = f"import os, signal, sys, time, histostore\n{textwrap.dedent(source)}"
        return subprocess.run(
            [sys.executable, "-c", source], env=env, capture_output=True, text=True, timeout=120
        )

    def collect(self):
        """Start another process, and return its log."""
        return run_program(FLUSH, self.env).stderr

    def files(self):
        return list(self.folder.glob("histostore-*"))

    def counts(self):
        return {job.job_class: (job.successes, job.failures) for job in self.metrics.jobs().jobs}

    def runs_and_drops(self):
        drops = sum(totals["runs"] for _, totals in self.metrics._store.snapshot().totals(DROPS))
        return sum(job.executions for job in self.metrics.jobs().jobs), drops


@pytest.fixture
def host(server, worker_env, configure):
    configure(url=server.url, insights=True)
    env = {**worker_env, "HISTOSTORE_URL": server.url, "HISTOSTORE_FLUSH_INTERVAL": "1h"}
    return Host(env, histostore.Metrics())
