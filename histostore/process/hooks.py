"""What becomes of the runtime when its process exits or forks."""

import os

from histostore.journal import files, reader
from histostore.process import exits
from histostore.process.runtime import LASTING, NO_DUTY, PROCESS, runtime


def _at_exit() -> None:
    # A script may have recorded nothing itself, and have children that were terminated.
    has_children = reader.journals_in(files.directory(), of_parent=os.getpid())
    has_declarations = LASTING.role.declarations and runtime().sender.undeclared
    if has_declarations or (has_children and runtime().collector.has_work(is_thorough=False)):
        runtime().start(is_exiting=True)
    if current := PROCESS.get("runtime"):
        current.exit()


def _after_fork_in_child() -> None:
    # The parent still sends its own runs. The child shares no lock, socket or writer id with it.
    LASTING.duty = NO_DUTY
    if inherited := PROCESS.pop("runtime", None):
        if inherited.is_prepared:
            inherited.detach()
        else:
            inherited.journal.file.close()  # it has no runs in flight, and a fork is dear enough


exits.call_at_exit(_at_exit)
os.register_at_fork(after_in_child=_after_fork_in_child)
