"""The period that a page shows, and the pickers that change it."""

from dataclasses import dataclass, replace
from typing import Any

from flask import abort, redirect

from histostore import QueryError
from histostore.query import formats
from histostore.query.results import ContentsReport, instant, iso
from histostore.query.window import (
    HOUR_SECONDS,
    WEEK_SECONDS,
    Window,
    parse_instant,
    period_and_end,
)
from histostore.settings import parse_duration
from webui.context import metrics
from webui.links import optional_name, parameter, same_page

Query = dict[str, Any]  # the keywords that ask `Metrics` for a period

_USUAL_SECONDS = [60 * minutes for minutes in (5, 15, 60, 240, 480, 1440, 4320, 10_080, 20_160)]


def requested_query() -> Query:
    """Links and pickers carry only ``period`` and ``end``, so ``start`` is redirected to those."""
    period, start, end = map(parameter, ("period", "start", "end"))
    if start:
        seconds, last = period_and_end(period, start, end, lambda: metrics.window().now)
        length = formats.period(max(int(seconds or 0), 1))
        abort(redirect(same_page(period=length, end=last and iso(instant(last)))))
    return {"period": period, "end": end}


@dataclass(frozen=True)
class Period:
    seconds: float
    end: str | None
    window: Window
    contents: ContentsReport
    query: Query
    week_earlier: Query | None = None

    @classmethod
    def requested(cls, default_seconds: float = HOUR_SECONDS) -> "Period":
        asked = requested_query()
        contents = metrics.contents(**asked)
        seconds = min(default_seconds, contents.history_retention_seconds)
        seconds = parse_duration(asked["period"] or seconds, "period")
        query = asked | {"period": seconds}
        return cls(seconds, asked["end"], metrics.window(**query), contents, query)

    @classmethod
    def comparable(cls) -> "Period":
        """With ``versus=week``, widen the period to the steps that are kept of a week earlier."""
        period, versus = cls.requested(), parameter("versus")
        if versus and versus.lower() != "week":
            raise QueryError("versus must be week")
        if not (versus and period.has_week_earlier):
            return period
        end = parse_instant(period.end, "end") or period.window.now
        week_earlier = {"period": period.seconds, "end": end - WEEK_SECONDS}
        then = metrics.window(**week_earlier)
        stop = then.stop + WEEK_SECONDS if period.end else None
        seconds = (stop or period.window.now - 0.01) - then.start - WEEK_SECONDS
        query: Query = {"period": min(seconds, period.longest_seconds), "end": stop}
        window = metrics.window(**query)
        if window.start != period.window.start or window.stop != period.window.stop:
            note = "Last week is kept by the hour, so this period is widened to whole hours too."
            window = replace(window, notes=(note, *window.notes))
        return replace(period, window=window, query=query, week_earlier=week_earlier)

    @property
    def has_week_earlier(self) -> bool:
        return self.longest_seconds > WEEK_SECONDS

    @property
    def longest_seconds(self) -> float:
        return self.contents.history_retention_seconds

    @property
    def queues(self) -> list[str]:
        """The queue picker's choices. The chosen one is among them, even if it has no runs."""
        return sorted({*self.contents.queues, *filter(None, [optional_name("queue")])})

    @property
    def label(self) -> str:
        return formats.period(self.seconds)

    @property
    def covered_label(self) -> str:
        """The label of what the figures cover, if whole steps make that a tenth longer."""
        seconds = (self.window.end - self.window.start + 1) // 60 * 60
        return formats.period(seconds) if seconds > 1.1 * self.seconds else self.label

    @property
    def choices(self) -> list[str]:
        # A retention that is only a little longer than a usual period gets no button of its own.
        is_apart = all(not 0 < self.longest_seconds - each < each / 10 for each in _USUAL_SECONDS)
        every = sorted({*_USUAL_SECONDS, self.seconds, *[self.longest_seconds] * is_apart})
        return [formats.period(seconds) for seconds in every if seconds <= self.longest_seconds]

    @property
    def earlier_url(self) -> str | None:
        end = self.window.start
        return same_page(end=minute(end)) if end > self.window.now - self.longest_seconds else None

    @property
    def later_url(self) -> str | None:
        end = self.window.stop + self.seconds
        return self.end and same_page(end=minute(end) if end < self.window.now - 120 else None)

    @property
    def pinned_url(self) -> str:
        seconds = min(self.window.stop - self.window.start, self.longest_seconds)
        return same_page(end=minute(self.window.stop), period=formats.period(seconds))


def minute(at: float) -> str:
    return iso(instant(at // 60 * 60))
