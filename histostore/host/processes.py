"""What /proc says of this process. Workers read it here, since they must not import psutil."""

import mmap
import os
import sys
from contextlib import suppress


def ancestors() -> tuple[int, int]:
    """Return the parent's pid and, since a shell may stand in between, the grandparent's."""
    parent_pid = starter_pid()
    return parent_pid, _parent_of(parent_pid)


def starter_pid() -> int:
    """Return the parent's pid or, if that is multiprocessing's fork server, its owner's."""
    parent_pid = os.getppid()
    package = sys.modules.get("multiprocessing")
    starter = package.parent_process() if package else None
    if starter is not None and starter.pid == _parent_of(parent_pid):
        # A plain fork inherits `parent_process`, which then names its grandparent too.
        with suppress(OSError), open(f"/proc/{parent_pid}/cmdline", "rb") as command:
            if b"multiprocessing.forkserver" in command.read():
                return int(starter.pid)
    return parent_pid


def _parent_of(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return int(status.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def resident_kib() -> int:
    try:
        with open("/proc/self/statm", "rb") as pages:
            return int(pages.read().split()[1]) * mmap.PAGESIZE // 1024
    except OSError:
        return 0
