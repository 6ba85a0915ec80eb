"""The worker-only install of docs/production.rst. It needs a package index."""

import re
import subprocess
import sys

import pytest

from tests.conftest import PROJECT_ROOT

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1200)]

WORKER = """
import importlib.util, os, time
import histostore, histostore.fleet
import histostore.integrations.celery, histostore.integrations.dramatiq, histostore.integrations.rq
import histostore.integrations.huey, histostore.integrations.taskiq

assert not any(map(importlib.util.find_spec, ("numpy", "plotly", "flask")))
for _ in range(3):
    with histostore.track("job"):
        pass
histostore.mark_deploy("v1")
assert histostore.flush(60)
"""


def test_a_worker_records_with_only_the_documented_packages(tmp_path, worker_env, metrics):
    env = {name: value for name, value in worker_env.items() if name != "PYTHONPATH"}
    env["HISTOSTORE_INSIGHTS"] = "true"
    programs = tmp_path / "venv" / "bin"
    page = (PROJECT_ROOT / "docs" / "production.rst").read_text()
    installs = [line.split() for line in re.findall(r"^ +pip (install .*)", page, re.MULTILINE)]
    for command in (
        ["git", "clone", "--quiet", PROJECT_ROOT, "histostore"],
        [sys.executable, "-m", "venv", "venv"],
        *([programs / "pip", *arguments] for arguments in installs),
        [programs / "pip", "install", "celery", "dramatiq", "huey", "rq", "taskiq"],
        [programs / "python", "-I", "-c", WORKER],
    ):
        subprocess.run(command, cwd=tmp_path, env=env, check=True)
    [job] = metrics.jobs().jobs
    assert job.successes == 3
    assert job.peak_memory_bytes > 0
