"""The demo's child processes, and the promise that none outlives it."""

import contextlib
import ctypes
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import click

import histostore

_START_SECONDS, _GRACE_SECONDS = 30, 10
_PR_SET_PDEATHSIG = 1


def find_redis() -> str:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise click.ClickException(
            "The demo needs redis-server or valkey-server on PATH. Install one "
            "(apt install redis-server, brew install redis), or run scripts/demo in a checkout."
        )
    return str(Path(program).absolute())


class Children:
    """Starts processes, and on leaving stops them, newest first."""

    def __init__(self, stack: contextlib.ExitStack, environment: dict[str, str]) -> None:
        self._stack = stack
        self.environment = environment
        self._names: dict[subprocess.Popen[str], str] = {}

    def start(
        self, name: str, command: Sequence[str], stdout: int | IO[Any] = subprocess.DEVNULL
    ) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            text=True,
            env=self.environment,
            # From here, `python -m` finds this very copy of the package and none of the user's.
            cwd=Path(histostore.__file__).parent.parent,
            # Ctrl-C must reach the demo alone, so that Redis is the last to stop.
            start_new_session=True,
            preexec_fn=_end_with_parent() if sys.platform == "linux" else None,
        )
        self._names[process] = name
        self._stack.enter_context(process)
        self._stack.callback(_stop, process)
        return process

    def start_module(
        self, name: str, module: str, *arguments: str, stdout: int = subprocess.DEVNULL
    ) -> subprocess.Popen[str]:
        return self.start(name, [sys.executable, "-m", module, *arguments], stdout)

    def start_redis(self, program: str, directory: Path) -> str:
        """Return the URL of a private server, on loopback and in memory, once it listens."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", str(directory)]
        with (log := directory / "redis.log").open("w") as output:
            server = self.start("Redis server", [program, *options], stdout=output)
        # Its log is the proof. An answer on the port could come from some other server.
        deadline = time.monotonic() + _START_SECONDS
        while "ready to accept connections" not in log.read_text().lower():
            if server.poll() is not None or time.monotonic() > deadline:
                last_words = log.read_text().strip().rpartition("\n")[2] or "no output"
                raise click.ClickException(
                    f"{program} did not start ({last_words}). Check that it runs by itself."
                )
            time.sleep(0.02)
        return f"redis://127.0.0.1:{port}/0"

    def check(self, may_finish: subprocess.Popen[str] | None = None) -> None:
        """Raise if a child has ended."""
        for process, name in self._names.items():
            status = process.poll()
            if status is not None and (status != 0 or process is not may_finish):
                raise click.ClickException(
                    f"The demo's {name} ended with status {status}. Start the demo again."
                )


def _end_with_parent() -> functools.partial[int]:
    """Have Linux stop the child even if the demo is killed outright."""
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM))


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
