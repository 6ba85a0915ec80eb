"""Runs a framework's real worker command in a process group of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.waiting import wait_until

DEADLINE_SECONDS = 60


class WorkerCommand:
    """Runs this Python with the given arguments, such as ``["-m", "celery", ...]``.

    Leaving the block kills whatever is left of the group, and prints the log for pytest to show
    when the test has failed.
    """

    def __init__(self, arguments, env, cwd=None):
        self._log_file = tempfile.NamedTemporaryFile(prefix="worker-", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**env, "PYTHONUNBUFFERED": "1"},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self._final_log = None

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def log(self):
        """Everything printed so far; still readable after the block."""
        if self._final_log is not None:
            return self._final_log
        return Path(self._log_file.name).read_text(errors="replace")

    def wait_for_log(self, text, count=1):
        def has_appeared():
            ended = self.process.poll() is not None
            found = self.log.count(text) >= count
            assert found or not ended, f"the worker ended before it logged {text!r}"
            return found

        wait_until(has_appeared, f"{text!r} in the worker's log", timeout=DEADLINE_SECONDS)

    def children(self, recursive=False):
        """The command's child processes, as psutil processes."""
        return psutil.Process(self.pid).children(recursive=recursive)

    def wait(self):
        """Wait for the command to end, and return its exit code."""
        return self.process.wait(DEADLINE_SECONDS)

    def stop(self, signal_number=signal.SIGTERM):
        """Signal the main process alone, wait for it, and return its exit code."""
        self.process.send_signal(signal_number)
        return self.wait()

    def close(self):
        if self._final_log is not None:
            return
        # Some frameworks move a child into a group of its own.
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in self.children(recursive=True) if self.process.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        self._final_log = self.log
        self._log_file.close()
        print(self._final_log)
