"""Turns a reporter's readings into rows and events, which the next flush sends."""

from __future__ import annotations

import time
import uuid

from histostore.fleet.usage import CoveredTime, UsageMean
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
