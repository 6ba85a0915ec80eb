"""Crashes that take the reporter with them, as when a container is killed for its memory."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from dataclasses import replace

from histostore.fleet.deaths import Worker
from histostore.fleet.writer import FleetWriter
from histostore.journal import files, status_reader
from histostore.journal.status_reader import DeadOwner, Status
from histostore.reasons import CRASHED


class PreviousWorkerCheck:
    """Records the crash of the last reporter of this identity, and leaves a file for the next.

    The file's lock tells whether its reporter is alive, which a pid cannot across namespaces.
    """

    def __init__(self, writer: FleetWriter, identity: tuple[str, ...], folders: list[str]) -> None:
        self._writer = writer
        self._tag = zlib.crc32(repr(identity).encode())
        self._folders = folders
        self._files: list[tuple[int, str]] = []

    def start(self, supervisor_pid: int) -> None:
        for folder in self._folders:
            for owner in status_reader.dead_owners(folder):
                if owner.tag == self._tag:
                    self._record(owner, status_reader.read_every_namespace(folder))
            with suppress(OSError):  # the workers warn of a folder that cannot be written
                self._files.append(status_reader.own(folder, supervisor_pid, self._tag))

    def renew(self) -> None:
        for descriptor, _ in self._files:
            os.utime(descriptor)

    def close(self) -> None:
        while self._files:
            files.release(*self._files.pop())

    def _record(self, owner: DeadOwner, statuses: list[Status]) -> None:
        dead = [s for s in statuses if owner.owns(s) and not s.is_alive and not s.is_watched]
        if not files.remove(owner.path):
            return  # another successor has it
        own = next((status for status in dead if status.pid == owner.supervisor_pid), None)
        for status in dead:
            files.remove(status.path)
            # A supervisor that counts its workers' lost jobs itself has died with them.
            self._writer.add_lost_jobs(status, always=status is not own)
        crashed = [status for status in dead if not status.was_closed and status.reason is None]
        if crashed and not (own and own.reason):
            self._writer.add_restart(_as_one_worker(crashed, own), CRASHED)


def _as_one_worker(crashed: list[Status], own: Status | None) -> Worker:
    leakiest = max(crashed, key=lambda status: status.leak_bytes)
    jobs = tuple(job for status in crashed for job in status.jobs)
    # Only a worker that is its own reporter keeps the memory in its file up to date.
    memory_bytes = own.memory_bytes if own else None
    status = replace(leakiest, jobs=jobs, memory_bytes=memory_bytes)
    return Worker(status.pid, status=status)
