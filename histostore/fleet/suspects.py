"""Decides which job class, if any, explains the memory of a worker that has ended."""

from histostore.fleet.deaths import Worker
from histostore.reasons import CRASHED
from histostore.storage.schema.fleet_tables import Suspect

_LEAST_BYTES = 1_000_000


def suspect_of(worker: Worker, reason: str) -> Suspect | None:
    status = worker.status
    may_be_out_of_memory = reason == CRASHED and worker.signal in ("SIGKILL", None)
    if status is None or not (reason == "memory" or may_be_out_of_memory):
        return None
    memory_bytes = max(worker.memory_bytes or 0, status.start_bytes + status.leak_bytes)
    # A crash can have any cause, so there the growth must be large beside the whole worker too.
    least_bytes = memory_bytes / 4 if reason == CRASHED else _LEAST_BYTES
    needed_bytes = max((memory_bytes - status.start_bytes) / 3, least_bytes)
    # What the last job kept shows in its peak too, and is a leak.
    if status.leaker and status.leak_bytes >= max(needed_bytes, status.last_rise_bytes * 0.8):
        return Suspect(status.leaker, "leak", status.leak_bytes)
    if status.last_job_class and status.last_rise_bytes >= needed_bytes:
        return Suspect(status.last_job_class, "peak", memory_bytes)
    return None
