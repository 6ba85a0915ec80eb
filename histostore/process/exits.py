"""Has a function called as the process ends, also in a child of multiprocessing."""

import atexit
import sys
import threading
from collections.abc import Callable, Iterable

_hooks: list[Callable[[], None]] = []


def call_at_exit(hook: Callable[[], None]) -> None:
    """It may be called more than once."""
    _hooks.append(hook)
    atexit.register(_at_exit)


def cover_this_child(owner: object) -> None:
    """A multiprocessing child skips atexit, but runs that package's finalizers."""
    if util := sys.modules.get("multiprocessing.util"):

        def register(_: object) -> None:
            # Tied to no object, or it would also run whenever that is collected, in some job.
            util.Finalize(None, _call_after_other_threads, exitpriority=-100)

        register(owner)
        # A child forgets the finalizers that were registered while it imported the main module.
        util.register_after_fork(owner, register)


def _at_exit() -> None:
    util = sys.modules.get("multiprocessing.util")
    if util and not util.is_exiting():  # its own hook comes later, and ends its children
        util.Finalize(None, _call_after, [()], exitpriority=-200)
    _call_after(())


def _call_after_other_threads() -> None:
    """Finalizers run before a child waits for its threads, and those may still record."""
    main = threading.main_thread()
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread != main]
    if others and main.is_alive():
        threading.Thread(None, _call_after, "histostore-exit", [others], daemon=False).start()
    else:
        _call_after(())


def _call_after(threads: Iterable[threading.Thread]) -> None:
    for thread in threads:
        thread.join()
    for hook in _hooks:
        hook()
