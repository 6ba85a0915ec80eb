"""What workers of format 1 left on a host: files of unsent batches, and status files."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from histostore.journal import endings, files, layout
from histostore.journal.layout import Supervisor
from histostore.journal.reader import DAMAGE, Job, Status
from histostore.reasons import CRASHED
from histostore.storage.schema.tables import Event
from histostore.storage.write.batches import Row

UNSENT_PREFIX = "histostore-unsent-1-"
SUFFIX = ".format-1"
_STATUS_PREFIX = "histostore-1-"
_KEPT_SECONDS = 86_400
# A status file has 2,048 cells of four bytes, and ends with a line for each name.
_PIDS, _CLOSED, _REASON, _ENTRIES, _CELLS_BYTES, _IGNORED = slice(3), 3, 4, 16, 8192, 1 << 31
_NAME_LINE = re.compile(rb'\[\d+, ".*"\]\n')


def unsent(folder: str, store_key: str) -> list[str]:
    paths = files.paths(folder, f"{UNSENT_PREFIX}{os.geteuid()}-{store_key}-")
    return [path for path in paths if not path.endswith(".part")]


def rename_unsent(folder: str, store_key: str, prefix: str) -> None:
    """Put the files out of the sight of their own release's workers, which take no lock."""
    for path in unsent(folder, store_key):
        with suppress(OSError):
            os.rename(path, os.path.join(folder, f"{prefix}{os.urandom(6).hex()}{SUFFIX}"))


def take_crashes(folder: str, store_key: str, supervisor: Supervisor) -> Iterator[Row | Event]:
    """Yield the crash and the lost jobs of a worker that died with its reporter."""
    tag = zlib.crc32(repr((store_key, *supervisor)).encode())
    for path in files.paths(folder, _STATUS_PREFIX):
        name = re.match(rf"(histostore-1-\d+-)owner-(\d+)-{tag}-", os.path.basename(path))
        if not name or files.is_claimed(path):
            continue
        seen_at = files.modified_at(path)
        if not files.remove(path):
            continue
        crashed = []
        for slot in files.paths(folder, f"{name[1]}slot-"):
            with suppress(OSError, *DAMAGE), files.probe(slot) as (descriptor, is_alive):
                data = os.read(descriptor, os.fstat(descriptor).st_size)
                cells = memoryview(data)[:_CELLS_BYTES].cast("I")
                if not is_alive and int(name[2]) in cells[_PIDS] and files.remove(slot):
                    status = Status(cells={layout.SEEN_AT: seen_at})
                    status = replace(status, jobs=tuple(_jobs(data, cells[_ENTRIES:])))
                    yield from endings.lost_jobs(status)
                    crashed += [] if cells[_CLOSED] or cells[_REASON] else [status]
        if crashed:
            yield from endings.restart(supervisor, CRASHED, crashed)


def sweep(folder: str) -> None:
    paths = files.paths(folder, _STATUS_PREFIX)
    files.remove_if_dead([path for path in paths if files.age_seconds(path) > _KEPT_SECONDS])


def _jobs(data: bytes, entries: memoryview) -> Iterator[Job]:
    lines = (json.loads(line) for line in _NAME_LINE.findall(data, _CELLS_BYTES))
    names = {number: (job_class, queue) for number, job_class, queue in lines}
    for entry in entries:
        if pair := names.get(entry % _IGNORED):
            yield Job(*pair, is_ignored=entry >= _IGNORED)
