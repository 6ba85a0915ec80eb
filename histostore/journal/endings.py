"""What the end of a process leaves to record: the jobs that it lost, and the restart."""

from collections.abc import Sequence

from histostore.errors import StopTimedOut, TimeLimitExceeded, WorkerLost
from histostore.journal import errors, layout, records, rows
from histostore.journal.checks import LONGEST_SECONDS
from histostore.journal.layout import Supervisor
from histostore.journal.reader import Status
from histostore.journal.work import Work
from histostore.reasons import CRASHED, SHUTDOWN, STOP_TIMEOUT
from histostore.storage.schema.fleet_tables import SUSPECTS, RestartEvent, Suspect
from histostore.storage.schema.tables import Event
from histostore.storage.write.batches import Row

_MAX_RUNNING_CLASSES = 8
_LEAST_BYTES = 1_000_000
_LOST_JOBS_ERRORS = {"timeout": TimeLimitExceeded, STOP_TIMEOUT: StopTimedOut}


def reason_of(status: Status) -> str | None:
    """Return the reason that the process or its parent gave, unless it was killed as it drained."""
    is_cut_short = status.reason == SHUTDOWN and status.jobs and not status[layout.IS_CLOSED]
    return STOP_TIMEOUT if is_cut_short else status.reason


def lost_jobs(status: Status, work: Work | None = None) -> list[Row | Event]:
    """Count each job that was running when its process died, under that worker's name."""
    outcome, at = layout.LOST_OUTCOMES[status[layout.LOST_OUTCOME]], status.ended_at
    if outcome is None:
        return []
    error = _LOST_JOBS_ERRORS.get(reason_of(status) or "", WorkerLost)()
    lost = [job for job in status.jobs if not job.is_ignored]
    names = {n: (job.job_class, job.queue, job.schedule) for n, job in enumerate(lost, 1)}
    chunks = []
    for number, job in enumerate(lost, 1):
        seconds = min(max(at - status.time_of(job.started), 0), LONGEST_SECONDS)
        failure = errors.describe(error, job.job_class)
        details = records.details_of(job.wait_seconds, job.job_id, job.tenant, failure)
        chunks.append(records.pack(number, outcome, 0, seconds if job.started else 0, at, details))
    return rows.summarise(chunks, names, status.identity.worker_name, work)


def restart(
    supervisor: Supervisor, reason: str, statuses: Sequence[Status], signal: str | None = None
) -> list[Row | Event]:
    """Record one end, of one process or of several that died together, unless it was planned."""
    if reason == SHUTDOWN:
        return []
    status = max(statuses, key=lambda each: (each[layout.LEAK_BYTES], len(each.jobs)))
    running = sorted({job.job_class for each in statuses for job in each.jobs})
    if not running and (last_job_class := status.job_class_in(layout.LAST_JOB)):
        running = [last_job_class]  # a memory limit is checked once the job has ended
    signal = signal or status.signal
    may_be_memory = reason == "memory" or (reason == CRASHED and signal in ("SIGKILL", None))
    event = RestartEvent(
        at=max(each.ended_at for each in statuses),
        supervisor=supervisor.name,
        queue_group=supervisor.queue_group,
        worker=status.identity.worker_name or None,
        reason=reason,
        running=tuple(running[:_MAX_RUNNING_CLASSES]),
        signal=signal,
        memory_bytes=status[layout.MEMORY_BYTES] or None,
        suspect=_suspect(status, is_crash=reason == CRASHED) if may_be_memory else None,
    )
    items = [rows.row_at(table, names, event.at, row) for table, names, row in event.rows()]
    if event.suspect is not None:
        items.append(rows.row_at(SUSPECTS, *event.suspect.row(event)))
    return [*items, event.to_event()]


def _suspect(status: Status, *, is_crash: bool) -> Suspect | None:
    """Name the class whose memory stayed, or else the one whose last run filled the worker."""
    start_bytes, leak_bytes = status[layout.START_BYTES], status[layout.LEAK_BYTES]
    memory_bytes = max(status[layout.MEMORY_BYTES], start_bytes + leak_bytes)
    grown_bytes, rise_bytes = memory_bytes - start_bytes, status[layout.LAST_RISE_BYTES]
    # A crash can have any cause, so there the leak must be large beside the whole worker too.
    least_bytes = memory_bytes / 4 if is_crash else _LEAST_BYTES
    is_leak = leak_bytes >= max((grown_bytes - rise_bytes) / 3, least_bytes)
    # A run that would have passed the limit in a new worker too is not the leak's fault.
    limit_bytes = status[layout.LIMIT_BYTES] or memory_bytes - grown_bytes / 5
    is_alone_too_much = start_bytes + rise_bytes > limit_bytes and leak_bytes < 0.8 * rise_bytes
    if (leaker := status.job_class_in(layout.LEAKER)) and is_leak and not is_alone_too_much:
        return Suspect(leaker, "leak", leak_bytes)
    last_job_class = status.job_class_in(layout.LAST_JOB)
    if last_job_class and rise_bytes >= max(grown_bytes / 3, least_bytes):
        return Suspect(last_job_class, "peak", memory_bytes)
    return None
