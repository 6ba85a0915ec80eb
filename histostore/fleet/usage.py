"""Turns readings into spans of wall-clock time, each of which is recorded once."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import astuple

from histostore.storage.schema.fleet_tables import Usage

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
