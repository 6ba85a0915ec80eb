"""What recent deploys made worse."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from histostore.analysis.compare_results import CompareReport, JobComparison
from histostore.analysis.results import Deploy
from webui.view import Period, Site

# More than one, so that a harmless deploy does not hide the harmful one before it.
_DEPLOYS_COMPARED = 3


@dataclass(frozen=True)
class DeployHighlight:
    latest: CompareReport | None
    regressions: dict[str, tuple[Deploy, JobComparison]]


def highlight(site: Site, period: Period) -> DeployHighlight:
    comparisons = _recent_comparisons(site, period)
    return DeployHighlight(comparisons[0] if comparisons else None, _regressions(comparisons))


def _recent_comparisons(site: Site, period: Period) -> list[CompareReport]:
    """Compare the period's last deploys, newest first, or else the last one before it."""
    marks = site.metrics.deploys(period=period.longest_seconds, end=period.end).deploys
    in_period = [each for each in marks if each.at.timestamp() >= period.window.start]
    chosen = in_period[-_DEPLOYS_COMPARED:] or marks[-1:]
    return [
        site.cached(deploy, partial(site.metrics.compare, deploy.label, at=deploy.at))
        for deploy in reversed(chosen)
    ]


def _regressions(comparisons: Sequence[CompareReport]) -> dict[str, tuple[Deploy, JobComparison]]:
    """Return each class whose latest change was for the worse, and the deploy that made it."""
    latest: dict[str, tuple[Deploy, JobComparison]] = {}
    for report in comparisons:
        for job in report.jobs:
            if job.changes:
                latest.setdefault(job.job_class, (report.deploy, job))
    return {name: found for name, found in latest.items() if found[1].verdict == "regressed"}
