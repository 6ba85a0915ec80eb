"""Keeps the store's copy of a scheduler's schedules up to date, from a thread of its own."""

import heapq
import logging
import math
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from histostore.errors import StoreError
from histostore.process.runtime import runtime
from histostore.settings import Settings
from histostore.storage.connection import Connection
from histostore.storage.read.live import LiveReader
from histostore.storage.read.schedules import ScheduleReader
from histostore.storage.schema.schedules import (
    RECENT_DUE_TIMES,
    Definition,
    StoredSchedule,
)
from histostore.storage.write.schedules import ScheduleWriter

log = logging.getLogger("histostore")

# Due times are stored ahead, so that they are known when their scheduler is dead.
_DUE_TIMES_AHEAD = 64
_AHEAD_SECONDS = 8 * 86_400
_SCANNED_SECONDS = 35 * 86_400
# This restores schedules that Redis has lost.
_REWRITE_SECONDS = 300
_CLAIM_INTERVALS = 3
_OTHERS_WAIT_INTERVALS = 9

_wanted: set[Callable[[], None]] = set()


class Declared(NamedTuple):
    """`due_after` yields the due times after an instant, and first any that is overdue."""

    definition: Definition
    due_after: Callable[[float], Iterable[float]] = lambda at: ()
    # What due_after depends on, beside the definition.
    revision: object = None
    # It is so long overdue that its scheduler cannot be running.
    is_stalled: bool = False


# The schedules of each scheduler that can be seen. Those of one that is left out stay as they are.
Read = Callable[[], Mapping[str, Sequence[Declared]]]


def every(seconds: float) -> str:
    """Put an interval into words, exactly."""
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    unit, length = next((each for each in units if seconds % each[1] == 0), ("s", 1))
    return f"every {seconds / length:g} {unit}"


def in_words(fields: Mapping[str, Any]) -> str:
    """Put those fields of a cron line that are given into words. Each has one value or several."""
    words = [
        f"{name.replace('_', ' ')} "
        + (str(each) if isinstance(each, str | int) else ",".join(map(str, sorted(each))))
        for name, each in fields.items()
        if each not in (None, "*")
    ]
    return ", ".join(words) or "every minute"


