"""The file behind a process's journal. Without one, the same bytes are kept in memory."""

import fcntl
import mmap
import os
import time
from contextlib import suppress

from histostore.journal import files, layout

# A longer tail is written only while the folder has room for new processes and other programs.
_OWN_TAIL_BYTES = 28_672
_RESERVED_BYTES = 16 << 20


class JournalFile:
    """A store into the map takes no system call, and survives any end of the process."""

    def __init__(self, path: str | None = None) -> None:
        """Raises OSError if the file cannot be made."""
        self.path = path
        self._descriptor = -1
        if path is None:
            self._view(mmap.mmap(-1, layout.MAPPED_BYTES, mmap.MAP_PRIVATE))
            return
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self._opened = os.fstat(self._descriptor)
            # Written out rather than left sparse: on a full disk a store into a hole is SIGBUS.
            self._write(bytes(layout.MAPPED_BYTES), 0)
            # Opened again, since a map would keep the lock for as long as any fork keeps the map.
            with open(path, "r+b") as file:
                self._view(mmap.mmap(file.fileno(), layout.MAPPED_BYTES))
        except OSError:
            files.remove(path)
            os.close(self._descriptor)
            raise

    def _view(self, mapped: mmap.mmap) -> None:
        self.map = mapped
        mapped.seek(layout.RING)
        self.cells = memoryview(mapped)[: layout.HEADER_BYTES].cast("d")

    def note_life(self) -> None:
        if self.path is not None and not self._has_descriptor():
            self.remove()  # its lock is gone too, so it would be collected under this process
        self.cells[layout.SEEN_AT], self.cells[layout.SEEN_CLOCK] = time.time(), time.perf_counter()

    def write_snapshot(self, data: bytes) -> None:
        data = layout.SNAPSHOT_LENGTH.pack(len(data)) + data
        self.map[layout.SNAPSHOT : layout.SNAPSHOT + len(data)] = data

    def append(self, frames: bytes) -> bool:
        """Add to the tail, wholly or not at all."""
        start, end = self._tail
        return self._commit(frames, end, start)

    def replace_tail(self, frames: bytes) -> bool:
        """A kill leaves the old tail or the new one, since the two never overlap."""
        start, end = self._tail
        if len(frames) > start and not self._commit(frames, end, end):
            return False
        # It ends up at the front where it can, so that the file shrinks.
        if len(frames) <= self._tail[0] and not self._commit(frames, 0, 0):
            return len(frames) > start
        with suppress(OSError):
            os.ftruncate(self._descriptor, layout.MAPPED_BYTES + self._tail[1])
        return True

    def read_tail(self) -> bytes:
        start, end = self._tail
        return os.pread(self._descriptor, end - start, layout.MAPPED_BYTES + start)

    def lock_again(self) -> bool:
        """Take back a file that was unlocked. False means that a collector was quicker."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return not self.cells[layout.IS_TAKEN]

    def unlock(self) -> None:
        """Offer the file to collectors, as the end of its process would."""
        if self.path is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def remove(self) -> None:
        if self.path is not None:
            files.remove(self.path)
        self.close()

    def close(self) -> None:
        """A fork may call this too: the lock lasts for as long as any process has it open."""
        descriptor = self._descriptor if self._has_descriptor() else -1
        self._descriptor, self.path = -1, None
        if descriptor >= 0:
            os.close(descriptor)

    def _has_descriptor(self) -> bool:
        """An application may close every descriptor, and get our number for a file of its own."""
        try:
            return bool(self.path) and os.path.samestat(os.fstat(self._descriptor), self._opened)
        except OSError as error:
            _let_time_limit_pass(error)
            return False

    @property
    def _tail(self) -> tuple[int, int]:
        return divmod(int(self.cells[layout.TAIL]), layout.TAIL_LIMIT)

    def _commit(self, frames: bytes, offset: int, start: int) -> bool:
        end = offset + len(frames)
        try:
            if end >= layout.TAIL_LIMIT or not self._has_descriptor():
                return False
            if end > _OWN_TAIL_BYTES:
                room = os.fstatvfs(self._descriptor)
                reserved_bytes = min(_RESERVED_BYTES, room.f_blocks * room.f_frsize // 4)
                if room.f_blocks and room.f_bavail * room.f_frsize - len(frames) < reserved_bytes:
                    return False
            self._write(frames, layout.MAPPED_BYTES + offset)
        except OSError as error:
            _let_time_limit_pass(error)
            return False
        self.cells[layout.TAIL] = start * layout.TAIL_LIMIT + end
        return True

    def _write(self, data: bytes, offset: int) -> None:
        while data:
            written = os.pwrite(self._descriptor, data, offset)
            data, offset = data[written:], offset + written


def _let_time_limit_pass(error: OSError) -> None:
    """A signal handler may raise TimeoutError at any line, and that belongs to the job."""
    if error.errno is None:
        raise error
