"""Find a deploy's mark, the spans around it, and the marks that a change can be blamed on."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from histostore.detect import numbers
from histostore.detect.changes import Shift
from histostore.errors import NotFoundError
from histostore.query.results import Deploy, instant
from histostore.storage.verdicts import Mark


def as_deploy(mark: Mark) -> Deploy:
    return Deploy(at=instant(mark[0]), label=mark[1])


def find_mark(marks: Sequence[Mark], deploy: str | None, at: float | None) -> Mark:
    """Return the latest mark with this label, or else with this prefix, in the second of `at`."""
    wanted = (deploy or "").strip()
    if not marks:
        raise NotFoundError("no deploy has been marked; mark one with `histostore mark-deploy`")
    found = [mark for mark in marks if mark[1].strip().startswith(wanted)]
    found = [mark for mark in found if at is None or abs(mark[0] - at) < 1]
    if not found:
        named = f" has a label that starts with {wanted!r}" if wanted else " was marked"
        when = "" if at is None else " at that instant"
        raise NotFoundError(f"no deploy{named}{when}; the latest is {marks[-1][1]!r}")
    return ([mark for mark in found if mark[1].strip() == wanted] or found)[-1]


def between(marks: Sequence[Mark], start: float, stop: float) -> Sequence[Mark]:
    return marks[bisect.bisect_left(marks, (start,)) : bisect.bisect_left(marks, (stop,))]


@dataclass(frozen=True)
class Spans:
    """Equal spans on the two sides of a mark. The steps that hold marks ran both versions."""

    step_seconds: int
    before_end: int
    after_start: int
    seconds: int
    near: Sequence[Mark]  # the mark, and those too near to be told from it

    @classmethod
    def around(cls, marks: Sequence[Mark], at: float, step: int, now: float) -> Spans:
        def floor(moment: float) -> int:
            return int(moment // step * step)

        first = min(at - numbers.SHORTEST_SECONDS, floor(at))
        last = max(at + numbers.SHORTEST_SECONDS, floor(at) + step)
        near = between(marks, first, last)
        before_end, after_start = floor(near[0][0]), floor(at) + step
        room = [before_end - floor(each) - step for each, _ in between(marks, 0, first)[-1:]]
        room += [floor(each) - after_start for each, _ in between(marks, last, math.inf)[:1]]
        seconds = min(max(min([numbers.SPAN_SECONDS, *room]), step), floor(now) - floor(at))
        return cls(step, before_end, after_start, max(seconds, 0), near)

    @property
    def start(self) -> int:
        return self.before_end - self.seconds

    @property
    def end(self) -> int:
        return self.after_start + self.seconds


def suspects(marks: Sequence[Mark], shift: Shift) -> list[Mark]:
    """Return the marks that the change may have begun at, oldest first."""
    # A mark may be made a little after its workers have started.
    latest, ended_at = shift.latest + 120, shift.ended_at or math.inf
    # A class that is new may have had no occasion to run until long after its deploy.
    reach = numbers.ROLL_OUT_SECONDS if shift.baseline.start < shift.baseline.stop else math.inf
    # A change that began late in a step hardly shows until the next.
    step = shift.track.step_at(shift.earliest)
    slack = min(shift.track.edges[step + 1] - shift.track.edges[step], numbers.ROLL_OUT_SECONDS)
    found = between(marks, shift.earliest - slack, shift.latest)
    found = found or between(marks, shift.earliest - reach, latest)[-1:]
    if not found:
        return []
    first, last = found[0][0] - numbers.SHORTEST_SECONDS, found[-1][0] + numbers.SHORTEST_SECONDS
    # The mark that ended it is innocent, where the steps are short enough to show that.
    return [m for m in between(marks, first, last) if m[0] < ended_at - 60 or m == found[0]]


def ended_by(marks: Sequence[Mark], deployed_at: float, ended_at: float | None) -> Mark | None:
    """Return the later mark at which a change ended, if there is one."""
    if ended_at is None:
        return None
    first = max(ended_at - numbers.ROLL_OUT_SECONDS, deployed_at + 1)
    found = between(marks, first, ended_at + numbers.SHORTEST_SECONDS)
    return min(found, key=lambda mark: abs(mark[0] - ended_at), default=None)
