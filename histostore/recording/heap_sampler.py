"""Chooses the runs whose heap growth is measured, within a share of the worker's time.

A *quick* sample collects the young generations before each of its two readings. A *deep* one
collects everything, at a cost that grows with the heap; it is for classes whose garbage outlives
the young generations, and for checking a class that seems to leak.
"""

from __future__ import annotations

import gc
import math
import sys
from dataclasses import dataclass
from time import perf_counter, thread_time

from histostore.recording import buffer, heap, lifecycle
from histostore.recording.heap_ledger import Entry, Ledger

# Time that may be spent at once. Most is kept for classes whose figure rests on few samples.
_BURST_SECONDS = 0.04
_RESERVE_SECONDS = 0.03
_FEW_SAMPLES = 3
# A growth that has been stretched over this many times the runs it was seen in is sampled at once.
STRETCH_LIMIT = 10
_DEEP_SECONDS_PER_HEAP_BYTE = 2e-9  # a first guess, until a deep sample has been timed
_CALM_SAMPLES_TO_LEAVE_DEEP = 3
_SAMPLES_BETWEEN_CHECKS = 16
# One check can read low by chance, when old garbage takes two full collections to go.
_DOUBTS_TO_CONVINCE = 3
# The numbers that `track` itself holds at the closing reading, and how much that varies.
_OWN_BYTES = 224
_RESOLUTION_BYTES = 112
# What the code between two jobs may add, and so hide of what was let go there.
_BETWEEN_JOBS_BYTES = 512
_ACTIVE_SECONDS = 10
_MAX_PATIENCE = 8
_NUMBER_BYTES = 32
_ALLOCATION_SLACK_BYTES = 32
_MAX_RESULT_PARTS = 200
_PLAIN_TYPES = {type(None), bool, int, float, str, bytes, dict, list, tuple, set}


class Account(Ledger):
    """One class and queue: its ledger, and when and how to sample it next."""

    __slots__ = (
        *("deep_samples_left", "doubts", "due_at"),
        *("names", "quiet_samples", "samples_until_check"),
    )

    def __init__(self, names: tuple[str, str]) -> None:
        super().__init__()
        self.names = names
        self.due_at = 0.0
        self.deep_samples_left = 0.0
        self.doubts = 0  # checks in a row that did not bear the quick samples out
        self.quiet_samples = 0  # in a row, with no growth
        self.samples_until_check = _FEW_SAMPLES + 1


@dataclass(slots=True)
class _Reading:
    heap_bytes: int
    collections: int
    epoch: int | None  # of histostore's background work; None if that was under way
    at: float


_NOT_READ = _Reading(0, 0, None, 0.0)


class _Accounts(dict[tuple[str, str], Account | None]):
    def __missing__(self, names: tuple[str, str]) -> Account | None:
        if len(self) >= lifecycle.MAX_SERIES:
            return None
        return self.setdefault(names, Account(names))


class Sample:
    """One run that is being measured."""

    def __init__(self, sampler: HeapSampler, account: Account, *, deep: bool) -> None:
        self._sampler = sampler
        self.account = account
        self.deep = deep
        self.is_check = deep and not account.deep_samples_left
        self.cost_seconds = self.booked_at = 0.0
        self.opening = self.closing = _NOT_READ
        self.growth_bytes: int | None = None  # None if the sample is spoiled
        # How much of the growth may be values that the caller has yet to let go of.
        self.in_hand_bytes = math.inf
        self.entry = Entry(0, 0)

    def stop(self) -> None:
        self._sampler.stop(self)

    def book(self, at: float) -> int | None:
        """Enter a successful run. Returns the bytes to add to its class, or None if spoiled."""
        if self.growth_bytes is None:
            return None
        self.account.samples_until_check -= 1
        self.entry, owed_bytes = self.account.add(self.growth_bytes)
        if min(self.growth_bytes, self.in_hand_bytes) > _RESOLUTION_BYTES:
            self.booked_at = at
            self._sampler.unsettled = self
            return owed_bytes
        return owed_bytes + _conclude_check(self)

    def note_result(self, result: object) -> None:
        """Say that the job's frame is gone, and the caller holds nothing of it but `result`."""
        self.in_hand_bytes = _size_at_most(result)


