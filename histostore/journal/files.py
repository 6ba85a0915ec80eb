"""Where the shared files lie, and whether their owners are alive.

An owner holds a POSIX lock on its file. The kernel lifts it however the process ends, and forked
children do not inherit it. So a file that is not locked is a dead process's, whatever has become
of its pid.
"""

from __future__ import annotations

import fcntl
import os
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache

_VERSION = 1
_SHARED_MEMORY = "/dev/shm"
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
_CLAIM_ATTEMPTS = 5

# The pid that holds each path. A process cannot probe its own locks: closing any descriptor of
# the file would lift them.
_holders: dict[str, int] = {}


def directory(environment: Mapping[str, str] = os.environ) -> str:
    """Return where a process with this environment keeps its files."""
    for candidate in (environment.get("TMPDIR"), _SHARED_MEMORY):
        if candidate and os.path.isdir(candidate) and os.access(candidate, os.W_OK | os.X_OK):
            return os.path.realpath(candidate)
    try:
        return os.path.realpath(tempfile.gettempdir())
    except FileNotFoundError:  # no folder is writable, which each attempt to write will report
        return _SHARED_MEMORY


@cache
def pid_prefix() -> str:
    """Start a name that holds a pid. Containers can share a folder, but not the meaning of pids."""
    try:
        pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        pid_namespace = 0
    return f"histostore-{_VERSION}-{pid_namespace}-"


def paths(folder: str, prefix: str) -> list[str]:
    try:
        return [os.path.join(folder, n) for n in os.listdir(folder) if n.startswith(prefix)]
    except OSError:
        return []


def is_own(path: str) -> bool:
    return _holders.get(path) == os.getpid()


def create_locked(folder: str, prefix: str) -> tuple[int, str]:
    """Create an empty, locked file that only this user can read."""
    descriptor, path = tempfile.mkstemp(prefix=prefix, dir=folder)
    _holders[path] = os.getpid()
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
    except OSError:
        release(descriptor, path)
        raise
    return descriptor, path


def claim(path: str) -> tuple[int, str] | None:
    """Lock a marker file, or return None if a living process has it."""
    if is_own(path):
        return None
    # A sweep may be probing or removing a dead process's marker at this very moment.
    for _ in range(_CLAIM_ATTEMPTS):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | _OPEN_FLAGS, 0o600)
        _holders[path] = os.getpid()
        with suppress(BlockingIOError, PermissionError, FileNotFoundError):
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor, path
        release(descriptor, path, keep_file=True)
        time.sleep(0.01)
    return None


def release(descriptor: int, path: str, *, keep_file: bool = False) -> None:
    """Give up a file that this process holds."""
    if not keep_file:
        remove(path)
    _holders.pop(path, None)
    os.close(descriptor)


def remove(path: str) -> bool:
    """Remove a file. Of several processes that try, exactly one gets True."""
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


@contextmanager
def probe(path: str) -> Iterator[tuple[int, bool]]:
    """Open another process's file, and tell whether that process is alive."""
    descriptor = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or os.geteuid() not in (0, status.st_uid):
            raise PermissionError(f"{path} belongs to another user")
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_alive = False
        except (BlockingIOError, PermissionError):
            is_alive = True
        yield descriptor, is_alive
    finally:
        os.close(descriptor)


def is_claimed(path: str) -> bool:
    """Tell whether a living process holds this marker."""
    if is_own(path):
        return True
    try:
        with probe(path) as (_, is_alive):
            return is_alive
    except PermissionError:
        return True  # by a process that runs as root
    except OSError:
        return False


def remove_if_dead(markers: list[str]) -> None:
    for path in markers:
        if not is_own(path):
            with suppress(OSError), probe(path) as (_, is_alive):
                if not is_alive:
                    remove(path)