def minutes_where(is_due: Callable[[float], bool]) -> Callable[[float], Iterator[float]]:
    """Make a `due_after` for a framework that only tells whether a given minute is due."""
    return lambda at: filter(is_due, islice(count((at // 60 + 1) * 60, 60), _SCANNED_SECONDS // 60))


def start_declaring(
    role: str, read: Read, is_ignored: Callable[[str], bool], *, of_scheduler: bool
) -> None:
    """Run a `Declarer` until `stop_declaring`, and a new one whenever the settings change."""

    def read_recorded() -> dict[str, list[Declared]]:
        return {
            scheduler: [each for each in found if not is_ignored(each.definition.job_class)]
            for scheduler, found in read().items()
        }

    def run() -> None:
        def is_wanted() -> bool:
            return run in _wanted and runtime().settings == settings

        while run in _wanted:
            if (settings := runtime().settings).enabled:
                Declarer(settings, role, read_recorded, of_scheduler=of_scheduler).run(is_wanted)
            else:
                time.sleep(settings.sample_interval)

    if runtime().settings.enabled:
        _wanted.add(run)
        threading.Thread(target=run, name="histostore-schedules", daemon=True).start()


def stop_declaring() -> None:
    _wanted.clear()


class Declarer:
    """`role` is shared by the processes that would declare the same.

    A process that is not `of_scheduler` is a worker that has the same configuration. Its word
    counts only while no scheduler runs.
    """

    def __init__(self, settings: Settings, role: str, read: Read, *, of_scheduler: bool) -> None:
        self._settings, self._read, self._of_scheduler = settings, read, of_scheduler
        self._role = f"{role} {of_scheduler}"
        self._connection = Connection(settings)
        self._reader = ScheduleReader(self._connection, settings.namespace)
        self._writer = ScheduleWriter(self._connection, settings.namespace)
        self._started, self._token = time.monotonic(), uuid.uuid4().hex
        # By scheduler: what was last written, and until when that needs no renewal.
        self._written: dict[str, tuple[object, float]] = {}
        self._ahead: dict[str, tuple[object, list[int], float]] = {}

    def run(self, is_wanted: Callable[[], bool]) -> None:
        interval, is_failing = self._settings.sample_interval, False
        time.sleep(min(interval, 1))
        while is_wanted():
            is_chosen = True
            try:
                is_chosen, is_failing = self.declare(), False
            except StoreError:
                self._connection.close()  # the sender logs trouble with Redis
            except Exception as error:
                if not is_failing:
                    # The error's text may quote a URL, with its password.
                    log.warning("histostore cannot read the schedules: %s", type(error).__name__)
                is_failing = True
            time.sleep(interval * (1 if is_chosen else _OTHERS_WAIT_INTERVALS))
        self._connection.close()

    def declare(self, now: float | None = None) -> bool:
        """Store what has changed. False means that another process speaks for this one."""
        now = now or LiveReader(self._connection, self._settings.namespace).now()
        claim_seconds = _CLAIM_INTERVALS * self._settings.sample_interval + 1
        started_at = now - (time.monotonic() - self._started)
        if not self._writer.claim(self._role, started_at, self._token, claim_seconds):
            self._written.clear()
            return False
        found = self._read()
        working = [name for name, own in found.items() if not any(each.is_stalled for each in own)]
        if self._of_scheduler and working:
            self._writer.note_running(working, now + claim_seconds)
        running = set() if self._of_scheduler else self._reader.running_schedulers(now)
        for scheduler, schedules in found.items():
            declared = _by_name(schedules)
            state = scheduler in running, [(each[0], each.revision) for each in declared.values()]
            written, until = self._written.get(scheduler, (None, 0))
            if state != written or now >= until:
                until = self._write(scheduler, declared, now, is_deferring=scheduler in running)
                self._written[scheduler] = state, until
        return True

    def _write(
        self, scheduler: str, declared: dict[str, Declared], now: float, *, is_deferring: bool
    ) -> float:
        """Return when this is needed again."""
        stored, names = self._reader.declared(), set(declared)
        own = {name for name, each in stored.items() if each.scheduler == scheduler}
        if not self._of_scheduler:
            # A scheduler may have schedules that workers never knew, and its own copies of others.
            own &= self._writer.known_to_workers(scheduler, names, own)
            if is_deferring:
                return now + _REWRITE_SECONDS
            declared = {
                name: each
                for name, each in declared.items()
                if name not in stored or stored[name].definition.source == each.definition.source
            }
        self._ahead = {name: self._ahead[name] for name in self._ahead.keys() & stored.keys()}
        merged = [
            _merge(stored.get(name), each.definition, scheduler, self._due_times(each, now), now)
            for name, each in declared.items()
        ]
        changed = [each for each in merged if each != stored.get(each.definition.name)]
        self._writer.remove(own - names)
        self._writer.save(changed, declared.keys() - stored.keys())
        return min([now + _REWRITE_SECONDS, *(self._ahead[name][2] for name in declared)])

    def _due_times(self, declared: Declared, now: float) -> list[int]:
        """Ask the framework again when the schedule has changed, or half of them have passed."""
        definition, version = declared.definition, (declared.definition, declared.revision)
        known, due_times, renew_at = self._ahead.get(definition.name, (None, [], 0.0))
        if known != version or now >= renew_at:
            due_times = []
            after = max(now, (definition.starts_at or 0) - 1)
            for at in islice(declared.due_after(after), _DUE_TIMES_AHEAD):
                if at >= (definition.ends_at or math.inf):
                    break
                due_times.append(int(at))
                if at > now + _AHEAD_SECONDS:
                    break
            renew_at = min([now + 86_400, *due_times[len(due_times) // 2 :]])
            self._ahead[definition.name] = version, due_times, renew_at
        return due_times


def _by_name(schedules: Sequence[Declared]) -> dict[str, Declared]:
    """Schedules whose runs cannot be told apart have one name, and count as one."""
    groups = defaultdict(list)
    for each in schedules:
        groups[each.definition.name].append(each)

    def joined(group: list[Declared]) -> Declared:
        text = "; ".join(sorted({each.definition.text or "" for each in group}))[:500]
        return Declared(
            group[0].definition._replace(text=text or None, has_several_senders=True),
            lambda at: heapq.merge(*(each.due_after(at) for each in group)),
            [each.revision for each in group],
        )

    return {name: joined(group) if group[1:] else group[0] for name, group in groups.items()}


def _merge(
    stored: StoredSchedule | None,
    definition: Definition,
    scheduler: str,
    due_times: list[int],
    now: float,
) -> StoredSchedule:
    """Keep the past of a schedule that is unchanged. An edited one starts afresh."""
    if stored is not None and stored.definition == definition:
        promised, ahead = (
            [at for at in each if at > now] for each in (stored.due_times, due_times)
        )
        # Huey's have no text, so only their due times can show an edit.
        if all(old == new for old, new in zip(promised, sorted(set(ahead)), strict=False)):
            past = [at for at in stored.due_times if at <= now][-RECENT_DUE_TIMES:]
            later = {at for at in due_times if at > max(past, default=0)}
            return stored._replace(scheduler=scheduler, due_times=(*past, *sorted(later)))
    since = int(now)
    return StoredSchedule(
        definition, scheduler, since, tuple(sorted({max(at, since) for at in due_times}))
    )
