"""The process's peak resident memory, which Linux lets it reset."""

import logging
import math
import os
import sys
from contextlib import suppress

if sys.platform == "linux":
    from resource import RUSAGE_THREAD, getrusage

# The kernel's two readings of the peak come from per-CPU counters and differ by a few pages.
_READING_SLACK_KIB = 1024
_STATUS_BYTES = 8192
_CLOSED = -1

logger = logging.getLogger("histostore")


class PeakMemory:
    """Resets and reads the peak. Creating one raises OSError where that is not possible.

    The descriptors stay open, since opening costs more than the readings. They name the process
    that opened them, so a forked child needs a PeakMemory of its own.
    """

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux can reset a process's peak memory")
        self._clear_refs = os.open("/proc/self/clear_refs", os.O_WRONLY)
        try:
            self._status = os.open("/proc/self/status", os.O_RDONLY)
        except OSError:
            os.close(self._clear_refs)
            raise
        self._trusted_from_kib = math.inf
        self.at_reset_bytes: int | None = None

    def reset(self, keep_above_bytes: int | None = None) -> bool:
        """Lower the peak to what is resident now, unless it is above the limit. True if it did."""
        if keep_above_bytes is not None:
            self.at_reset_bytes = self.read_bytes()
            if (self.at_reset_bytes or 0) > keep_above_bytes:
                return False
        try:
            os.write(self._clear_refs, b"5")
        except OSError as error:
            self._give_up(error)
            return False
        if keep_above_bytes is not None:
            self.at_reset_bytes = self.read_bytes()
        return True

    def read_bytes(self) -> int | None:
        """Return the most that has been resident since the last reset."""
        # The same peak as RUSAGE_SELF gives, without the cost of adding up every thread's times.
        kib = getrusage(RUSAGE_THREAD).ru_maxrss
        if kib >= self._trusted_from_kib:
            return kib * 1024
        # ru_maxrss never reads below the peak of the program that exec replaced. VmHWM has no
        # such floor but costs five times as much, so it is read only where the floor may lie.
        try:
            status = os.pread(self._status, _STATUS_BYTES, 0)
            exact_kib, resident_kib = _field_kib(status, b"VmHWM"), _field_kib(status, b"VmRSS")
        except (OSError, ValueError) as error:
            self._give_up(error)
            return None
        # Any higher reading is above the floor. This one is harmless if that much is resident.
        self._trusted_from_kib = kib if kib <= resident_kib + _READING_SLACK_KIB else kib + 1
        return exact_kib * 1024

    def close(self) -> None:
        descriptors = self._clear_refs, self._status
        self._clear_refs = self._status = _CLOSED
        for descriptor in descriptors:
            with suppress(OSError):
                os.close(descriptor)

    def _give_up(self, error: Exception) -> None:
        if self._clear_refs != _CLOSED:
            logger.warning("The peak memory of jobs is no longer measured: %s", error)
        # Forgotten, not closed: if the application closed them, the numbers may be in use again.
        self._clear_refs = self._status = _CLOSED


def _field_kib(status: bytes, name: bytes) -> int:
    return int(status.partition(b"\n" + name + b":")[2].partition(b"kB")[0])
