"""Which classes were running when workers crashed, and what makes workers outgrow their memory."""

from dataclasses import dataclass

from histostore.query.restarts import Restart, RestartsReport
from webui.view import Period, Site

# How far the reporters' last sample may lag behind the last run before they count as stopped.
_SAMPLE_LAG_SECONDS = 900


@dataclass(frozen=True)
class Killer:
    """The crashes during one class. The latest is None once it has left the list of recent ones."""

    job_class: str
    count: int
    latest: Restart | None


@dataclass(frozen=True)
class CrashHighlight:
    is_measured: bool
    restarts: RestartsReport
    killers: list[Killer]


def highlight(site: Site, period: Period) -> CrashHighlight | None:
    restarts = site.metrics.restarts(end=period.end)
    if not (site.settings.insights or restarts.counts or restarts.vanished):
        return None
    return CrashHighlight(is_measured(period) or bool(restarts.counts), restarts, killers(restarts))


def is_measured(period: Period) -> bool:
    """Whether a reporter watched the workers. Without one, only integrations record crashes."""
    sampled_at, ran_at = period.contents.last_sample_at, period.contents.last_run_at
    needed_until = min(period.window.end, ran_at.timestamp()) if ran_at else period.window.start
    return sampled_at is not None and sampled_at.timestamp() + _SAMPLE_LAG_SECONDS >= needed_until


def killers(restarts: RestartsReport) -> list[Killer]:
    latest = {
        each.job_class: each for each in reversed(restarts.recent) if each.reason == "crashed"
    }
    return [
        Killer(each.job_class, each.count, latest.get(each.job_class)) for each in restarts.killers
    ]
