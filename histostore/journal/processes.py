"""What /proc says of this process. Workers read it here, since they must not import psutil."""

import hashlib
import os
import signal
import socket
import sys
from contextlib import suppress

from histostore.journal.files import pid_namespace

# Positions in /proc/PID/stat, after the program's name.
_PARENT_PID = 1
_START_TIME = 19
WAIT_STATUS = 49

MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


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


def process_id(pid: int) -> int:
    """Return 64 bits that stand for one process, among those of all machines and all times."""
    facts = socket.gethostname(), pid_namespace(), pid, stat_field(pid, _START_TIME) or 0
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "big")


def _parent_of(pid: int) -> int:
    return stat_field(pid, _PARENT_PID) or 0


def stat_field(pid: int, position: int) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return int(status.read().rpartition(b")")[2].split()[position])
    except (OSError, IndexError):
        return None


def peak_bytes() -> int:
    return _status_bytes(b"\nVmHWM:")


def resident_bytes() -> int:
    return _status_bytes(b"\nVmRSS:")


def _status_bytes(label: bytes) -> int:
    with suppress(OSError, ValueError), open("/proc/self/status", "rb") as status:
        return int(status.read().partition(label)[2].partition(b"kB")[0]) * 1024
    return 0


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
