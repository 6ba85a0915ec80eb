"""Put simulated minutes into Redis as time goes by, and set the readers' clock to match.

A week has over a million rows, which would take the workers' script minutes for each scenario.
So whole blocks of job rows are written, and a test holds them equal to a worker's.
"""

import time
import uuid
from unittest import mock

import numpy as np

import histostore
from benchmarks.simulation.week import EPOCH, LONGEST_US
from histostore.storage.keys import Keys, series_id
from histostore.storage.tables import FORMAT_VERSION, JOBS, STEPS_PER_BLOCK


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
        self._clock = mock.patch.object(time, "time", lambda: self.now)
        self.now = self.instant(start)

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
            new = np.flatnonzero(
                counted[self._played - self._start : minute - self._start].any(axis=1)
            )
            if len(new):
                for tier in JOBS.tiers:
                    self._write_blocks(pipeline, series, tier, counted[: minute - self._start])
                newest = self.instant(self._played + int(new[-1]))
                pipeline.zadd(self.keys.index(JOBS, series.shard), {series.index_entry: newest})
        pipeline.execute()
        self._played, self.now = minute, self.instant(minute) - 0.5

    def _write_blocks(self, pipeline, series, tier, counted):
        origin, width = self.instant(self._start), tier.step_seconds // 60
        last_at = origin + len(counted) * 60 - 1
        for number in range(
            self.instant(self._played) // tier.block_seconds, last_at // tier.block_seconds + 1
        ):
            offset = (number * tier.block_seconds - origin) // 60
            minutes = counted[max(offset, 0) : offset + STEPS_PER_BLOCK * width]
            starts = np.arange(0, len(minutes), width)
            rows = np.add.reduceat(minutes, starts)
            rows[:, LONGEST_US] = np.maximum.reduceat(minutes[:, LONGEST_US], starts)
            ran = np.flatnonzero(rows.any(axis=1))
            if len(ran):
                steps = (ran + max(-offset, 0) // width).astype(np.uint8).tobytes()
                block = bytes([FORMAT_VERSION, len(ran), 0, 0, 0]) + steps + _encode(rows[ran])
                pipeline.set(self.keys.block(JOBS, tier, series, number), block)


# Where each byte of a row's first fields lies, among those fields as big-endian 64-bit words.
_BYTES = [
    position * 8 + byte
    for position, field in enumerate(JOBS.fields[: LONGEST_US + 1])
    for byte in range(8 - field.bits // 8, 8)
]


def _encode(rows):
    encoded = np.zeros((len(rows), JOBS.row_bytes), np.uint8)
    encoded[:, : len(_BYTES)] = rows.astype(">u8").view(np.uint8)[:, _BYTES]
    return encoded.tobytes()
