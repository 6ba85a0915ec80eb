"""Jobs that died with a process of a pool whose supervisor does not say so."""

from __future__ import annotations

from histostore.integrations.common import has_insights
from histostore.journal import files, status_reader
from histostore.journal.processes import starter_pid
from histostore.process.runtime import runtime
from histostore.recording.attempts import Attempts, error_of_lost_job


def count_jobs_of_dead_siblings() -> None:
    """For a new process, before its runtime sweeps their files. A reporter does this itself."""
    if has_insights():
        return
    for status in status_reader.read_children(runtime().folder, starter_pid()):
        if not status.is_alive and not status.is_watched and files.remove(status.path):
            for job in status.jobs:
                if not job.is_ignored:
                    error = error_of_lost_job(status.reason)
                    Attempts().record_ended(job.job_class, job.queue, job.job_id, error=error)
