"""The project as a newcomer gets it. These need a package index, so only .ci/run runs them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.support import announced_url, fetch, fetch_json
from tests.conftest import PROJECT_ROOT
from tests.integrations.harness import WorkerCommand
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1200)]

ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
EXEC = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"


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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_works_when_installed_outside_the_checkout(clone, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        requirement = f"git+file://{clone}"
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--quiet", requirement)
    shutil.rmtree(clone)
    check_demo(programs / "histostore", "demo", cwd=tmp_path)


def test_the_script_sets_up_a_fresh_clone_once(clone, tmp_path):
    assert "Installing histostore" in check_demo(clone / "scripts" / "demo", cwd=tmp_path)
    assert "Installing" not in check_demo(clone / "scripts" / "demo", cwd=tmp_path)
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=clone)


def test_the_script_fetches_a_redis_server_into_the_checkout_when_none_is_on_path(clone, tmp_path):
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
    assert "Installing redis-server from conda-forge" in log
    assert (clone / ".tools" / "bin" / "redis-server").exists()
