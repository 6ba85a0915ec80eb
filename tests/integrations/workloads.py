"""Job bodies that the tests of several frameworks share."""

import os
import time
from pathlib import Path

from tests.support.waiting import wait_until

_kept = []


def burn(cpu_seconds):
    until = time.thread_time() + cpu_seconds
    while time.thread_time() < until:
        pass


def spike(megabytes):
    assert b"x" * (megabytes * 1024 * 1024)


def leak(kilobytes):
    _kept.append(b"x" * (kilobytes * 1024))


def hold(folder):
    """Say which process this is, and run until the test lets go."""
    Path(folder, "pid").symlink_to(str(os.getpid()))  # appears with its content in one step
    wait_until(Path(folder, "go").exists, "the test to let go", timeout=120)


def holder_pid(folder):
    wait_until(Path(folder, "pid").is_symlink, "the job to start", timeout=90)
    return int(os.readlink(Path(folder, "pid")))


def let_go(folder):
    Path(folder, "go").touch()