class HeapSampler:
    """Only the job that has the process to itself calls this, so it needs no lock."""

    def __init__(self, share: float, flush_interval: float) -> None:
        self.accounts = _Accounts()
        # The last sample, if the next job's start may show that some of its growth has gone.
        self.unsettled: Sample | None = None
        self._heap = heap.Heap()
        self._share = share
        self._long_job_seconds = flush_interval / 2
        self._quick_credit = _BURST_SECONDS
        self._deep_credit = 0.0
        self._deep_cost: float | None = None
        self._heap_bytes = self._heap.bytes_in_use()
        self._credited_at = perf_counter()

    def start(self, account: Account) -> Sample | None:
        """Take the opening reading for a class that is due, if there is time to spare for it."""
        now = perf_counter()
        if not _may_collect():
            return None
        deep_cost = self._deep_cost or self._heap_bytes * _DEEP_SECONDS_PER_HEAP_BYTE
        self._earn(now, deep_cost)
        if account.deep_samples_left or account.doubts:
            deep, shortfall = True, -self._deep_credit
        else:
            deep = (
                account.samples_until_check <= 0
                and self._deep_credit >= deep_cost
                and account.typical_bytes() > 0
            )
            is_urgent = len(account.entries) < _FEW_SAMPLES or (
                account.per_run_bytes
                and account.unmeasured_runs >= account.covered_runs * STRETCH_LIMIT
            )
            reserve = 0 if is_urgent else _RESERVE_SECONDS
            shortfall = 0 if deep else reserve - self._quick_credit
        if shortfall > 0:
            account.due_at = now + shortfall / self._share
            return None
        sample = Sample(self, account, deep=deep)
        sample.opening = self._read(sample)
        return sample

    def stop(self, sample: Sample) -> None:
        """Take the closing reading, and decide whether the two can be trusted."""
        account, opening = sample.account, sample.opening
        collected = heap.older_collections() != opening.collections
        if collected:
            # Cycles that the job made may have moved to the old generation while still in use.
            account.deep_samples_left = max(account.deep_samples_left, _CALM_SAMPLES_TO_LEAVE_DEEP)
        elif account.deep_samples_left:
            account.deep_samples_left -= 1
        if (collected and not sample.deep) or not _may_collect():
            return
        is_long = perf_counter() - opening.at > self._long_job_seconds
        closing = sample.closing = self._read(sample)
        if opening.epoch is None or closing.epoch is None:
            return
        # A long job always meets the heartbeat; its figure is then good to a few kilobytes.
        if opening.epoch == closing.epoch or (is_long and _had_connected(opening)):
            growth_bytes = closing.heap_bytes - opening.heap_bytes - _OWN_BYTES
            sample.growth_bytes = growth_bytes if abs(growth_bytes) > _RESOLUTION_BYTES else 0
            account.quiet_samples = 0 if sample.growth_bytes else account.quiet_samples + 1
        if sample.deep:
            self._deep_cost = sample.cost_seconds
        if len(account.entries) >= _FEW_SAMPLES:
            account.due_at = closing.at + self._interval(sample)

    def settle(self, sample: Sample) -> None:
        """Take back what the last job's caller has since let go of: its result and its locals."""
        self.unsettled = None
        if not _may_collect():
            return
        closing, now = sample.closing, self._read(sample)
        growth_bytes = sample.entry.growth_bytes
        released_bytes = closing.heap_bytes - now.heap_bytes
        if now.epoch is None or not _had_connected(closing):
            released_bytes = growth_bytes  # our own allocations hide it, so blame no job
        lower_by = int(min(max(released_bytes, 0), sample.in_hand_bytes))
        if lower_by >= growth_bytes - min(growth_bytes // 2, _BETWEEN_JOBS_BYTES):
            lower_by = growth_bytes
        owed_bytes = sample.account.lower(sample.entry, lower_by) + _conclude_check(sample)
        series = lifecycle.open_series(*sample.account.names)
        if owed_bytes and series is not None:
            series.growth.extend((sample.booked_at, owed_bytes))

    def _read(self, sample: Sample) -> _Reading:
        started, cpu_started = perf_counter(), thread_time()
        background = buffer.background
        heap.settle(full=sample.deep)
        epoch, was_idle = background.epoch, not background.active
        self._heap_bytes = self._heap.bytes_in_use() - _buffered_bytes()
        is_steady = was_idle and background.epoch == epoch
        reading = _Reading(
            self._heap_bytes, heap.older_collections(), epoch if is_steady else None, perf_counter()
        )
        cost_seconds = perf_counter() - started
        sample.cost_seconds += cost_seconds
        if sample.deep:
            self._deep_credit -= cost_seconds
        else:
            # Being preempted once must not use up what is kept for new classes. It does lengthen
            # this class's interval, and so counts towards the share.
            self._quick_credit -= thread_time() - cpu_started
        return reading

    def _earn(self, now: float, deep_cost: float) -> None:
        """Split the share in two, so that one deep sample does not hold up all the quick ones."""
        earned = (now - self._credited_at) * self._share
        self._credited_at = now
        quick_room = _BURST_SECONDS - self._quick_credit
        deep_room = max(deep_cost - self._deep_credit, 0)
        for_deep = min(max(earned / 2, earned - quick_room), deep_room)
        self._deep_credit += for_deep
        self._quick_credit += min(earned - for_deep, quick_room)

    def _interval(self, sample: Sample) -> float:
        """How long the class waits, so that all the classes that are running get their turn."""
        if sample.is_check:
            return 0.0
        recently = sample.closing.at - _ACTIVE_SECONDS
        rivals = sum(
            account.due_at > recently and bool(account.deep_samples_left) == sample.deep
            for account in filter(None, list(self.accounts.values()))
        )
        # Another sample of a class that never grows tells little.
        patience = min(1 + sample.account.quiet_samples, _MAX_PATIENCE)
        return sample.cost_seconds / self._share * max(rivals, 1) * patience


def _conclude_check(sample: Sample) -> int:
    """Act on a deep sample of a class that seemed to leak. Returns the bytes to book."""
    if not sample.is_check:
        return 0
    account = sample.account
    if sample.entry.growth_bytes > max(account.typical_bytes() / 2, 0):
        account.doubts, account.samples_until_check = 0, _SAMPLES_BETWEEN_CHECKS
        return 0
    account.doubts += 1
    if account.doubts < _DOUBTS_TO_CONVINCE:
        return 0
    # The quick samples were counting garbage, such as a cyclic object that each run replaces.
    account.deep_samples_left = math.inf
    return account.keep_only_latest()


def _had_connected(reading: _Reading) -> bool:
    """False if the heartbeat has made its first connection since the reading."""
    return reading.epoch is not None and buffer.background.first_send_epoch <= reading.epoch


def _may_collect() -> bool:
    return gc.isenabled() and gc.get_threshold()[0] > 0


def _buffered_bytes() -> int:
    """What histostore holds for runs that await the heartbeat, which is no job's growth."""
    total = 0
    for by_class in list(buffer.SERIES.values()):
        for series in list(by_class.values()):
            # A run's lists share one `at`; these are the numbers that each pair adds.
            numbers = len(series.times)
            for pairs in (series.failures, series.retries, series.waits, series.cpu, series.peaks):
                numbers += len(pairs) // 2
                total += pairs.__sizeof__()
            for pairs in (series.times, series.cpu_runs, series.growth):
                total += pairs.__sizeof__()
            total += numbers * _NUMBER_BYTES
    return total


def _size_at_most(value: object) -> float:
    """An upper bound on the bytes that letting go of a value frees; infinite unless it is small."""
    parts = [value]
    for part in parts:
        if type(part) not in _PLAIN_TYPES:
            return math.inf
        if isinstance(part, dict | list | tuple | set):
            if len(parts) + len(part) > _MAX_RESULT_PARTS:
                return math.inf
            parts += [*part, *part.values()] if isinstance(part, dict) else part
    return sum(sys.getsizeof(part) + _ALLOCATION_SLACK_BYTES for part in parts)
