"""A process's journal: what it is running, and every run that Redis has not confirmed.

A finished run is one ``mmap.write`` into the ring, with no lock. The ring is the only buffer: the
sender and a collector read the same bytes, so they cannot disagree on where a flush ended.
"""

import json
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from histostore.journal import layout, records, rows
from histostore.journal.file import JournalFile
from histostore.journal.layout import Identity, Names, frame
from histostore.journal.locking import locked
from histostore.journal.processes import peak_bytes, resident_bytes
from histostore.journal.reader import Status, decode, frames_in, names_in
from histostore.journal.work import Work
from histostore.names import printable
from histostore.storage.schema.tables import OTHER, Event
from histostore.storage.write.batches import Row

if TYPE_CHECKING:
    from histostore.recording.run import Run

log = logging.getLogger("histostore")

MAX_SERIES = 2000
_ENTRIES = tuple(reversed(range(layout.ENTRY_COUNT)))
# With this much waiting, the sender is woken. With twice as much, the recording thread sums it up.
_WAKE_BYTES = 4 << 20
# Only the GIL makes ``mmap.write`` one step for other threads.
_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


class Journal:
    """Making one opens nothing. Until ``open``, and if that fails, it lives in memory alone."""

    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        # By queue, then by job class: two lookups of cached string hashes beat building a tuple.
        # A scheduled run's number is not here.
        self.numbers: dict[str, dict[str, int]] = {}
        self.items: deque[Row | Event] = deque()
        # The stacks that were written since the last flush. A failure refers to one of them.
        self.stacks: dict[bytes, int] = {}
        self.work = Work()
        # The runs in progress, without those that are steps of another. See Run._key.
        self.running: dict[object, Run] = {}
        self.free_entries = [*_ENTRIES]
        self.wake_sender: Callable[[], None] = lambda: None
        self._use(JournalFile())
        self._names: dict[int, Names] = {}
        self._by_names: dict[Names, int] = {}
        self._chunks: list[bytes] = []  # former rings
        self._summed_runs = self._chunk_bytes = 0
        self._ended: list[float] = []
        self._known_tail = 0.0
        self._has_warned = self._has_last_peak = False
        # Held while the tail is written. A signal handler finds it taken by its own thread.
        self._lock = threading.RLock()
        self._is_writing = False

    def _use(self, file: JournalFile) -> None:
        self.file = file
        self.entry_starts = memoryview(file.map)[layout.STARTS : layout.NUMBERS].cast("d")
        self.entry_numbers = memoryview(file.map)[layout.NUMBERS : layout.DETAILS].cast("H")
        self.write: Callable[[bytes], int] = file.map.write if _HAS_GIL else self._write_locked

    @locked
    def _write_locked(self, record: bytes) -> int:
        return self.file.map.write(record)

    def open(self, path: str, pids: tuple[int, int, int]) -> None:
        """Move into a file. Raises OSError if it cannot."""
        file = JournalFile(path)
        file.note_life()
        file.cells[layout.START_BYTES] = file.cells[layout.MEMORY_BYTES] = resident_bytes()
        # The pid comes last, and tells readers that the file is ready.
        file.cells[layout.GRANDPARENT_PID], file.cells[layout.PARENT_PID] = pids[2], pids[1]
        file.cells[layout.PID] = pids[0]
        memory = self.file.map
        self._use(file)
        if early := memory[layout.RING : memory.tell()]:  # a signal handler's runs
            self._chunks.append(early)

    def detach(self) -> None:
        """Leave the file as it is. Runs in flight, as in a forked child, end in memory."""
        file = self.file
        self._use(JournalFile())
        file.close()

    @property
    def is_interrupted(self) -> bool:
        """Whether the caller is a signal handler that stopped its thread in mid-write."""
        return self._lock._is_owned()  # type: ignore[attr-defined, no-any-return]

    def set_identity(self, identity: Identity) -> None:
        self.identity = identity
        self._alone(lambda: self.file.append(_json_frame(layout.IDENTITY, identity)))

    @locked
    def add_name(self, job_class: str, queue: str, schedule: str | None) -> int:
        """Return the number that stands for these checked names."""
        names = job_class, queue, schedule
        if names not in self._by_names and len(self._names) >= MAX_SERIES:
            self._warn_of_names(job_class)
            names = OTHER, queue if queue in self.numbers else OTHER, None
        if not (number := self._by_names.get(names, 0)):
            number = len(self._names) + 1
            while self._names.setdefault(number, names) is not names:  # a signal handler's
                number += 1
            self._alone(lambda: self.file.append(_json_frame(layout.NAMES, [[number, *names]])))
        self._learn(number, names)
        return number

    def _learn(self, number: int, names: Names) -> None:
        self._names[number], self._by_names[names] = names, number
        of_queue = self.numbers.setdefault(names[1], {})
        if names[2] is None:
            of_queue[names[0]] = number

    def describe_entry(
        self, entry: int, wait_seconds: float | None, job_id: str | None, tenant: str | None
    ) -> None:
        if entry < layout.DETAIL_COUNT:
            layout.DETAIL.pack_into(
                self.file.map,
                layout.DETAILS + entry * layout.DETAIL.size,
                -1.0 if wait_seconds is None else wait_seconds,
                job_id.encode() if job_id else b"",
                tenant.encode() if tenant else b"",
            )
            self.entry_numbers[entry] |= layout.DETAILED

    def names_of_run_at(self, clock: float) -> tuple[str, str] | None:
        """Name a run that has just ended, and was in progress at this instant."""
        number = records.number_of_run_at(self.file.map, layout.RING, clock, time.perf_counter())
        names = self._names.get(number or 0)
        return names and names[:2]

    def note_memory(self) -> None:
        """Keep the resident size for whoever finds the process dead, until its end is noted."""
        size_bytes = resident_bytes()  # first, since another thread may note the end meanwhile
        if not (self._has_last_peak or self.file.cells[layout.REASON]):
            self.file.cells[layout.MEMORY_BYTES] = size_bytes

    def write_last_peak(self, at_start_bytes: int | None, limit_bytes: int | None) -> None:
        """Say which job took the memory over its limit, how high, and from where."""
        self._has_last_peak = True
        cells, peak = self.file.cells, peak_bytes()
        cells[layout.MEMORY_BYTES], cells[layout.LIMIT_BYTES] = peak, limit_bytes or 0
        cells[layout.LAST_RISE_BYTES] = max(peak - (at_start_bytes or resident_bytes()), 0)
        was_over_before = limit_bytes and (at_start_bytes or 0) > limit_bytes
        if self.free_entries and not was_over_before:
            cells[layout.LAST_JOB] = self.entry_numbers[self.free_entries[-1]] % layout.DETAILED

    def add_to_full_ring(self, record: bytes) -> None:
        """For a record that ``write`` has refused with ValueError. It never waits for Redis."""
        if not self._alone(lambda: self._empty_ring(record)):
            self._chunks.append(record)
        elif self._chunk_bytes > 2 * _WAKE_BYTES:
            self._alone(self._sum_up)
        elif self._chunk_bytes > _WAKE_BYTES:
            self.wake_sender()

    def take(self) -> list[Row | Event]:
        """Remove and return all that was recorded. The file keeps it until the next ``save``."""
        with self._lock:
            if self.file.map.tell() > layout.RING:
                self._alone(lambda: self._empty_ring(b""))
            chunks, self._chunks = self._chunks, []
            self._chunk_bytes = self._summed_runs = 0
            self.stacks.clear()
            items = [self.items.popleft() for _ in range(len(self.items))]
        self.work.forget_old()
        # A thread may have written its run, and not yet have cleared its entry.
        starts = {*self.entry_starts}
        ending = starts - {0, *(run.started for run in self.running.copy().values())}
        self._ended = [
            started
            for started in ending
            if started in self._ended or any(layout.CELL.pack(started) in each for each in chunks)
        ]
        return [*rows.summarise(chunks, self._names, self.identity.worker_name, self.work), *items]

    def save(self, unsent: bytes, count_runs: Callable[[], int], adopted: list[str]) -> bool:
        """Put the unsent rows in the place of all that was taken. False if the folder has no room.

        The file then holds none of it, since a collector would send again what has been sent.
        """

        def write() -> bool:
            file, chunk = self.file, b"".join(self._chunks)
            frames = self._essentials() + _json_frame(layout.ENDED, self._ended)
            more = frame(layout.UNSENT, unsent) + _json_frame(layout.ADOPTED, adopted)
            more += frame(layout.RUNS, layout.CELL.pack(-1), chunk)
            if not file.replace_tail(frames + more):
                unsaved_runs = self._summed_runs + count_runs() + records.count(chunk)
                file.cells[layout.UNSAVED_RUNS], file.cells[layout.TAIL] = unsaved_runs, 0
                if not file.replace_tail(frames + more):
                    file.replace_tail(frames)
                    return False
            file.cells[layout.UNSAVED_RUNS] = self._summed_runs
            return True

        return self.file.path is not None and self._alone(write)

    def catch_up_with_child(self) -> bool:
        """Go on from where a child left off. False if it did more than add names and runs."""
        mapped, cells = self.file.map, self.file.cells
        ends = records.whole_records(mapped, mapped.tell())
        mapped.seek(max(ends, default=mapped.tell()))
        if cells[layout.TAIL] != self._known_tail:
            self._known_tail = cells[layout.TAIL]
            tail = self.file.read_tail()
            if any(kind == layout.UNSENT for kind, _ in frames_in(tail)):
                return False
            for number, names in names_in(tail).items():
                self._learn(number, names)
        return bool(cells[layout.TAIL]) and not cells[layout.RING_NUMBER]

    def status(self) -> Status:
        """Say what another process would read, but for the runs."""
        return decode(self.file.path or "", self.file.map[: layout.RING], self._essentials())

    def size_bytes(self) -> int:
        """What unsent runs take on the heap, which is no job's growth."""
        return sum(map(sys.getsizeof, self._chunks))

    @locked
    def _alone(self, write: Callable[[], bool | None]) -> bool:
        """Run ``write`` with nobody else writing. False if it says so, or interrupts another."""
        if self._is_writing:
            return False
        try:
            self._is_writing = True
            return write() is not False
        finally:
            self._is_writing = False

    def _empty_ring(self, record: bytes) -> None:
        """A time limit's signal may raise on any line. The next call then does this again."""
        mapped, cells = self.file.map, self.file.cells
        end = layout.MAPPED_BYTES - len(mapped.read())  # from here on, every write is refused
        ring, number = mapped[layout.RING : end], cells[layout.RING_NUMBER]
        has_room = not self._summed_runs  # or else the tail is as long as it may get
        is_saved = has_room and self.file.append(
            frame(layout.RUNS, layout.CELL.pack(number), ring, record)
        )
        unsaved_runs = 0 if is_saved or self.file.path is None else records.count(ring + record)
        zeros, size_bytes = bytes(end - layout.RING), len(ring) + len(record)
        # No call and no `if` in these five: those are where CPython runs a signal handler.
        self._chunks += ring, record
        self._chunk_bytes += size_bytes
        cells[layout.UNSAVED_RUNS] += unsaved_runs
        mapped[layout.RING : end] = zeros
        cells[layout.RING_NUMBER] = number + 1
        mapped.seek(layout.RING)

    def _sum_up(self) -> None:
        """Bound the memory and the file of a process whose sender cannot keep up."""
        chunks = self._chunks[:]
        items = rows.summarise(chunks, self._names, self.identity.worker_name, self.work)
        runs, taken = rows.runs_in(items), slice(len(chunks))
        self.items += items
        del self._chunks[taken]
        self._chunk_bytes = 0
        self._summed_runs += runs
        self.stacks.clear()

    def _essentials(self) -> bytes:
        names = [[number, *names] for number, names in self._names.copy().items()]
        return _json_frame(layout.IDENTITY, self.identity) + _json_frame(layout.NAMES, names)

    def _warn_of_names(self, job_class: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "histostore has seen %s pairs of job class and queue in this process. New "
                "ones, such as %s, count under %s. Keep ids and arguments out of names. To tell "
                "customers apart, give runs a tenant.",
                f"{MAX_SERIES:,}",
                printable(job_class),
                OTHER,
            )


def _json_frame(kind: bytes, document: object) -> bytes:
    return frame(kind, json.dumps(document).encode())
