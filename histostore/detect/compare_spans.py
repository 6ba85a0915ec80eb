"""Find a deploy's mark, and choose the spans on either side of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from histostore.errors import NotFoundError
from histostore.names import check_name
from histostore.settings import Settings
from histostore.storage.schema.tables import MINUTES, TEN_MINUTES, Tier

LONGEST_SPAN_SECONDS = 30 * 60
# In less time than this, a slowdown cannot be told from warm-up.
SHORTEST_SPAN_SECONDS = 5 * 60
HISTORY_SECONDS = 3 * 3600
_WARM_UP_SECONDS = 3 * 60
_EXPIRED = "the runs from before it have expired"

Mark = tuple[float, str]


class Spans(NamedTuple):
    """Equal spans before and after a group of marks, and what cut them short."""

    tier: Tier
    marks: Sequence[Mark]
    previous_mark_at: float
    next_mark_at: float
    seconds: int
    limit: str

    @property
    def before_end(self) -> int:
        return int(self.marks[0][0] // self.tier.step_seconds) * self.tier.step_seconds

    @property
    def after_start(self) -> int:
        return int(self.marks[-1][0] // self.tier.step_seconds + 1) * self.tier.step_seconds

    @property
    def start(self) -> int:
        return self.before_end - self.seconds

    @property
    def end(self) -> int:
        return self.after_start + self.seconds

    @property
    def baseline_start(self) -> float:
        """Up to half an hour more than the span, if the deploy before had settled by then."""
        longest = self.start - min(2 * self.seconds, LONGEST_SPAN_SECONDS)
        settled_at = self.previous_mark_at + SHORTEST_SPAN_SECONDS + self.tier.step_seconds
        return min(max(longest, settled_at), self.start)

    @property
    def warm_at(self) -> int:
        """Where the judged steps begin: after the warm-up, but no later than half way."""
        step = self.tier.step_seconds
        warm_up_steps = math.ceil((self.marks[-1][0] + _WARM_UP_SECONDS - self.after_start) / step)
        return self.after_start + step * min(warm_up_steps, self.seconds // step // 2)


def find_mark(marks: Sequence[Mark], deploy: str | None, at: float | None) -> Mark:
    """Return the latest mark with this label, or else with this prefix, in the second of `at`."""
    blank = deploy is None or (isinstance(deploy, str) and not deploy.strip())
    wanted = "" if blank else check_name(deploy, "deploy").strip()
    if not marks:
        raise NotFoundError("no deploy has been marked; mark one with `histostore mark-deploy`")
    found = [
        (marked_at, label)
        for marked_at, label in marks
        if label.strip().startswith(wanted) and (at is None or abs(marked_at - at) < 1)
    ]
    if not found:
        named = f" has a label that starts with {wanted!r}" if wanted else " was marked"
        when = "" if at is None else " at that instant"
        raise NotFoundError(f"no deploy{named}{when}; the latest is {marks[-1][1]!r}")
    return ([mark for mark in found if mark[1].strip() == wanted] or found)[-1]


def choose_spans(settings: Settings, marks: Sequence[Mark], place: int, now: float) -> Spans:
    """Use minute rows, unless they have begun to expire and ten-minute rows reach further."""
    by_minute, by_ten = (
        spans_in(tier, marks, place, now, now - tier.retention_seconds(settings))
        for tier in (MINUTES, TEN_MINUTES)
    )
    if by_minute.limit == _EXPIRED and (
        by_ten.seconds > by_minute.seconds or not by_minute.seconds
    ):
        return by_ten
    return by_minute


def spans_in(tier: Tier, marks: Sequence[Mark], place: int, now: float, oldest: float) -> Spans:
    """Return the spans of the mark at `place`, along with those that cannot be told from it.

    It takes in earlier marks until there is a whole span to compare with. It takes in later ones
    only until one step is its own, so that a release which was withdrawn at once is still judged.
    """
    step, most = tier.step_seconds, LONGEST_SPAN_SECONDS // tier.step_seconds

    def steps_after(earlier: int) -> int:
        # The steps that hold marks are left out, since old and new code both ran in them.
        if not 0 <= earlier < len(marks) - 1:
            return most
        return int(marks[earlier + 1][0] // step - marks[earlier][0] // step) - 1

    first = last = place
    while steps_after(first - 1) * step < SHORTEST_SPAN_SECONDS:
        first -= 1
    while steps_after(last) < 1:
        last += 1
    steps, limit = min(
        (min(most, steps_after(first - 1), steps_after(last)), ""),
        (
            int(now // step - marks[last][0] // step),
            "the step that holds its mark has not ended yet",
        ),
        (int(marks[first][0] // step - oldest // step), _EXPIRED),
        key=lambda bound: bound[0],
    )
    next_mark_at = marks[last + 1][0] if last + 1 < len(marks) else math.inf
    previous_mark_at = marks[first - 1][0] if first else 0
    return Spans(
        tier, marks[first : last + 1], previous_mark_at, next_mark_at, max(steps, 0) * step, limit
    )
