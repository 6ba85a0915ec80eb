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
        self.covered_runs = 0  # how many runs `per_run_bytes` was worked out from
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
        growths = sorted(entry.growth_bytes for entry in self.entries)
        return growths[(len(growths) - 1) // 2] if growths else 0

    def _rebalance(self) -> int:
        entries = self.entries
        # The zeros keep a lone sample from bearing itself out.
        ordered = sorted([0, 0, *(entry.growth_bytes for entry in entries)])
        low, high = ordered[1], ordered[-2]
        totals, borne_out_bytes, runs = [], 0, 0
        for entry in entries:
            borne_out = min(max(entry.growth_bytes, low), high)
            totals.append(entry.growth_bytes + borne_out * entry.other_runs)
            borne_out_bytes += borne_out * (1 + entry.other_runs)
            runs += 1 + entry.other_runs
        per_run_bytes = round(borne_out_bytes / runs)
        owed = sum(totals) - self._booked_bytes
        owed += (per_run_bytes - self.per_run_bytes) * self.unmeasured_runs
        self.per_run_bytes, self.covered_runs = per_run_bytes, runs
        self.entries = entries[-_OPEN_SAMPLES:]
        self._booked_bytes = sum(totals[-_OPEN_SAMPLES:])
        return owed
