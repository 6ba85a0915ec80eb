"""The inbox, where flushes wait, and whose turn it is to fold them into rows.

Redis spends far more on adding to a row than on keeping a batch. So a flush only leaves its batch
here, and now and then one process merges what the whole fleet has left and adds the sums.
"""

import json
import socket
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from histostore.storage import scripts
from histostore.storage.connection import Command, Connection
from histostore.storage.schema.damage import Damage
from histostore.storage.schema.keys import INBOX, Keys
from histostore.storage.write.fold import Fold

# Workers fold once this many rows wait, or the last fold is this many flush intervals old.
_DUE_ROWS = 100_000
_WORKERS_WAIT_INTERVALS = 5.9
# A run waits up to one interval in its worker, so a reader that folds sooner sees it within two.
_READERS_WAIT_INTERVALS = 0.9
# Workers send their samples together, up to 300 rows each. This leaves room for a thousand.
_FULL_ROWS = 400_000
_OVERDUE_MICROSECONDS = 30_000_000
_STEP_BACK_MICROSECONDS = 2_000_000
# Longer than the lease, so that one who died while folding is outwaited.
_LEASE_WAIT_SECONDS = 1.2
_LONGEST_PAUSE_SECONDS = 0.25
# As in inbox.lua.
_STATE, _REPLY = struct.Struct(">4q8xq"), struct.Struct(">??6q")
_KEEP_SECONDS = 30 * 86_400


class InboxState(NamedTuple):
    """Times are the server's, in microseconds. A batch's serial is when it was admitted."""

    now: int = 0
    head: int = 0  # every batch up to this serial is in the rows
    last: int = 0
    rows: int = 0
    interval: int = 0  # the shortest flush interval among the writers
    begun: int = 0  # a fold may have added batches up to this serial; only "take" reads it
    is_free: bool = True

    @classmethod
    def read(cls, stored: object, now_seconds: float) -> "InboxState":
        """Read the state's key, which counts only the batches that have been admitted."""
        if not isinstance(stored, bytes) or len(stored) != _STATE.size:
            return cls(int(now_seconds * 1e6))
        head, last, rows, interval, leased_until = _STATE.unpack(stored)
        is_leased = 0 <= leased_until / 1e6 - now_seconds <= _LEASE_WAIT_SECONDS
        return cls(int(now_seconds * 1e6), head, last, rows, interval, 0, not is_leased)

    def with_batch(self, interval_seconds: float) -> "InboxState":
        interval = min(self.interval, round(interval_seconds * 1e6))
        return self._replace(rows=self.rows + 1, interval=interval)

    @property
    def is_full(self) -> bool:
        return self.rows >= _FULL_ROWS

    @property
    def is_due_for_workers(self) -> bool:
        return self.rows >= _DUE_ROWS or self._has_waited(_WORKERS_WAIT_INTERVALS)

    @property
    def is_due_for_readers(self) -> bool:
        return self._has_waited(_READERS_WAIT_INTERVALS)

    @property
    def is_overdue(self) -> bool:
        """Whether it is well past the time at which a living worker would have folded."""
        allowed = _OVERDUE_MICROSECONDS + (_WORKERS_WAIT_INTERVALS + 2) * self.interval
        return self.head > 0 and self.rows > 0 and self.now - self.head >= allowed

    def _has_waited(self, intervals: float) -> bool:
        # A last fold that lies ahead means that the server's clock has stepped back.
        waited = self.now - self.head
        return self.rows > 0 and not -_STEP_BACK_MICROSECONDS < waited < intervals * self.interval


class Inbox:
    """Every method that asks Redis raises StoreError when it cannot be used."""

    def __init__(
        self,
        connection: Connection,
        namespace: str,
        on_damage: Callable[[list[Damage]], None] = lambda damages: None,
        number: int = INBOX,
    ) -> None:
        self.progress = 0  # grows while Redis keeps taking batches or rows
        self._connection = connection
        self._keys = Keys(namespace)
        self._on_damage = on_damage
        self._number = number

    def add(self, entry: bytes | str) -> list[Command]:
        """The entry has arrived if the first command succeeds. The last one reads the state."""
        # No script: entering Lua costs Redis about as much as all the rest of a flush.
        state, entries, *_ = self._keys.inbox(self._number)
        return [
            ("ZADD", entries, "NX", 0, entry),
            ("EXPIRE", entries, _KEEP_SECONDS),
            ("GET", state),
        ]

    def command(self, action: str, *arguments: object) -> Command:
        return scripts.run("inbox", self._keys.inbox(self._number), action, *arguments)

    def admit(self, own_clock_seconds: float) -> InboxState:
        """Give a serial to each batch that has arrived, and have a wrong clock reported."""
        return self._ask("admit", int(own_clock_seconds * 1e6), json.dumps([socket.gethostname()]))

    def look(self) -> InboxState:
        """Admit too, but where that is refused, return the state that it would have led to."""
        return self._ask("look")

    def finish_look(self, reply: bytes) -> InboxState:
        """Go on from the reply to ``command("look")``."""
        state, has_more = self._parse(reply)
        return self.look() if has_more else state

    def catch_up(self, state: InboxState) -> bool:
        """Bring into the rows all that ``state`` saw. False if another holds the turn for long."""
        goal = state.last if state.rows else 0
        began = stuck_since = time.monotonic()
        while state.head < goal:
            head = state.head
            if state.is_free:
                state = self.fold(state)
            else:
                time.sleep(min(0.01 + (time.monotonic() - began) / 2, _LONGEST_PAUSE_SECONDS))
                state = self.look()
            if state.head != head:
                stuck_since = time.monotonic()
                self.progress += 1
            elif not state.is_free and time.monotonic() - stuck_since > _LEASE_WAIT_SECONDS:
                return False
        return True

    def fold(self, state: InboxState) -> InboxState:
        """Fold the oldest batches, unless somebody else has begun to since ``state``.

        Whoever meets another's work gives up, so that slow processes cannot pile up.
        """
        state = self._ask("take", state.head)
        if not state.is_free:
            return state
        fold = Fold(self._connection, self._keys, self._number, self.command, self._applied)
        if (folded := fold.run(state.head, state.last, state.begun, state.now / 1e6)) is None:
            return self.look()
        for report in folded.reports:
            self._ask("report", *report)
        is_whole = folded.upto == state.last
        rows = state.rows if is_whole else folded.rows
        is_short = rows > folded.rows
        return self._ask("trim", state.head, folded.upto, rows, int(is_short), int(is_whole))

    def _applied(self, damage_entries: list[bytes]) -> None:
        self.progress += 1
        if damage_entries:
            self._on_damage([Damage.parse(entry) for entry in damage_entries])

    def _ask(self, action: str, *arguments: object) -> InboxState:
        has_more = True
        while has_more:
            [reply] = self._connection.fetch([self.command(action, *arguments)])
            state, has_more = self._parse(reply)
        return state

    def _parse(self, reply: bytes) -> tuple[InboxState, bool]:
        is_free, has_more, *fields = _REPLY.unpack_from(reply)
        if damage := reply[_REPLY.size :]:
            self._on_damage([Damage.parse(damage)])
        return InboxState._make([*fields, is_free]), has_more
