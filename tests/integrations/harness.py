"""Runs a framework's real worker command in a process group of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from histostore.fleet.processes import has_ended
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

    def wait_for_signal_handlers(self):
        """Some frameworks take their first job, or say that they are ready, before that."""

        def handles_sigterm():
            status = Path(f"/proc/{self.pid}/status").read_text()
            return int(status.partition("SigCgt:")[2].split()[0], 16) >> (signal.SIGTERM - 1) & 1

        wait_until(handles_sigterm, "the worker's signal handlers", timeout=DEADLINE_SECONDS)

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
        # All stop before any is killed, so that none records another's end.
        self._signal_group(signal.SIGSTOP)
        children = self.children(recursive=True) if self.process.poll() is None else []
        for child in children:  # some frameworks move one into a group of its own
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self._signal_group(signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: all(map(has_ended, children)), "the worker's children to end")
        self._final_log = self.log
        self._log_file.close()
        print(self._final_log)

    def _signal_group(self, signal_number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal_number)
