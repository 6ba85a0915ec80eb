import subprocess
import sys

import pytest

import histostore


@pytest.fixture
def cli(worker_env):
    """Run the real command against the test's namespace; keywords in capitals set variables."""

    def run(*arguments, input="", cwd=None, **variables):
        return subprocess.run(
            [sys.executable, "-m", "histostore", *map(str, arguments)],
            env=worker_env | variables,
            input=input,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


@pytest.fixture
def shop(metrics):
    """Three classes whose order differs by total time, by runs and by name."""
    for _ in range(100):
        histostore.record("shop.ping", 0.002)
    for seconds in [0.025] * 30 + [0.05] * 10:
        histostore.record("shop.send_email", seconds, queue="mail", wait_seconds=2)
    histostore.record("shop.send_email", 1, queue="mail", outcome="failure")
    histostore.record("Report::Build", 30, cpu_seconds=15, peak_memory_bytes=200_000_000)
    assert histostore.flush(timeout=60)
    return metrics
