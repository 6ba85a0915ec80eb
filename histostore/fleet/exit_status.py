"""How a process ended, as far as Linux tells one that is not its parent."""

import fcntl
import os
import struct
import sys
from contextlib import suppress

from histostore.journal.processes import WAIT_STATUS, stat_field

# From linux/pidfd.h. Kernels from 6.15 on keep the status of a process that has been reaped.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")  # the mask, then at byte 60 the wait status
# Called by number, since conda's builds of Python lack os.pidfd_open.
_PIDFD_OPEN_SYSCALL = 434


class ExitStatus:
    """Holds on to a living process, in order to learn how it ends."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._pidfd = _open_pidfd(pid)

    def exit_code(self, *, is_zombie: bool) -> int | None:
        """Return the exit code, minus the signal that ended the process, or None if unknown."""
        status = stat_field(self._pid, WAIT_STATUS) if is_zombie else None
        if status is None:
            status = self._reaped_status()
        return None if status is None else os.waitstatus_to_exitcode(status)

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None

    def _reaped_status(self) -> int | None:
        if self._pidfd is not None:
            with suppress(OSError):
                question = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                mask, status = _PIDFD_INFO.unpack(
                    fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, question)
                )
                return int(status) if mask & _PIDFD_INFO_EXIT else None
        return None


def _open_pidfd(pid: int) -> int | None:
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            from ctypes import CDLL, c_long  # here, since Python can be built without it

            pidfd: int = CDLL(None).syscall(c_long(_PIDFD_OPEN_SYSCALL), c_long(pid), c_long(0))
            return pidfd if pidfd >= 0 else None
    return None
