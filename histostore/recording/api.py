"""configure, record, flush and report_exit."""

import math
from datetime import datetime
from decimal import Decimal
from numbers import Real
from time import time
from typing import Any

from histostore import settings as _settings
from histostore.names import epoch_seconds
from histostore.recording import lifecycle, slot
from histostore.recording.buffer import FOLD_LENGTH, SERIES
from histostore.storage.fleet_tables import EXIT_REASONS

OUTCOMES = ("success", "failure", "retry")

_NUMBERS = (float, int, Real, Decimal)
_LONGEST_SECONDS = 366 * 86_400.0
_LARGEST_BYTES = 2.0**47
_FURTHEST_AHEAD_SECONDS = 3600


def configure(url: str | None = None, **settings: Any) -> None:
    """Set where and how to record. An argument beats the environment.

    Each call states the whole configuration: a setting that it leaves out comes from the
    environment or the default. Runs recorded before the call go where they were bound.
    """
    _settings.set_current(_settings.load(url=url, **settings))
    lifecycle.restart()


def record(
    job_class: str,
    seconds: float,
    *,
    queue: str = "default",
    outcome: str = "success",
    wait_seconds: float | None = None,
    cpu_seconds: float | None = None,
    peak_memory_bytes: int | None = None,
    heap_growth_bytes: int | None = None,
    at: float | datetime | None = None,
) -> None:
    """Record one run that ended now, or at ``at``. It touches only memory.

    ``outcome`` is ``success``, ``failure`` or ``retry``. Only successes feed time, histogram and
    cost. A wrong argument raises ValueError or TypeError, and nothing is stored.
    """
    if type(seconds) is not float or not 0.0 <= seconds <= _LONGEST_SECONDS:
        seconds = _check_amount(seconds, "seconds", 0, _LONGEST_SECONDS)
    if outcome != "success" and outcome not in OUTCOMES:
        raise ValueError(f"outcome must be one of {', '.join(OUTCOMES)}, not {outcome!r}")
    ended_at = time() if at is None else check_instant(at)
    if wait_seconds is not None:
        wait_seconds = check_wait(wait_seconds)
    peak = growth = None
    if cpu_seconds is not None:
        cpu_seconds = _check_amount(cpu_seconds, "cpu_seconds", 0, _LONGEST_SECONDS)
    if peak_memory_bytes is not None:
        peak = _check_amount(peak_memory_bytes, "peak_memory_bytes", 0, _LARGEST_BYTES)
    if heap_growth_bytes is not None:
        limit = _LARGEST_BYTES
        growth = _check_amount(heap_growth_bytes, "heap_growth_bytes", -limit, limit)
    try:
        series = SERIES[queue][job_class]
    except (KeyError, TypeError):
        series = None
    if series is None and (series := lifecycle.open_series(job_class, queue)) is None:
        return

    if wait_seconds is not None:
        series.waits.extend((ended_at, wait_seconds))
    if outcome == "success":
        runs = series.times
        if cpu_seconds is not None:
            series.cpu.extend((ended_at, cpu_seconds))
            series.cpu_runs.extend((ended_at, seconds))
        if peak is not None:
            series.peaks.extend((ended_at, peak))
        if growth is not None:
            series.growth.extend((ended_at, growth))
    else:
        runs = series.failures if outcome == "failure" else series.retries
    runs.extend((ended_at, seconds))
    if len(runs) > FOLD_LENGTH:
        series.fold()


def flush(timeout: float = 5.0) -> bool:
    """Wait until all that was recorded is in Redis. False means that the time ran out first."""
    timeout_seconds = _check_amount(timeout, "timeout", 0, math.inf)
    recorder = lifecycle.current_recorder()
    return recorder is None or recorder.flush(timeout_seconds)


def report_exit(reason: str) -> None:
    """Say why this worker is about to end, and flush.

    The reason is ``memory``, ``max_jobs``, ``max_time``, ``timeout``, ``lost_connection``, or
    ``shutdown`` for a planned stop, which is not recorded as a restart.
    """
    if reason not in EXIT_REASONS:
        raise ValueError(f"reason must be one of {', '.join(EXIT_REASONS)}, not {reason!r}")
    if lifecycle.current_recorder() is not None:
        slot.write_exit_reason(reason)
    lifecycle.finish()


def check_instant(at: object) -> float:
    instant = epoch_seconds(at, "at")
    if instant > time() + _FURTHEST_AHEAD_SECONDS:
        raise ValueError(f"at is more than an hour ahead: {at!r}")
    return instant


def check_wait(wait_seconds: object) -> float:
    """A negative wait comes from skewed clocks, and counts as zero."""
    if type(wait_seconds) is float and 0.0 <= wait_seconds <= _LONGEST_SECONDS:
        return wait_seconds
    return max(_check_amount(wait_seconds, "wait_seconds", -math.inf, _LONGEST_SECONDS), 0.0)


def _check_amount(value: object, name: str, lowest: float, highest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    amount = float(value) if not isinstance(value, int) else value
    if not lowest <= amount <= highest:
        limit = f"at most {highest:,.0f}" if amount > highest else f"at least {lowest:,.0f}"
        raise ValueError(f"{name} must be {limit if amount == amount else 'a number'}, not {value}")
    return float(amount)
