"""Keeps Celery's own objects out of a task's heap growth.

Between ``task_prerun`` and ``task_postrun`` Celery allocates a little that is not the task's. Over
many runs that would rank an innocent task as a leak.
"""

from __future__ import annotations

import sys
from types import FrameType

from celery.exceptions import Ignore

from histostore.integrations._common import warn_once
from histostore.recording.track import Run

# The later signal has more arguments, and comes with the text "None" of an empty result.
_SIGNAL_SURPLUS_BYTES = 192


def counterweight() -> bytes:
    """Return what to hold as a task starts and to let go of before it ends."""
    return bytes(_SIGNAL_SURPLUS_BYTES)


def leave_out_result(run: Run, result: object) -> None:
    """Celery still holds the result, which the sampler takes back once it has been released."""
    run._returned(result)
    if result is None:
        return
    run._stop()
    sample = run._cost.sample if run._cost is not None else None
    if sample is None or not sample.growth_bytes:
        return
    if isinstance(result, Ignore):
        sample.growth_bytes = None  # lost beside Celery's copy of the traceback, of up to 400 KB
    else:
        sample.growth_bytes -= _result_text_bytes()


def _result_text_bytes() -> int:
    """Celery makes a text of each result for its log, and keeps it well into the next task."""
    # Making the text again would call the result's __repr__ again, and that may run a query.
    frame: FrameType | None = sys._getframe()
    while frame is not None and "Rstr" not in frame.f_code.co_varnames:
        frame = frame.f_back
    if frame is None:
        warn_once("cannot find Celery's text of a result; heap growth includes its size")
        return 0
    return sys.getsizeof(frame.f_locals.get("Rstr")) - sys.getsizeof("None")
