"""Where a class's time goes, from samples of its stacks; and which place has grown."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from histostore.query import formats
from histostore.query.errors import Frame, frame
from histostore.query.jobs import report_header
from histostore.query.results import Document, Report, instant
from histostore.query.summaries import errors_in, selecting, successes_in
from histostore.query.window import DAY_SECONDS, Window, window_between
from histostore.storage.read.attachments import read_tallies
from histostore.storage.read.snapshot import Select, Snapshot
from histostore.storage.schema.job_tables import ERRORS
from histostore.storage.schema.lines import PLACES, SampledPlace
from histostore.storage.schema.tables import JOBS
from histostore.storage.schema.tallies import Span, Tallies, Tally

# With so many, a share is right within ten points, 19 times in 20.
ENOUGH_SAMPLES = 100
MAX_LISTED = 25
_FEWEST_COMPARED = 30
_COMPARED_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class Place(Document):
    """With no `location`, it is computing that cannot be placed, or `inside` the framework.

    Only a place that has grown has `seconds_per_run_before`.
    """

    location: Frame | None
    via: Frame | None
    inside: str | None
    share: float
    seconds_per_run: float | None
    seconds_per_run_before: float | None = None

    @property
    def where(self) -> str:
        if self.location is None:
            return f"{self.inside}, around the job's own code" if self.inside else "brief computing"
        inside = f", inside {self.inside}" if self.inside else ""
        return f"{self.location.file}:{self.location.line}{inside}"

    @property
    def text(self) -> str:
        if self.seconds_per_run_before is None:
            return f"{self.share:.0%} in {self.where}"
        before, after = map(formats.duration, (self.seconds_per_run_before, self.seconds_per_run))
        return f"{before} → {after} a run in {self.where}"


@dataclass(frozen=True, kw_only=True)
class ProfileReport(Report):
    """Largest first. The places that are too small to be kept have the `other_share`."""

    job_class: str
    samples: int
    has_enough_samples: bool
    places: tuple[Place, ...]
    other_share: float | None


class _Profile:
    """Some spans, added up. A place that a deploy has moved has its latest lines."""

    def __init__(self, snapshot: Snapshot, select: Select, spans: list[tuple[Span, Tally]]) -> None:
        self.start = min((span.at for span, _ in spans), default=0)
        self.stop = max((span.at + span.seconds for span, _ in spans), default=0)
        self.samples = total_ms = 0
        milliseconds, latest = Counter[SampledPlace](), {}
        for _, tally in sorted(spans, key=lambda each: each[0]):
            for name, (samples, own_ms, *_) in tally.items():
                self.samples, total_ms = self.samples + samples, total_ms + own_ms
                if place := SampledPlace.parse(name):
                    latest[identity := place._replace(line="", via_line="")] = place
                    milliseconds[identity] += own_ms
        seconds = self._mean_seconds(snapshot, select) if spans else None
        self.places = {
            identity: _place(latest[identity], own_ms / (total_ms or 1), seconds)
            for identity, own_ms in milliseconds.most_common()
        }

    def _mean_seconds(self, snapshot: Snapshot, select: Select) -> float | None:
        window = window_between(snapshot, self.start, min(self.stop, snapshot.now))
        rows = snapshot.read(JOBS, *window.span, select, [ERRORS])
        busy_us = int((rows.column("total_us") + rows.added(ERRORS, "run_us")).sum())
        runs = int((successes_in(rows) + errors_in(rows)).sum())
        return busy_us / 1e6 / runs if runs else None


def _spans(found: Iterable[list[Tallies] | None]) -> list[tuple[Span, Tally]]:
    return [each for own in found for tallies in own or () for each in tallies.by_span().items()]


def _place(place: SampledPlace, share: float, mean_seconds: float | None) -> Place:
    location, via = (
        frame(file, int(line) if line.isdecimal() else None, function) if file else None
        for file, line, function in (place[:3], place[3:6])
    )
    return Place(
        location=location,
        via=via,
        inside=place.inside or None,
        share=round(share, 4),
        seconds_per_run=mean_seconds and round(share * mean_seconds, 6),
    )


def read_profile(
    snapshot: Snapshot, window: Window, job_class: str, queue: str | None
) -> ProfileReport:
    select = selecting(job_class, queue)
    found = [own for _, own in read_tallies(snapshot, PLACES, select, window.start, window.stop)]
    spans = _spans(found)
    profile = _Profile(snapshot, select, spans)
    lost = [f"Samples of {job_class} are missing: a key was evicted or damaged."] * (None in found)
    header, notes = report_header(snapshot, window, lost), []
    if profile.samples < ENOUGH_SAMPLES:
        notes.append(
            f"Too few samples to trust: {profile.samples} of the {ENOUGH_SAMPLES} that it takes. "
            "Try a longer period."
        )
    if spans:
        start = min(profile.start, window.start)
        end = max(min(profile.stop, snapshot.now), window.end)
        step = max(span.seconds for span, _ in spans)
        header |= {"start": instant(start), "end": instant(round(end)), "step_seconds": step}
        if start < window.start or profile.stop > window.stop < snapshot.now:
            notes.append(f"Samples are kept per {formats.span(step)}, so the period is widened.")
    header["notes"] = *notes, *window.notes
    places = tuple(profile.places.values())[:MAX_LISTED]
    return ProfileReport(
        job_class=job_class,
        samples=profile.samples,
        has_enough_samples=profile.samples >= ENOUGH_SAMPLES,
        places=places,
        other_share=round(max(1 - sum(each.share for each in places), 0), 3) if spans else None,
        **header,
    )


def grown_place(
    snapshot: Snapshot, job_class: str, since: float, until: float = math.inf
) -> Place | None:
    """Return the place that explains most of a slowdown which began then, if the samples tell."""
    select, stop = selecting(job_class), min(until, snapshot.now + 1)
    found = read_tallies(snapshot, PLACES, select, since - DAY_SECONDS, stop)
    spans = _spans(own for _, own in found)

    def nearest(some: list[tuple[Span, Tally]]) -> _Profile:
        """Take an hour, or as much more as has ten times the fewest samples."""
        samples, taken = 0, []
        for span, tally in sorted(some, key=lambda each: abs(each[0].at - since)):
            if samples < 10 * _FEWEST_COMPARED or abs(span.at - since) <= _COMPARED_SECONDS:
                samples += sum(own[0] for own in tally.values())
                taken.append((span, tally))
        return _Profile(snapshot, select, taken)

    before = nearest([each for each in spans if sum(each[0]) <= since])
    after = nearest([each for each in spans if each[0].at >= since])
    if after.samples < _FEWEST_COMPARED:  # the span that it began in is all there is
        after = nearest([each for each in spans if sum(each[0]) > since])
    if min(before.samples, after.samples) < _FEWEST_COMPARED:
        return None
    return _most_grown(before.places, after.places, min(before.samples, after.samples))


def _most_grown(
    before: Mapping[SampledPlace, Place], after: Mapping[SampledPlace, Place], samples: int
) -> Place | None:
    """Functions are compared first, so that a line which was only reworded has not grown."""
    old, new = (
        Counter({place: each.seconds_per_run or 0.0 for place, each in side.items()})
        for side in (before, after)
    )
    by_function: dict[tuple[str, ...], list[SampledPlace]] = defaultdict(list)
    for place in {*old, *new}:
        by_function[place.file, place.function, place.inside].append(place)

    def growth(*places: SampledPlace) -> float:
        return sum(new[place] - old[place] for place in places)

    own = max(by_function.values(), key=lambda places: growth(*places), default=[])
    added = growth(*{*old, *new})
    if not (old.total() and added > 0 and growth(*own) >= added / 3):
        return None
    place = max(own, key=growth)
    # An edited line is taken for the one that has gone from its function.
    was = old[place] or max((old[each] for each in own if each not in new), default=0)
    if new[place] - was < max(added / 4, 1.5 * old.total() / math.sqrt(samples)):
        return None
    return replace(after[place], seconds_per_run_before=was)
