"""How a process ended, as far as Linux tells one that is not its parent."""

import fcntl
import os
import struct
import sys
import weakref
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
        self._pid, self._pidfd = pid, -1
        if sys.platform == "linux":
            with suppress(ImportError, OSError):
                from ctypes import CDLL, c_long  # here, since Python can be built without it

                self._pidfd = CDLL(None).syscall(*map(c_long, (_PIDFD_OPEN_SYSCALL, pid, 0)))
        if self._pidfd >= 0:
            weakref.finalize(self, os.close, self._pidfd).atexit = False

    def exit_code(self, *, is_zombie: bool) -> int | None:
        """Return the exit code, minus the signal that ended the process, or None if unknown."""
        status = stat_field(self._pid, WAIT_STATUS) if is_zombie else None
        if status is None and self._pidfd >= 0:
            with suppress(OSError):
                question = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                mask, kept = _PIDFD_INFO.unpack(fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, question))
                status = kept if mask & _PIDFD_INFO_EXIT else None
        return None if status is None else os.waitstatus_to_exitcode(status)
