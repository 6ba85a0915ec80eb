"""Where the shared files lie, and markers: empty files that say that some process is at work.

A marker's owner holds a POSIX lock on it. The kernel lifts that however the process ends, and
forked children do not inherit it.
"""

import fcntl
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache

JOURNAL_PREFIX = "histostore-journal-2-"
_SHARED_MEMORY = "/dev/shm"
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
_CLAIM_ATTEMPTS = 20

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
def pid_namespace() -> int:
    """Containers can share a folder, but not the meaning of pids."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


def journal_prefix(store_key: str) -> str:
    return f"{JOURNAL_PREFIX}{os.geteuid()}-{store_key}-"


def journal_path(folder: str, store_key: str, pid: int, parent_pid: int) -> str:
    name = f"{os.urandom(6).hex()}-{pid}{child_suffix(parent_pid)}"
    return os.path.join(folder, journal_prefix(store_key) + name)


def child_suffix(parent_pid: int) -> str:
    return f"-of-{parent_pid}-in-{pid_namespace()}"


def reporter_marker(folder: str, supervisor_pid: int, namespace: int | None = None) -> str:
    """Name the marker that keeps dead workers' journals until their reporter has seen them."""
    namespace = pid_namespace() if namespace is None else namespace
    return os.path.join(folder, f"histostore-2-{namespace}-reporter-{supervisor_pid}")


def is_watched(folder: str, *supervisor_pids: int, namespace: int | None = None) -> bool:
    return any(is_claimed(reporter_marker(folder, pid, namespace)) for pid in supervisor_pids)


def paths(folder: str, prefix: str) -> list[str]:
    try:
        return [os.path.join(folder, n) for n in os.listdir(folder) if n.startswith(prefix)]
    except OSError:
        return []


def is_own(path: str) -> bool:
    return _holders.get(path) == os.getpid()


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
def probe(
    path: str, lock: Callable[[int, int], object] = fcntl.lockf
) -> Iterator[tuple[int, bool]]:
    """Open another process's file, and tell whether that process is alive."""
    descriptor = os.open(path, os.O_RDWR | _OPEN_FLAGS)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or os.geteuid() not in (0, status.st_uid):
            raise PermissionError(f"{path} belongs to another user")
        try:
            lock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_alive = False
        except (BlockingIOError, PermissionError):
            is_alive = True
        yield descriptor, is_alive
        lock(descriptor, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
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


def is_locked(journal: str) -> bool:
    """Tell whether a journal's process is alive. One that cannot be opened is nobody's to take."""
    with suppress(OSError), probe(journal, fcntl.flock) as (_, is_alive):
        return is_alive
    return True


def is_this_users(path: str) -> bool:
    with suppress(OSError):
        status = os.lstat(path)
        return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
    return False


def modified_at(path: str) -> float:
    with suppress(OSError):
        return os.path.getmtime(path)
    return time.time()


def age_seconds(path: str) -> float:
    return time.time() - modified_at(path)
