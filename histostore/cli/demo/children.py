"""The demo's child processes, and the promise that none outlives it."""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import click

import histostore

_GRACE_SECONDS = 10
_PR_SET_PDEATHSIG = 1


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
        self._stack.enter_context(_stopped_on_exit(process))
        return process

    def start_module(
        self, name: str, module: str, *arguments: str, stdout: int = subprocess.DEVNULL
    ) -> subprocess.Popen[str]:
        return self.start(name, [sys.executable, "-m", module, *arguments], stdout)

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


@contextlib.contextmanager
def _stopped_on_exit(process: subprocess.Popen[str]) -> Iterator[None]:
    with process:
        try:
            yield
        finally:
            process.terminate()
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
