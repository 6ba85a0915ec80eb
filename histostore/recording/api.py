"""configure, record, record_queue, flush and report_exit."""

import math
from datetime import datetime
from time import time
from typing import Any

from histostore import settings as _settings
from histostore.errors import QueryError
from histostore.journal.checks import (
    LONGEST_SECONDS,
    check_amount,
    check_error,
    check_instant,
    check_job_id,
    check_outcome,
    check_tenant,
    check_wait,
)
from histostore.journal.journal import MAX_SERIES
from histostore.journal.records import details_of, pack_end
from histostore.names import check_name, check_names
from histostore.process.runtime import PROCESS, restart, runtime
from histostore.reasons import EXIT_REASONS
from histostore.storage.schema.live import (
    BACKLOG,
    LEVELS,
    QueueLoad,
    Waiting,
    backlog_row,
    level_row,
)

_LARGEST_BYTES = 2.0**47
_LARGEST_DEPTH = 10**12


def configure(url: str | None = None, **settings: Any) -> None:
    """Set where and how to record. An argument beats the environment.

    Each call states the whole configuration: a setting that it leaves out comes from the
    environment or the default. Runs recorded before the call go where they were bound.
    """
    _settings.set_current(_settings.load(url=url, **settings))
    restart()


def record(
    job_class: str,
    seconds: float,
    # Meant as keywords. With a `*`, Python would look each default up by name on every call.
    queue: str = "default",
    outcome: str | None = None,
    wait_seconds: float | None = None,
    cpu_seconds: float | None = None,
    peak_memory_bytes: float | None = None,
    heap_growth_bytes: float | None = None,
    at: float | datetime | None = None,
    job_id: object = None,
    error: BaseException | None = None,
    tenant: object = None,
) -> None:
    """Record one run that ended now, or at ``at``. It never waits for Redis.

    ``outcome`` is ``success``, ``failure``, ``retry`` or ``skipped``, and ``error`` the exception
    behind a failure or a retry. The outcome defaults to ``success``, or to ``failure`` if there is
    an error. ``tenant`` is whom the work was for. A wrong argument stores nothing, and raises
    ValueError or TypeError.
    """
    if not (type(seconds) is float and seconds >= 0.0 and seconds <= LONGEST_SECONDS):
        seconds = check_amount(seconds, "seconds", 0, LONGEST_SECONDS)
    if (
        (outcome is None or outcome == "success")
        and wait_seconds is None
        and cpu_seconds is None
        and peak_memory_bytes is None
        and heap_growth_bytes is None
        and at is None
        and job_id is None
        and error is None
        and tenant is None
    ):
        try:
            journal = PROCESS["runtime"].journal
            write = journal.write
            write(pack_end(journal.numbers[queue][job_class], seconds, time()))
            return
        except (KeyError, TypeError, ValueError):
            pass  # the names are new, or the ring is full
    if check_error(error) is not None and outcome is None:
        outcome = "failure"
    outcome = "success" if outcome is None else check_outcome(outcome)
    ended_at = time() if at is None else check_instant(at)
    wait = None if wait_seconds is None else check_wait(wait_seconds)
    job_id = None if job_id is None else check_job_id(job_id)
    tenant = None if tenant is None else check_tenant(tenant)
    cpu = peak = growth = None
    if cpu_seconds is not None:
        cpu = check_amount(cpu_seconds, "cpu_seconds", 0, LONGEST_SECONDS)
    if peak_memory_bytes is not None:
        peak = check_amount(peak_memory_bytes, "peak_memory_bytes", 0, _LARGEST_BYTES)
    if heap_growth_bytes is not None:
        limit = _LARGEST_BYTES
        growth = check_amount(heap_growth_bytes, "heap_growth_bytes", -limit, limit)
        growth = growth if outcome == "success" else None
    own = runtime()
    job_class, queue = check_names(job_class, queue)
    failure = own.describe(job_class, outcome, error)
    details = details_of(wait, job_id, tenant, failure, cpu, peak, False, growth)
    own.add_run(job_class, queue, outcome, 0.0, seconds, ended_at, details)


def record_queue(queue: str, depth: int, *, oldest_age_seconds: float | None = None) -> None:
    """Say how many jobs are due and have not started. It touches only memory.

    The latest call for a queue stands, from whichever process: depths do not add up.
    """
    queue = check_name(queue, "queue")
    count = check_amount(depth, "depth", 0, _LARGEST_DEPTH)
    if not count.is_integer():
        raise QueryError(f"depth must be a whole number, not {depth}")
    if oldest_age_seconds is not None:
        # A negative age comes from skewed clocks, like a negative wait.
        age = check_amount(oldest_age_seconds, "oldest_age_seconds", -math.inf, LONGEST_SECONDS)
        oldest_age_seconds = max(age, 0.0)
    own = runtime()
    if own.settings.enabled and own.settings.live:
        waiting = Waiting(int(count), None, oldest_age_seconds)
        if queue in own.live.readings or len(own.live.readings) < MAX_SERIES:
            own.live.readings[queue] = waiting
        own.add_row(BACKLOG, (queue,), time(), backlog_row(waiting, QueueLoad()))
        own.add_row(LEVELS, (queue,), time(), level_row(waiting, None, time()))


def flush(timeout: float = 5.0) -> bool:
    """Wait until all that was recorded is in Redis. False means that the time ran out first."""
    return runtime().flush(check_amount(timeout, "timeout", 0, math.inf))


def report_exit(reason: str) -> None:
    """Say why this worker is about to end, and flush.

    The reason is ``memory``, ``max_jobs``, ``max_time``, ``timeout``, ``lost_connection``, or
    ``shutdown`` for a planned stop, which is not recorded as a restart.
    """
    if reason not in EXIT_REASONS:
        raise QueryError(f"reason must be one of {', '.join(EXIT_REASONS)}, not {reason!r}")
    runtime().write_exit_reason(reason)
    runtime().send_the_rest()
