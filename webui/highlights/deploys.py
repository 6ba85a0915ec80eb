"""Which regressions stand, and which deploys changed a class."""

from dataclasses import dataclass
from functools import cached_property, partial

from histostore.detect.deploys.results import ClassChange, DeployVerdict, VerdictsReport
from webui.view import Period, Site


@dataclass(frozen=True)
class DeployHighlight:
    """`verdicts` has the newest first."""

    verdicts: tuple[DeployVerdict, ...]

    def changes_of(self, job_class: str) -> list[tuple[DeployVerdict, ClassChange]]:
        """Return the changes that deploys made to a class, those that stand first."""
        found = [pair for pair in self._changes if pair[1].job_class == job_class]
        return sorted(found, key=lambda pair: not pair[1].standing)

    @property
    def standing(self) -> list[tuple[DeployVerdict, ClassChange]]:
        return [pair for pair in self._changes if pair[1].standing]

    @cached_property
    def regressions(self) -> set[str]:
        return {change.job_class for _, change in self.standing}

    @cached_property
    def _changes(self) -> list[tuple[DeployVerdict, ClassChange]]:
        # Marks that were judged together share their changes, and the last of them lists them.
        listed, told = [], set()
        for verdict in self.verdicts:
            for change in verdict.changes:
                if (verdict.deploy, change.job_class, change.metric) not in told:
                    listed.append((verdict, change))
                told |= {(each, change.job_class, change.metric) for each in verdict.together_with}
        return listed


def highlight(site: Site, period: Period) -> DeployHighlight:
    return DeployHighlight(all_verdicts(site, end=period.end).verdicts)


def all_verdicts(site: Site, q: str | None = None, end: str | None = None) -> VerdictsReport:
    marks = site.metrics.deploys(period="all").deploys
    key = ("verdicts", marks[-1:], len(marks), q, end)
    return site.cached(key, partial(site.metrics.verdicts, q=q, end=end))
