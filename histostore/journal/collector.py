"""Takes over the journals of dead processes, whoever finds them: parent, sibling or successor.

One collector at a time works in a folder. It adds the files to its own unsent rows, saves that with
their names, and removes them last. So a kill at any point leaves each run in exactly one journal.
"""

import logging
import os
import secrets
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

from histostore.journal import endings, files, format_1, layout, reader, rows
from histostore.journal.journal import Journal
from histostore.journal.processes import process_id
from histostore.journal.reader import Status
from histostore.journal.unsent import Unsent
from histostore.journal.work import parse_snapshot
from histostore.reasons import CRASHED, SHUTDOWN, STOP_TIMEOUT
from histostore.settings import Settings
from histostore.storage.write.live import LiveCommands

log = logging.getLogger("histostore")

# However many processes a host has, about this many look at all its journals in a flush interval.
_SEARCHES_PER_INTERVAL = 8
_UNFINISHED_SECONDS = 60
_EXPLANATION_SECONDS = 30
_ABANDONED_SECONDS = 30 * 86_400


class Collector:
    """Collects the files of one user for one store, which ``key`` stands for."""

    def __init__(self, settings: Settings, journal: Journal, folder: str, key: str) -> None:
        self.folders = {folder}  # a reporter adds its supervisor's
        self.key = key
        self._journal = journal
        self._settings = settings
        self._prefix = files.journal_prefix(key)
        self._marker = f"histostore-2-collector-{os.geteuid()}-{key}"

    def has_work(self, *, is_thorough: bool) -> bool:
        """Look at this process's children and, if thorough or now and then, at all others."""
        for folder in self.folders.copy():
            paths = files.paths(folder, self._prefix)
            # The application's own random numbers stay as they would be.
            if not is_thorough and secrets.randbelow(len(paths) or 1) >= _SEARCHES_PER_INTERVAL:
                paths = [path for path in paths if path.endswith(files.child_suffix(os.getpid()))]
            if not all(map(files.is_locked, paths)) or format_1.unsent(folder, self.key):
                return True
        return False

    def collect(self, unsent: Unsent, save: Callable[[list[str]], None]) -> bool:
        """Return whether no folder was busy."""
        is_complete = True
        for folder in self.folders.copy():
            with ExitStack() as stack:
                try:
                    marker = files.claim(os.path.join(folder, self._marker))
                except OSError:
                    continue  # a folder that is read-only would keep its files too
                if marker is None:
                    is_complete = False
                    continue
                stack.callback(files.release, *marker)
                format_1.rename_unsent(folder, self.key, self._prefix)
                if paths := self._load(folder, unsent):
                    save(paths)
                for path in paths:
                    files.remove(path)
        return is_complete

    def sweep(self) -> None:
        """Remove dead processes' markers, and the files of stores that nobody writes to."""
        for folder in self.folders.copy():
            files.remove_if_dead(files.paths(folder, "histostore-2-"))
            format_1.sweep(folder)
            for prefix in (files.JOURNAL_PREFIX, format_1.UNSENT_PREFIX):
                for path in files.paths(folder, f"{prefix}{os.geteuid()}-"):
                    is_old = self.key not in path and files.age_seconds(path) > _ABANDONED_SECONDS
                    if is_old and not files.is_locked(path) and files.remove(path):
                        log.warning("histostore removed %s: nobody took its runs in 30 days", path)

    def _load(self, folder: str, unsent: Unsent) -> list[str]:
        paths = [path for path in files.paths(folder, self._prefix) if files.is_this_users(path)]
        journals = [path for path in paths if not path.endswith(format_1.SUFFIX)]
        everyone = reader.read_all(journals, whole_if_alive=False)
        # The collector before this one may have been killed between saving and removing.
        for status in reader.read_all(s.path for s in everyone if s[layout.IS_ADOPTING]):
            for path in {*status.adopted} & {*paths}:
                files.remove(path)
        awaited = {s.path for s in everyone if s.is_alive or _is_awaited(s, everyone)}
        taken, dead = [], []
        for path in {*paths} - awaited:
            try:
                if path.endswith(format_1.SUFFIX):
                    with suppress(OSError), open(path, "rb") as file:
                        unsent.load(file.read())
                elif (found := reader.read(path, take=True)) and not found.is_alive:
                    self._add_runs(found, unsent)
                    dead.append(replace(found, chunks=(), unsent=b""))
                elif found or files.age_seconds(path) < _UNFINISHED_SECONDS:
                    continue
            except (*reader.DAMAGE, zlib.error) as error:
                if files.is_locked(path):
                    continue  # a new process was writing it
                log.warning("histostore lost the runs in a damaged file, %s: %r", path, error)
            taken.append(path)
        for owner, reason, statuses in _restarts(dead, everyone):
            if owner.identity.supervisor is not None:
                unsent.add_all(endings.restart(owner.identity.supervisor, reason, statuses))
            if self._settings.live:  # so that the worker is not also listed as vanished
                explain = LiveCommands(self._settings).explain
                for status in statuses:
                    worker_id = f"{status.identity.worker_id:x}"
                    unsent.commands.append(explain(worker_id, status.last_runs))
        return taken

    def _add_runs(self, status: Status, unsent: Unsent) -> None:
        is_same_worker = status.identity.worker_id == self._journal.identity.worker_id
        if work := self._journal.work if is_same_worker else None:
            work.absorb(parse_snapshot(status.snapshot).get("work"))
        items = rows.summarise(status.chunks, status.names, status.identity.worker_name, work)
        items += endings.lost_jobs(status, work)
        if unsaved_runs := status[layout.UNSAVED_RUNS]:
            message = "histostore lost %s runs of %s, which died when its journal had no room."
            log.warning(message, f"{unsaved_runs:,}", status.identity.worker_name)
            items.append(rows.drop_row(unsaved_runs, status.ended_at))
        for line in zlib.decompress(status.unsent).splitlines() if status.unsent else ():
            unsent.load(line)
        unsent.add_all(items)


