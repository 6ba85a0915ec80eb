"""Has a function called as the process ends, also in a child of multiprocessing."""

import atexit
import sys
import threading
from collections.abc import Callable


def call_at_exit(finish: Callable[[], None]) -> None:
    """`finish` may be called more than once."""

    def call() -> None:
        util = sys.modules.get("multiprocessing.util")
        if util and not util.is_exiting():  # its own hook comes later, and ends its children
            util.Finalize(None, finish, exitpriority=-200)
        finish()

    atexit.register(call)


def call_at_child_exit(finish: Callable[[], None], owner: object) -> None:
    """A multiprocessing child skips atexit, but runs that package's finalizers."""
    if util := sys.modules.get("multiprocessing.util"):

        def register(_: object) -> None:
            # Tied to no object, or it would also run whenever that is collected, in some job.
            util.Finalize(None, _call_after_other_threads, [finish], exitpriority=-100)

        register(owner)
        # A child forgets the finalizers that were registered while it imported the main module.
        util.register_after_fork(owner, register)


def _call_after_other_threads(finish: Callable[[], None]) -> None:
    """Finalizers run before a child waits for its threads, and those may still record."""
    main = threading.main_thread()
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread != main]

    def wait_and_finish() -> None:
        for thread in others:
            thread.join()
        finish()

    if others and main.is_alive():
        threading.Thread(target=wait_and_finish, name="histostore-exit", daemon=False).start()
    else:
        finish()
