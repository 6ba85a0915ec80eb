"""Which classes are worth naming for the workers' memory."""

from collections.abc import Sequence

from histostore.query.results import JobSummary

_LEAST_BYTES = 1_000_000
_LEAST_SHARE_OF_PEAK = 0.02


def leakers(jobs: Sequence[JobSummary]) -> list[JobSummary]:
    """The classes that have kept enough to show in a worker's size, largest first."""
    large = [
        job
        for job in jobs
        if (job.heap_growth_bytes or 0)
        >= max(_LEAST_BYTES, (job.peak_memory_bytes or 0) * _LEAST_SHARE_OF_PEAK)
    ]
    return sorted(large, key=lambda job: -(job.heap_growth_bytes or 0))
