"""The project as a newcomer gets it. These need a package index, so only .ci/run runs them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.support import announced_url, error_line, fetch, fetch_json
from tests.conftest import PROJECT_ROOT
from tests.integrations.harness import WorkerCommand
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1200)]

ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
EXEC = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
CONSTRAINTS = PROJECT_ROOT / "scripts" / "constraints.txt"
LEAN_WORKER = """
import importlib.util
import histostore, histostore.fleet
import histostore.integrations.celery, histostore.integrations.dramatiq, histostore.integrations.rq
import histostore.integrations.huey, histostore.integrations.taskiq

assert not any(map(importlib.util.find_spec, ("numpy", "plotly", "flask")))
for _ in range(3):
    with histostore.track("job"):
        pass
assert histostore.flush(60)
"""


def run(*command):
    subprocess.run(command, env=ENV, check=True)


@pytest.fixture
def clone(tmp_path):
    """Only what is committed, so that a file which was never added is missed here too."""
    run("git", "clone", "--quiet", PROJECT_ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def check_demo(*command, cwd, env=ENV):
    """Run the demo, load its page with every file that the page names, and return its output."""
    with WorkerCommand(["-c", EXEC, *command, "--bind", "127.0.0.1:0"], env, cwd) as demo:
        wait_until(
            lambda: "running at" in demo.log or demo.process.poll() is not None,
            "the demo to start",
            timeout=900,
        )
        url = announced_url(demo)
        assert fetch_json(f"{url}/api/jobs")["jobs"]
        status, page = fetch(url)
        assert status == 200
        assets = re.findall(r'(?:src|href)="(/[^"]+\.(?:js|css|svg)[^"]*)"', page)
        assert assets and all(fetch(url + asset)[0] == 200 for asset in assets)
        assert demo.stop() == 0
        return demo.log


def test_the_wheel_serves_a_lean_worker_and_then_the_demo(clone, tmp_path, worker_env, metrics):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    shutil.rmtree(clone)
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    pip = programs / "pip", "install", "--quiet", "--constraint", CONSTRAINTS
    page = (PROJECT_ROOT / "docs" / "production.rst").read_text()
    for line in re.findall(r"^ +pip install (.*)", page, re.MULTILINE):
        run(*pip, *(wheel if word == "./histostore" else word for word in line.split()))
    env = {name: value for name, value in worker_env.items() if name != "PYTHONPATH"}

    def lean(program, *arguments):
        options = {"env": env | {"HISTOSTORE_INSIGHTS": "true"}, "cwd": tmp_path, "text": True}
        return subprocess.run([programs / program, *arguments], capture_output=True, **options)

    for arguments in (["--help"], ["doctor"], ["mark-deploy", "v1"]):
        assert (result := lean("histostore", *arguments)).returncode == 0, result
    for command in ("top", "web"):
        assert "pip install" in error_line(lean("histostore", command))
    run(*pip, "celery", "dramatiq", "huey", "rq", "taskiq")
    assert (result := lean("python", "-c", LEAN_WORKER)).returncode == 0, result
    job = metrics.job("job")
    assert job.successes == 3 and job.peak_memory_bytes > 0
    assert [mark.label for mark in metrics.deploys().deploys] == ["v1"]

    run(*pip, wheel)
    check_demo(programs / "histostore", "demo", cwd=tmp_path)


def test_the_script_sets_up_a_fresh_clone_once_with_a_redis_server_of_its_own(clone, tmp_path):
    assert any(map(shutil.which, ["micromamba", "mamba", "conda"])), "this test needs conda-forge"
    programs = tmp_path / "bin"
    programs.mkdir()
    (programs / "python3").symlink_to(Path(sys.executable).resolve())
    # Without apt-get, a failure cannot go on to change this machine.
    hidden = {"redis-server", "valkey-server", "apt-get", "brew", "dnf", "pacman", "apk"}
    for folder in filter(os.path.isdir, os.get_exec_path()):
        for program in Path(folder).iterdir():
            if program.name not in hidden and not (programs / program.name).is_symlink():
                (programs / program.name).symlink_to(program)
    env = ENV | {"PATH": str(programs)}
    log = check_demo(clone / "scripts" / "demo", cwd=tmp_path, env=env)
    assert "Installing histostore" in log and "Installing redis-server from conda-forge" in log
    assert (clone / ".tools" / "bin" / "redis-server").exists()
    assert "Installing" not in check_demo(clone / "scripts" / "demo", cwd=tmp_path, env=env)
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=clone)
