"""A period beside the one before it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from histostore.detect.deploys.history import DeployHistory
from histostore.detect.deploys.results import DeployVerdict
from histostore.detect.movers import Classes, Mover, Parts, find_movers
from histostore.detect.schedules.states import read_schedules
from histostore.query import formats
from histostore.query.incidents import Incident, read_incidents
from histostore.query.jobs import read_jobs
from histostore.query.results import Document, Report, instant, iso
from histostore.query.window import WEEK_SECONDS, Window, resolve
from histostore.storage.read.snapshot import Snapshot

_PARTS = 7


@dataclass(frozen=True, kw_only=True)
class Total(Document):
    """`before` is None unless all of the earlier period is kept."""

    figure: str
    before: float | None
    after: float


@dataclass(frozen=True, kw_only=True)
class MissedSchedule(Document):
    """`count` is a least number: a schedule keeps only its latest due times."""

    name: str
    count: int


class Line(NamedTuple):
    """A line of the report, and the page with the parameters that explain it."""

    text: str
    page: str | None = None
    parameters: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class PeriodReport(Report):
    """The earlier period runs from `before_start` to `start`."""

    movers: tuple[Mover, ...]
    totals: tuple[Total, ...]
    before_start: datetime
    appeared: tuple[str, ...]
    vanished: tuple[str, ...]
    incidents: tuple[Incident, ...]
    unchecked_seconds: float
    deploys: tuple[DeployVerdict, ...]
    missed_schedules: tuple[MissedSchedule, ...]

    def sections(self, most: int) -> Iterator[tuple[str, list[Line]]]:
        """Yield each heading and its lines: at most `most`, and one that counts the rest."""

        def first(lines: Iterable[Line], limit: int = most) -> list[Line]:
            rest = len(every := list(lines)) - limit
            return every if rest <= 1 else [*every[:limit], Line(f"and {rest:,} more")]

        def moved(sign: int) -> Iterator[Line]:
            for each in self.movers:
                if each.weight * sign > 0:
                    name = each.job_class
                    yield Line(f"{name}: {each.text}", "job", {"job_class": name})

        yield "Totals", [Line(", ".join(map(_describe, self.totals)))]
        yield "Worse", first(moved(1), most + 2) or [Line("none found")]
        yield "Better", first(moved(-1), most - 2)
        yield "New", _names(self.appeared)
        yield "Gone", _names(self.vanished)
        longest = sorted(self.incidents, key=lambda i: i.began_at - (i.ended_at or self.end))
        incidents = first(map(_incident, longest), most - 1)
        if self.unchecked_seconds > (self.end - self.start).total_seconds() / 100:
            unchecked = formats.span(self.unchecked_seconds)
            incidents.append(Line(f"nobody was checking for {unchecked}"))
        yield "Incidents", incidents or [Line("none")]
        bad = [each for each in self.deploys if each.verdict == "regressed"]
        count = f"{formats.counted(len(self.deploys), 'deploy')}, {len(bad):,} regressed"
        if unjudged := sum(each.verdict in (None, "not_enough_data") for each in self.deploys):
            count += f", {unjudged:,} without a verdict"
        yield "Deploys", [Line(count, "deploys"), *first(map(_regression, bad), most - 2)]
        missed = [f"{each.name} ({each.count:,})" for each in self.missed_schedules]
        yield "Missed", _names(missed, "schedules")


def _describe(total: Total) -> str:
    is_time = total.figure == "busy_seconds"
    amount = formats.duration(total.after) if is_time else f"{total.after:,.0f}"
    word = {"executions": "runs", "busy_seconds": "busy"}.get(total.figure, total.figure)
    if total.before is None or not (total.before or total.after):
        return f"{amount} {word}"
    change = f"{total.after / total.before - 1:+.0%}" if total.before else "was 0"
    return f"{amount} {word} ({change})"


def _names(names: Sequence[str], page: str | None = None) -> list[Line]:
    return [Line(formats.listed(names), page)] if names else []


def _incident(incident: Incident) -> Line:
    lasted = incident.ended_at and formats.between(incident.began_at, incident.ended_at)
    when = f"{incident.began_at:%b %d, %H:%M}, {lasted or 'still open'}"
    what = f"{incident.subject}: {incident.kind.replace('_', ' ')}"
    return Line(f"{what} ({when})", "incident", {"id": incident.id})


def _regression(verdict: DeployVerdict) -> Line:
    worse = dict.fromkeys(c.job_class for c in verdict.changes if c.verdict == "regressed")
    text = ": ".join([verdict.deploy.label, *(line.text for line in _names([*worse]))])
    return Line(text, "deploys", {"deploy": verdict.deploy.label, "at": iso(verdict.deploy.at)})


def read_report(snapshot: Snapshot, asked: Window, history: DeployHistory) -> PeriodReport:
    # Both periods are read in one tier, so that they meet without an overlap.
    end = min(asked.end, snapshot.now)
    seconds = min(2 * (end - asked.start) + 1, snapshot.settings.history_retention)
    both = resolve(snapshot.settings, max(seconds, 60), end, WEEK_SECONDS, snapshot.state)
    step = max(both.step_seconds, asked.step_seconds)
    tier = both.tier if step == both.step_seconds else asked.tier
    later = replace(asked, start=asked.start // step * step, step_seconds=step, tier=tier)
    length = max(int((end - later.start + 1) // step), 1) * step
    part = -(-length // step // _PARTS) * step
    kept = max(snapshot.kept_since(tier), snapshot.state.first_at or snapshot.now)
    is_whole = kept < later.start - length + step
    warnings = [*asked.warnings]

    def read(start: float, stop: float) -> Classes:
        window = replace(later, start=int(start), end=stop - 0.001)
        report = read_jobs(snapshot, window, None, None)
        warnings.extend(report.warnings if stop - start >= length else ())
        return {each.job_class: each for each in report.jobs}

    last_at = later.start + length - part
    has_earlier = kept <= later.start - part
    first_at = last_at - length if has_earlier else max(later.start, kept // step * step)
    parts = Parts(
        before=read(later.start - length, later.start) if has_earlier else {},
        after=read(later.start, later.stop),
        like_last=read(first_at, min(first_at + part, last_at)) if first_at < last_at else {},
        last=read(last_at, later.stop),
    )
    header = later.header(warnings)
    notes = asked.notes if asked.kept_since else ()
    header["notes"] = notes if is_whole else (*notes, _not_kept(kept, has_earlier))
    incidents = read_incidents(snapshot, end - later.start, end)
    header["warnings"] += incidents.warnings
    verdicts = history.read(snapshot, None, None, end).verdicts

    def total(figure: str) -> Total:
        before = _sum(parts.before, figure) if is_whole else None
        return Total(figure=figure, before=before, after=_sum(parts.after, figure))

    return PeriodReport(
        before_start=instant(later.start - length),
        totals=tuple(map(total, ("executions", "failures", "retries", "busy_seconds"))),
        movers=find_movers(parts),
        appeared=tuple(name for name in parts.after if is_whole and name not in parts.before),
        vanished=tuple(name for name in parts.before if name not in parts.after),
        incidents=incidents.incidents,
        unchecked_seconds=sum((gap.end - gap.start).total_seconds() for gap in incidents.unchecked),
        deploys=tuple(each for each in verdicts if each.deploy.at >= header["start"]),
        missed_schedules=_missed(snapshot, incidents.incidents, header["start"], instant(end)),
        **header,
    )


def _not_kept(kept_since: float, has_some: bool) -> str:
    if has_some:
        since = formats.moment(instant(kept_since))
        return f"The earlier period is not kept before {since}, so totals are not compared."
    return "The earlier period is not kept, so this period's end is compared with its start."


def _sum(classes: Classes, figure: str) -> float:
    """The time of a run inside another is in the outer run's already."""
    total: float = sum(getattr(each, figure) for each in classes.values())
    nested = sum(each.nested_seconds for each in classes.values())
    return total - nested if figure == "busy_seconds" else total


def _missed(
    snapshot: Snapshot, incidents: Sequence[Incident], start: datetime, end: datetime
) -> tuple[MissedSchedule, ...]:
    listed = Counter(
        schedule.name
        for schedule in read_schedules(snapshot).schedules
        for due in schedule.recent
        if due.outcome == "missed" and start <= due.due_at <= end
    )
    counts = listed | Counter(each.subject for each in incidents if each.kind == "missed")
    return tuple(MissedSchedule(name=name, count=count) for name, count in counts.most_common())
