"""The classes that fail most."""

from collections.abc import Sequence
from dataclasses import dataclass

from histostore.query.results import JobSummary


@dataclass(frozen=True)
class FailureHighlight:
    failing: list[JobSummary]
    failed_runs: int
    runs: int


def highlight(jobs: Sequence[JobSummary]) -> FailureHighlight:
    failing = [job for job in jobs if job.failure_rate]
    return FailureHighlight(
        failing=sorted(failing, key=lambda job: job.successes - job.executions),
        failed_runs=sum(job.failures + job.retries for job in failing),
        runs=sum(job.executions for job in jobs),
    )
