"""A runtime that a worker prepares for children that each run one job, one after another.

A fork pays for every page that it touches. So the worker makes the objects and the journal, and a
child only writes its run there. Between two children the journal is unlocked, and may be collected.
"""

import os
import time
from dataclasses import replace

from histostore import settings
from histostore.journal import layout
from histostore.process.role import Duty
from histostore.process.runtime import Runtime, runtime

# A busy worker's journal is never unlocked for long, so it is given up at this age.
_LONGEST_USE_SECONDS = 1.0


class Lender:
    def __init__(self) -> None:
        self._lent: Runtime | None = None
        self._used_until = 0.0

    def lend(self) -> None:
        """Call it before the fork."""
        if self._lent is not None and not self._lent.journal.file.lock_again():
            self.let_go()
        if self._lent is None:
            own, pid = runtime(), os.getpid()
            settings.set_current(own.settings)  # or a job's own forks would parse them again
            role = replace(own.role, worker=None, is_pool_child=True, runs_one_job=True)
            self._lent = Runtime(own.settings, role, Duty(is_worker=True))
            self._lent.live.main_pid = pid
            self._lent.open_journal((pid, pid, os.getppid()))
            use_seconds = min(own.settings.flush_interval, _LONGEST_USE_SECONDS)
            self._used_until = time.monotonic() + use_seconds
        file = self._lent.journal.file
        file.cells[layout.IS_CLOSED] = file.map[layout.LAST_JOB_ID] = 0
        self._lent.prepare_for_child()

    def borrow(self) -> bool:
        """Call it in the child. False means that nothing was lent."""
        if self._lent is not None:
            self._lent.start_in_child()
        return self._lent is not None

    def take_back(self) -> bool:
        """Call it once the child has ended. False if it may have left its job unfinished."""
        journal = self._lent and self._lent.journal
        if not journal or not journal.file.cells[layout.IS_CLOSED] or journal.entry_starts[0]:
            return False
        is_used_up = time.monotonic() > self._used_until or journal.file.cells[layout.REASON]
        if is_used_up or not journal.catch_up_with_child():
            self.let_go()
        else:
            journal.file.unlock()
        return True

    def let_go(self) -> None:
        lent, self._lent = self._lent, None
        if lent is not None:
            lent.detach()
