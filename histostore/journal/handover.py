"""Files in which a process leaves what it could not send, for another on this machine."""

from __future__ import annotations

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress

from histostore.journal import files

_PREFIX = "histostore-unsent-1-"
_UNFINISHED = ".part"
_MAX_FILES = 20
_MAX_BYTES = 4_000_000
_ABANDONED_SECONDS = 30 * 86_400

_log = logging.getLogger("histostore")


class Handover:
    """The files of one user for one store, which ``key`` stands for."""

    def __init__(self, folder: str, key: str) -> None:
        self.folder = folder
        self.key = key
        self._prefix = f"{_PREFIX}{os.geteuid()}-{key}-"
        self._marker: tuple[int, str] | None = None

    def leave(self, data: bytes) -> None:
        """Write a file, which appears whole or not at all. Raises OSError if it cannot."""
        descriptor, path = tempfile.mkstemp(_UNFINISHED, self._prefix, self.folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.rename(path, path.removesuffix(_UNFINISHED))
        except OSError:
            files.remove(path)
            raise

    def take(self) -> Iterator[tuple[bytes, float]]:
        """Yield each file's bytes and age in seconds. Only one process ever gets a file."""
        for path in self.waiting():
            with suppress(OSError), files.probe(path) as (descriptor, _):
                file = os.fstat(descriptor)
                if file.st_uid == os.geteuid():
                    data = os.read(descriptor, file.st_size)
                    if files.remove(path):
                        yield data, time.time() - file.st_mtime

    def waiting(self) -> list[str]:
        paths = files.paths(self.folder, self._prefix)
        return [path for path in paths if not path.endswith(_UNFINISHED)]

    def is_full(self) -> bool:
        """Tell whether the files should be merged into one before another is added."""
        waiting, size_bytes = self.waiting(), 0
        for path in waiting:
            with suppress(OSError):
                size_bytes += os.path.getsize(path)
        return len(waiting) >= _MAX_FILES or size_bytes > _MAX_BYTES

    def collect_from_children(self) -> None:
        """Tell this process's children that it delivers what they leave."""
        with suppress(OSError):
            self._marker = self._marker or files.claim(self._marker_path(os.getpid()))

    def stop_collecting(self) -> None:
        marker, self._marker = self._marker, None
        if marker is not None:
            files.release(*marker)

    def parent_collects(self) -> bool:
        return files.is_claimed(self._marker_path(os.getppid()))

    def sweep(self) -> None:
        """Remove dead processes' markers, and the files of stores that nobody writes to."""
        files.remove_if_dead(files.paths(self.folder, f"{files.pid_prefix()}collector-"))
        for path in files.paths(self.folder, f"{_PREFIX}{os.geteuid()}-"):
            is_ours = path.startswith(os.path.join(self.folder, self._prefix))
            with suppress(OSError):
                is_old = os.path.getmtime(path) < time.time() - _ABANDONED_SECONDS
                if is_old and (not is_ours or path.endswith(_UNFINISHED)) and files.remove(path):
                    _log.warning("histostore removed %s: no process took its runs in 30 days", path)

    def _marker_path(self, pid: int) -> str:
        name = f"{files.pid_prefix()}collector-{pid}-{os.geteuid()}-{self.key}"
        return os.path.join(self.folder, name)
