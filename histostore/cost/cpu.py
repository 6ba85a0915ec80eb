"""Tells whether a thread's CPU clock describes one job, or several that share the thread."""

import sys
from asyncio import AbstractEventLoop
from contextvars import Context


class LoopMarker:
    """A callback that shows whether the event loop has run since, and so its other tasks."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self.waiting_for = {loop}
        loop.call_soon(self.waiting_for.clear, context=Context())


def greenlets_share_thread() -> bool:
    # Looked up with care, since another thread may be half-way through importing the module.
    get_current = getattr(sys.modules["greenlet"], "getcurrent", None)
    if get_current is not None and get_current().parent is not None:
        return True
    # The main greenlet yields to others only through a hub, which its first wait creates.
    get_hub = getattr(sys.modules.get("gevent._hub_local"), "get_hub_if_exists", None)
    return get_hub is not None and get_hub() is not None


def trio_shares_thread() -> bool:
    try:
        sys.modules["trio"].lowlevel.current_task()
    except (AttributeError, RuntimeError):
        return False
    return True
