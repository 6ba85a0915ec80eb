"""Bytes in use on the heap: glibc's malloc plus CPython's allocator for small objects.

Resident memory cannot name a leaker. A leak fills the holes that other jobs left, and the new
pages are touched by whichever job is busiest.
"""

import re
import sys
import weakref
from time import thread_time

_SMALL_OBJECT_BYTES = re.compile(rb"# bytes in allocated blocks\s*=\s*([\d,]+)")
_REPORT_BYTES = 8192
_MAX_READ_SECONDS = 0.02
# glibc keeps 7 freed chunks of each size up to 1 KB; a bytearray takes one byte over its length.
_CACHED_CHUNK_LENGTHS = tuple(range(23, 1032, 16)) * 7
_UNCACHED_LENGTH = 2200
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class SlowHeapError(OSError):
    pass


class Heap:
    """Reads the heap. Creating one raises OSError where the reading would not be true."""

    def __init__(self) -> None:
        if (3, 14) <= sys.version_info < (3, 14, 5):
            raise OSError("Python is 3.14.0 to 3.14.4, whose collections can be long")
        try:
            import ctypes  # here, since Python can be built without it

            # A PyDLL keeps the GIL during calls, so no other thread allocates in mid-reading.
            process = ctypes.PyDLL(None)
            self._malloc_info = process.mallinfo2
            self._write_report = process._PyObject_DebugMallocStats
        except (AttributeError, ImportError, OSError, TypeError):
            raise OSError("the platform is not CPython with ctypes, on glibc 2.33+") from None

        class MallocInfo(ctypes.Structure):
            _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO.split()]

        self._malloc_info.restype = MallocInfo
        process.fmemopen.restype = ctypes.c_void_p
        self._rewind, self._flush = process.rewind, process.fflush
        self._report = ctypes.create_string_buffer(_REPORT_BYTES)
        self._stream = ctypes.c_void_p(
            process.fmemopen(self._report, ctypes.c_size_t(_REPORT_BYTES - 1), b"w")
        )
        if not self._stream:
            raise OSError("the C library could not open a stream in memory")
        self.close = weakref.finalize(self, process.fclose, self._stream)
        self.close.atexit = False  # jobs may still run in daemon threads
        self._slow_reads = 0
        if not (self._sees(1, 100_000) and self._sees(500, 200)):
            self.close()
            raise OSError("the heap belongs to another allocator, such as jemalloc or mimalloc")

    def check_speed(self) -> None:
        """Raise once two readings in a row were slow. One alone may be the machine's."""
        if self._slow_reads >= 2:
            raise SlowHeapError(
                "the heap is so large or fragmented that reading it would pause the worker"
            )

    def bytes_in_use(self) -> int:
        self.check_speed()
        started = thread_time()
        self._rewind(self._stream)
        self._write_report(self._stream)
        self._flush(self._stream)
        # With PYTHONMALLOC=malloc there is no report, and malloc holds the small objects too.
        small = _SMALL_OBJECT_BYTES.search(self._report.value)
        malloc = self._malloc_info()
        small_bytes = int(small[1].replace(b",", b"")) if small else 0
        is_slow = thread_time() - started > _MAX_READ_SECONDS
        self._slow_reads = self._slow_reads + 1 if is_slow else 0
        return int(malloc.uordblks + malloc.hblkhd + small_bytes)

    def _sees(self, count: int, size: int) -> bool:
        # Tried more than once, since another thread may free memory meanwhile.
        for _ in range(3):
            before = self.bytes_in_use()
            blocks = [bytes(size) for _ in range(count)]
            if self.bytes_in_use() - before > len(blocks) * size / 2:
                return True
            del blocks
        return False


def fill_free_lists() -> None:
    """Fill the caches of freed objects, whose contents count as in use.

    Otherwise a leak is served from a cache for nothing, and the job that refills it is charged.
    The amounts are the caches' capacities.
    """
    [({"": None}, [], number + 0.5) for number in range(100)]
    nothing = [None] * 2000
    for length in range(1, 5):
        list(zip(*[nothing] * length))  # noqa: B905
    for length in _CACHED_CHUNK_LENGTHS:
        # Cut down from a larger chunk, since malloc may answer with one of the next size up.
        del bytearray(_UNCACHED_LENGTH)[length:]
