"""Turns a reporter's readings into rows and events, which the next flush sends."""

import os
import time
import uuid
from collections import deque
from dataclasses import astuple

from histostore.process.runtime import runtime
from histostore.storage.schema.fleet_tables import (
    FLEET,
    STOP_EVENTS,
    Sample,
    Usage,
    usage_rows,
)
from histostore.storage.schema.tables import Event

_LATENESS_SECONDS = 2
# The two clocks are not read at one instant, and the wall clock is slewed.
_CLOCK_TOLERANCE_SECONDS = 0.25
_REMEMBERED_JUMPS = 16


class UsageMean:
    """The mean of readings, each weighted by the monotonic time that it stands for."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._weighted = [0.0] * len(astuple(Usage()))

    def add(self, seconds: float, usage: Usage) -> None:
        self.seconds += seconds
        for position, amount in enumerate(astuple(usage)):
            self._weighted[position] += amount * seconds

    def usage(self) -> Usage:
        memory, cores, supervisor_memory, workers = (w / self.seconds for w in self._weighted)
        # A process that joins the tree with a past of its own must not pass for a burst of work.
        cores = min(cores, os.cpu_count() or cores)
        return Usage(round(memory), round(cores, 4), round(supervisor_memory), round(workers, 3))


class CoveredTime:
    """Remembers what has been recorded, so that a clock that is set back cannot double a minute."""

    def __init__(self) -> None:
        self._spans: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_JUMPS)

    def claim(self, end: float, seconds: float) -> tuple[float, float] | None:
        """Return the part of the `seconds` before `end` that is still free, now taken."""
        start = end - seconds
        for covered_start, covered_end in sorted(self._spans):
            if covered_start <= start <= covered_end + _CLOCK_TOLERANCE_SECONDS:
                start = covered_end
            elif start < covered_start < end:
                end = covered_start
        if start >= end:
            return None
        continued = next((span for span in self._spans if span[1] == start), None)
        if continued is not None:
            self._spans.remove(continued)
        self._spans.append((start if continued is None else continued[0], end))
        return start, end


class UsageWriter:
    """The samples of one reporter."""

    def __init__(self, supervisor: str) -> None:
        self._supervisor = supervisor
        self._id = uuid.uuid4().hex[:12]
        self._covered = CoveredTime()

    def add_sample(self, mean: UsageMean, *, is_last: bool = False) -> None:
        """Add the span that ends now. An empty last one only says that no more will come."""
        now, settings = time.time(), runtime().settings
        span = self._covered.claim(now, mean.seconds) if mean.seconds else None
        if span is None and not is_last:
            return
        start, end = span or (now, now)
        usage = mean.usage() if span else Usage()
        # Until the next sample has left the inbox, for readers that cannot fold it.
        valid_seconds = 2 * (settings.sample_interval + settings.flush_interval) + _LATENESS_SECONDS
        sample = Sample(self._id, self._supervisor, start, end, usage, now + valid_seconds, is_last)
        for at, row in usage_rows(start, end, usage):
            runtime().add_row(FLEET, (self._supervisor,), at, row)
        runtime().add_item(sample.to_event())
        if is_last:
            runtime().add_item(Event(STOP_EVENTS, now, self._supervisor))
