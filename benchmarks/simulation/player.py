"""Put simulated minutes into Redis as time goes by, and set the readers' clock to match.

A week has over a million rows, which would take the workers' script minutes for each scenario.
So whole blocks of job rows are written, and a test holds them equal to a worker's.
"""

import functools
import time
import uuid
from unittest import mock

import numpy as np

import histostore
from benchmarks.simulation.week import EPOCH, FAILURES, FAST, LONGEST_US
from histostore.buckets import BUCKET_COUNT
from histostore.storage.schema import job_tables
from histostore.storage.schema.keys import Keys, series_id
from histostore.storage.schema.tables import FORMAT_VERSION, JOBS, STEPS_PER_BLOCK


class Player:
    """A context in which `time.time()` is the simulated time. `start` is a whole ten minutes."""

    def __init__(self, url, classes, counted, start, epoch=EPOCH):
        self.metrics = histostore.Metrics(url, namespace=f"simulated:{uuid.uuid4().hex[:8]}")
        self.store = self.metrics._store
        self.keys = Keys(self.store.settings.namespace)
        self._series = [series_id((each.name, each.queue)) for each in classes]
        self._counted = counted
        self._start = self._played = start
        self._epoch = epoch
        self._open = {}
        self._clock = mock.patch.object(time, "time", lambda: self.now)
        self.now = self.instant(start)
        self.store.now = lambda: self.now

    def __enter__(self):
        self._clock.start()
        return self

    def __exit__(self, *error):
        self._clock.stop()
        self.store.clear()
        self.store.close()

    def instant(self, minute):
        return self._epoch + minute * 60

    def mark(self, label, minute):
        at = self.instant(minute)
        self.store.client.zadd(self.keys.deploys, {f"{at:.3f} {label}": round(at, 3)})

    def play_to(self, minute):
        """Store the minutes before this one, and stand at the last instant of the latest."""
        pipeline = self.store.client.pipeline(transaction=False)
        for series, counted in zip(self._series, self._counted, strict=True):
            minutes = counted[self._played - self._start : minute - self._start]
            for table, columns in ((JOBS, slice(FAST.start)), (job_tables.FAST, FAST)):
                for last in np.flatnonzero(minutes[:, columns].any(axis=1))[-1:].tolist():
                    so_far = counted[: minute - self._start, columns]
                    for tier in table.tiers:
                        self._write_blocks(pipeline, series, table, tier, so_far)
                    newest = {series.index_entry: self.instant(self._played + last)}
                    pipeline.zadd(self.keys.index(table, series.shard), newest)
            if minutes.any():
                for name, outcome in (
                    ("success", minutes[:, :BUCKET_COUNT]),
                    ("failure", minutes[:, [FAILURES]]),
                ):
                    for last in np.flatnonzero(outcome.any(axis=1))[-1:].tolist():
                        # A failure comes last in its minute, which is the harder case.
                        at = self.instant(self._played + last) + 30 + (name == "failure")
                        pipeline.zadd(
                            self.keys.last_runs(f"last_{name}", series.shard),
                            {series.index_entry: at},
                        )
        pipeline.execute()
        self._played, self.now = minute, self.instant(minute) - 0.5

    def _write_blocks(self, pipeline, series, table, tier, counted):
        origin, width = self.instant(self._start) // tier.step_seconds, tier.step_seconds // 60
        first = (self._played - self._start) // width
        minutes = counted[first * width :]
        starts = np.arange(0, len(minutes), width)
        rows = np.add.reduceat(minutes, starts)
        if table is JOBS:
            rows[:, LONGEST_US] = np.maximum.reduceat(minutes[:, LONGEST_US], starts)
        ran = np.flatnonzero(rows.any(axis=1))
        changed = {}
        for step, row in zip(
            (origin + first + ran).tolist(), _encode(table, rows[ran]), strict=True
        ):
            number, place = divmod(step, STEPS_PER_BLOCK)
            if self._open.get((series, table, tier), (None,))[0] != number:
                self._open[series, table, tier] = number, {}
            changed[number] = self._open[series, table, tier][1]
            changed[number][place] = row.tobytes()
        for number, steps in changed.items():
            header = bytes([FORMAT_VERSION, len(steps), 0, 0, 0, *steps])
            pipeline.set(
                self.keys.block(table, tier, series, number), header + b"".join(steps.values())
            )


@functools.cache
def _byte_places(table, field_count):
    """Where each byte of a row's first fields lies, among those fields as big-endian words."""
    return [
        position * 8 + byte
        for position, field in enumerate(table.fields[:field_count])
        for byte in range(8 - field.bits // 8, 8)
    ]


def _encode(table, rows):
    places = _byte_places(table, rows.shape[1])
    encoded = np.zeros((len(rows), table.row_bytes), np.uint8)
    encoded[:, : len(places)] = rows.astype(">u8").view(np.uint8)[:, places]
    return encoded
