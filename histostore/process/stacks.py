"""Takes the stack of a running job from another thread. It sends no signal and reads no locals."""

import gc
import operator
import sys
from asyncio import Task
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from histostore.cost import Measurement


def frames_of(thread_id: int, owner: object, threads: Mapping[int, FrameType]) -> list[FrameType]:
    """Return the frames of a task or greenlet, or else of the thread, outermost first."""
    if isinstance(owner, Task) and not getattr(owner.get_coro(), "cr_running", False):
        return list(_awaiting_frames(owner.get_coro()))
    # A greenlet has a frame of its own only while it is suspended.
    frame = getattr(owner, "gr_frame", None) or threads.get(thread_id)
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def thread_frames() -> Any:
    if sys.version_info >= (3, 11) and sys.version_info < (3, 12) and gc.isenabled():
        # Python 3.11 can deadlock if it collects during this call. map() makes the three calls
        # one step for other threads, so none sees the collector off, or forks while it is.
        calls: Any = gc.disable, sys._current_frames, gc.enable
        return list(map(operator.call, calls))[1]
    return sys._current_frames()


def _awaiting_frames(awaitable: Any) -> Iterator[FrameType]:
    """A suspended coroutine's frames are not linked, but each knows what it awaits."""
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        yield frame
        if frame.f_code is Measurement.drive.__code__:
            awaitable = frame.f_locals["coroutine"]  # our own frame, which steps the job by hand
        else:
            awaitable = getattr(awaitable, "cr_await", None) or getattr(
                awaitable, "gi_yieldfrom", None
            )
