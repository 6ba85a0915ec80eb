"""The top of the home page: what a deploy made worse, what kills workers, and what fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from histostore.analysis.compare_results import CompareReport, JobComparison
from histostore.analysis.restarts import Restart, RestartsReport
from histostore.analysis.results import Deploy, JobSummary
from webui.columns import leaders
from webui.view import Period, Site

# More than one, so that a harmless deploy does not hide the harmful one before it.
_DEPLOYS_LOOKED_AT = 3


@dataclass(frozen=True)
class Killer:
    """The crashes during one class. The latest is None once it has left the list of recent ones."""

    job_class: str
    count: int
    latest: Restart | None


@dataclass(frozen=True)
class Answers:
    latest: CompareReport | None
    regressions: dict[str, tuple[Deploy, JobComparison]]
    restarts: RestartsReport | None
    killers: list[Killer]
    leakers: list[JobSummary]
    failing: list[JobSummary]
    failed_runs: int
    runs: int


def gather(site: Site, period: Period, jobs: Sequence[JobSummary]) -> Answers:
    comparisons = recent_comparisons(site, period)
    restarts = site.metrics.restarts(end=period.end) if site.settings.insights else None
    failing = [job for job in jobs if job.failure_rate]
    return Answers(
        latest=comparisons[0] if comparisons else None,
        regressions=regressions(comparisons),
        restarts=restarts,
        killers=killers(restarts) if restarts else [],
        leakers=leaders(jobs, "heap_growth_bytes", 1),
        failing=sorted(failing, key=lambda job: job.successes - job.executions),
        failed_runs=sum(job.failures + job.retries for job in failing),
        runs=sum(job.executions for job in jobs),
    )


def recent_comparisons(site: Site, period: Period) -> list[CompareReport]:
    """Compare the period's last deploys, newest first, or else the last one before it."""
    marks = site.metrics.deploys(period=period.longest_seconds, end=period.end).deploys
    in_period = [each for each in marks if each.at.timestamp() >= period.window.start]
    chosen = in_period[-_DEPLOYS_LOOKED_AT:] or marks[-1:]
    return [
        site.comparisons.get(deploy, partial(site.metrics.compare, deploy.label, at=deploy.at))
        for deploy in reversed(chosen)
    ]


def regressions(comparisons: Sequence[CompareReport]) -> dict[str, tuple[Deploy, JobComparison]]:
    """Return each class whose latest change was for the worse, and the deploy that made it."""
    latest: dict[str, tuple[Deploy, JobComparison]] = {}
    for report in comparisons:
        for job in report.jobs:
            if job.changes:
                latest.setdefault(job.job_class, (report.deploy, job))
    return {name: found for name, found in latest.items() if found[1].verdict == "regressed"}


def killers(restarts: RestartsReport) -> list[Killer]:
    latest = {
        each.job_class: each for each in reversed(restarts.recent) if each.reason == "crashed"
    }
    return [
        Killer(each.job_class, each.count, latest.get(each.job_class)) for each in restarts.killers
    ]