def _is_awaited(status: Status, everyone: list[Status]) -> bool:
    """Whether a living reporter or parent has yet to say how it ended, or to count its runs."""
    if status[layout.FOUND_AT] and time.time() - status[layout.FOUND_AT] > _EXPLANATION_SECONDS:
        return False
    is_another_s = status.ancestors[0] != os.getpid()
    parent = _parent_of(status, everyone) if status[layout.AWAITS_PARENT] or is_another_s else None
    is_awaited = parent is not None and parent.is_alive and not parent[layout.IS_CLOSED]
    if not (is_awaited or status[layout.IS_SEEN_BY_REPORTER]):
        folder = os.path.dirname(status.path)
        is_awaited = files.is_watched(folder, *status.ancestors, namespace=status.namespace)
    if is_awaited and not status[layout.FOUND_AT]:
        reader.note(status.path, {layout.FOUND_AT: time.time()})
    return is_awaited


def _parent_of(status: Status, everyone: list[Status]) -> Status | None:
    """A restarted container can have the same pids, but its workers have other ids."""
    for each in everyone:
        if each.pid == status.ancestors[0]:
            for parent in reader.read_all([each.path]) if each.is_alive else [each]:
                is_same_worker = parent.identity.worker_id == status.identity.worker_id
                if is_same_worker and parent.identity.supervisor:
                    return parent
    return None


def _owner_of(status: Status, everyone: list[Status]) -> Status | None:
    """Find the journal that has the names under which this process's end is a restart."""
    if status.identity.is_worker:
        return status if status.identity.supervisor else _parent_of(status, everyone)
    for each in everyone:  # a reporter that died with its workers
        watched_pid = 0 if each[layout.IS_CLOSED] else each.identity.watched_pid
        is_neighbour = each.path != status.path and each.namespace == status.namespace
        if is_neighbour and watched_pid and watched_pid in status.ancestors:
            return each
    return None


def _restarts(
    dead: list[Status], everyone: list[Status]
) -> Iterator[tuple[Status, str, list[Status]]]:
    """A worker that died whole, as when its container was killed, is one restart."""
    together: dict[int, list[Status]] = defaultdict(list)
    owners = {}
    for status in dead:
        reason = endings.reason_of(status) or (SHUTDOWN if status[layout.IS_CLOSED] else CRASHED)
        owner = None if status[layout.IS_END_RECORDED] else _owner_of(status, everyone)
        if owner is None or reason == SHUTDOWN:
            continue
        worker_id, main_pid = owner.identity.worker_id, owner.identity.main_pid
        is_gone = not owner.is_alive and (
            owner.pid == main_pid or process_id(main_pid) != worker_id
        )
        if is_gone and status.reason in (None, SHUTDOWN):
            together[worker_id].append(status)
            owners[worker_id] = owner
        else:
            yield owner, reason, [status]
    for worker_id, statuses in together.items():
        if not any(each.reason == SHUTDOWN for each in (owners[worker_id], *statuses)):
            yield owners[worker_id], CRASHED, statuses
        elif any(status.jobs for status in statuses):
            yield owners[worker_id], STOP_TIMEOUT, statuses
