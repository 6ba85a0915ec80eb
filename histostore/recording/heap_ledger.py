"""Turns a few measured runs of one job class into an estimate for all its runs."""

from dataclasses import dataclass

# Older samples are final. Newer ones are weighed again whenever another arrives.
_OPEN_SAMPLES = 64


@dataclass(slots=True)
class Entry:
    """A measured run, which also stands for the unmeasured runs since the one before."""

    growth_bytes: int
    other_runs: int


class Ledger:
    """Works out what to add to a class's heap growth, so that the sum is always the best estimate.

    A sample counts in full for its own run. For the runs that it stands for, it counts only as far
    as a second sample bears it out: a lazy import or a dict that resized is not multiplied.
    """

    __slots__ = (
        *("_booked_bytes", "_has_run", "covered_runs"),
        *("entries", "per_run_bytes", "unmeasured_runs"),
    )

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        # The caller books `per_run_bytes` for each unmeasured run, and counts it here.
        self.per_run_bytes = 0
        self.unmeasured_runs = 0
        self.covered_runs = 0  # how many runs `entries` stand for
        self._booked_bytes = 0  # for `entries`
        self._has_run = False

    def add(self, growth_bytes: int) -> tuple[Entry, int]:
        """Take in a measured run. Returns its entry and the bytes to book."""
        entry = Entry(growth_bytes, self.unmeasured_runs)
        is_first_run = not (self._has_run or self.unmeasured_runs)
        self._has_run = True
        if is_first_run:
            return entry, growth_bytes  # warm-up, which says nothing about later runs
        self._booked_bytes += self.unmeasured_runs * self.per_run_bytes
        self.unmeasured_runs = 0
        self.entries.append(entry)
        return entry, self._rebalance()

    def lower(self, entry: Entry, by_bytes: int) -> int:
        """Take back part of a sample. Returns the bytes to book."""
        entry.growth_bytes -= by_bytes
        return self._rebalance() if self.entries and self.entries[-1] is entry else -by_bytes

    def keep_only_latest(self) -> int:
        """Let the latest sample stand for the earlier ones too. Returns the bytes to book."""
        *earlier, latest = self.entries
        latest.other_runs += sum(1 + entry.other_runs for entry in earlier)
        self.entries = [latest]
        return self._rebalance()

    def typical_bytes(self) -> int:
        """The median sample."""
        return _median([entry.growth_bytes for entry in self.entries])

    def _rebalance(self) -> int:
        entries = self.entries
        # The zeros keep a lone sample from bearing itself out.
        ordered = sorted([0, 0, *(entry.growth_bytes for entry in entries)])
        low, high = ordered[1], ordered[-2]
        borne_out = [min(max(entry.growth_bytes, low), high) for entry in entries]
        totals = [
            entry.growth_bytes + each_bytes * entry.other_runs
            for entry, each_bytes in zip(entries, borne_out, strict=True)
        ]
        # This only has to serve until the next sample, which puts right the runs before it.
        per_run_bytes = _median(borne_out[-3:])
        owed = sum(totals) - self._booked_bytes
        owed += (per_run_bytes - self.per_run_bytes) * self.unmeasured_runs
        self.per_run_bytes = per_run_bytes
        self.covered_runs = sum(1 + entry.other_runs for entry in entries)
        self.entries = entries[-_OPEN_SAMPLES:]
        self._booked_bytes = sum(totals[-_OPEN_SAMPLES:])
        return owed


def _median(values: list[int]) -> int:
    # Not statistics.median_low, whose imports would add to every worker's memory.
    return sorted(values)[(len(values) - 1) // 2] if values else 0
