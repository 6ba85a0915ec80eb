"""What pages have in common: the data source, the period being looked at, links and rendering."""

import hashlib
import inspect
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import quote, quote_plus
from weakref import WeakValueDictionary

from cachetools import TLRUCache
from flask import (
    abort,
    current_app,
    g,
    has_request_context,
    redirect,
    render_template,
    request,
    url_for,
)
from markupsafe import Markup

from histostore import Metrics, QueryError, StoreError
from histostore.detect.problems.results import ProblemsReport
from histostore.names import check_name, printable
from histostore.query import formats
from histostore.query.results import ContentsReport, Deploy, instant, iso
from histostore.query.tenants import leading
from histostore.query.window import HOUR_SECONDS, STEP_NAMES, Window, parse_instant, period_and_end
from histostore.settings import Settings, parse_duration
from webui import assets

T = TypeVar("T")
Fallback = TypeVar("Fallback")

WEEK_SECONDS = 7 * 86_400
_CACHED_SECONDS_PER_CPU_SECOND = 30
_LONGEST_CACHED_SECONDS = 60
_TENANTS_LISTED = 8
_PERIOD_MINUTES = (5, 15, 60, 240, 480, 1440, 4320, 7 * 1440, 14 * 1440)
_VIEW_PARAMETERS = ("period", "end", "versus", "tz", "queue")  # every link carries these on
_TABLE_PARAMETERS = ("sort", "q", "show")
_PAGE_PARAMETERS = (
    *_VIEW_PARAMETERS,
    *_TABLE_PARAMETERS,
    *("job_class", "job_id", "deploy", "at", "rows", "error", "id"),
)


class _Cached(NamedTuple):
    result: Any
    cpu_seconds: float


def _expiry(key: Hashable, cached: _Cached, now: float) -> float:
    return now + min(cached.cpu_seconds * _CACHED_SECONDS_PER_CPU_SECOND, _LONGEST_CACHED_SECONDS)


class Site:
    """One mounted UI."""

    def __init__(self, metrics: Metrics, notice: str | None) -> None:
        self._metrics = metrics
        self.notice = notice
        self._cache: TLRUCache[Hashable, _Cached] = TLRUCache(maxsize=64, ttu=_expiry)
        self._cache_lock = threading.Lock()
        self._turns: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()

    @property
    def metrics(self) -> Metrics:
        """A request reads through one snapshot, however many queries it makes."""
        if not has_request_context():
            return self._metrics
        return cast(
            Metrics, request.environ.setdefault("histostore.metrics", self._metrics.snapshot())
        )

    @property
    def settings(self) -> Settings:
        return self.metrics.settings

    def problems(self) -> ProblemsReport | None:
        """What is wrong right now: listed on the home page, and counted on every page."""
        try:
            return part("Problems", lambda: self.cached("problems", self.metrics.problems), None)
        except StoreError:
            return None

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Reuse a result for a time in proportion to its cost, so that a cheap one stays fresh."""
        with self.turn(key):
            with self._cache_lock:
                cached = self._cache.get(key)
            if cached is None:
                # CPU time, because waiting for a slow Redis is no reason to keep a result longer.
                cpu_before = time.thread_time()
                cached = _Cached(compute(), time.thread_time() - cpu_before)
                with self._cache_lock:
                    self._cache[key] = cached
        return cast(T, cached.result)

    def turn(self, key: Hashable) -> threading.Lock:
        """Visitors who arrive together take turns at dear work, or its memory would add up."""
        with self._cache_lock:
            return self._turns.setdefault(key, threading.Lock())


def part(title: str, build: Callable[[], T], fallback: Fallback) -> T | Fallback:
    """Build one part of a page. After a fault of ours the page says so, and shows the others."""
    try:
        return build()
    except (QueryError, StoreError):
        raise
    except Exception:
        current_app.logger.exception("histostore could not build a part of a page: %s", title)
        g.setdefault("histostore_failed_parts", []).append(title)
        return fallback


@dataclass(frozen=True)
class Period:
    """The request's period and end, and the picker that changes them."""

    seconds: float
    end: str | None
    window: Window
    contents: ContentsReport
    query: dict[str, Any]  # the keywords that ask `Metrics` for this period
    week_earlier: dict[str, Any] | None = None  # and for the one to show beside it

    @classmethod
    def requested(cls, site: Site, default_seconds: float = HOUR_SECONDS) -> "Period":
        without_start(site)
        text, end = (request.args.get(name, "").strip() or None for name in ("period", "end"))
        contents = site.metrics.contents(period=text, end=end)
        longest = contents.history_retention_seconds
        window = site.metrics.window(period=text, end=end, default_seconds=default_seconds)
        seconds = parse_duration(text, "period") if text else min(default_seconds, longest)
        query = {"period": seconds, "end": end}
        return cls(seconds, end, window, contents, query)

    @classmethod
    def comparable(cls, site: Site) -> "Period":
        """With ``versus=week``, widen the period to the steps that are kept of a week earlier."""
        period, versus = cls.requested(site), request.args.get("versus", "").strip().lower()
        if versus not in ("", "week"):
            raise QueryError("versus must be week")
        if not (versus and period.has_week_earlier):
            return period
        end = parse_instant(period.end, "end") or period.window.now
        week_earlier = {"period": period.seconds, "end": end - WEEK_SECONDS}
        then = site.metrics.window(**week_earlier)
        stop = then.stop + WEEK_SECONDS if period.end else None
        seconds = (stop or period.window.now - 0.01) - then.start - WEEK_SECONDS
        query: dict[str, Any] = {"period": min(seconds, period.longest_seconds), "end": stop}
        window = site.metrics.window(**query)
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
    def step(self) -> str:
        return STEP_NAMES[self.window.tier]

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
        usual = {minutes * 60 for minutes in _PERIOD_MINUTES}
        # A retention that is only a little longer than a usual period gets no button of its own.
        is_apart = all(not 0 < self.longest_seconds - each < each / 10 for each in usual)
        every = sorted({*usual, self.seconds, *[self.longest_seconds] * is_apart})
        return [formats.period(seconds) for seconds in every if seconds <= self.longest_seconds]

    @property
    def earlier_url(self) -> str | None:
        end = self.window.start
        return same_page(end=_minute(end)) if end > self.window.now - self.longest_seconds else None

    @property
    def later_url(self) -> str | None:
        end = self.window.stop + self.seconds
        return self.end and same_page(end=_minute(end) if end < self.window.now - 120 else None)

    @property
    def pinned_url(self) -> str:
        window = self.window
        seconds = min(window.stop - window.start, self.longest_seconds)
        return same_page(end=_minute(window.stop), period=formats.period(seconds))


def without_start(site: Site) -> None:
    """Turn ``start`` into the period and the end that a page's links and pickers carry."""
    period, start, end = (request.args.get(name, "").strip() for name in ("period", "start", "end"))
    if start:
        seconds, last = period_and_end(period, start, end, lambda: site.metrics.window().now)
        length = formats.period(max(int(seconds or 0), 1))
        abort(redirect(same_page(period=length, end=last and iso(instant(last)))))


def _minute(at: float) -> str:
    return iso(instant(at // 60 * 60))


def link(endpoint: str, **parameters: Any) -> str:
    """Return the URL of another page, with the same view."""
    here = (request.endpoint or "").rpartition(".")[2]
    # A class's page holds the home table's state for the way back. Other pages would ignore it.
    keeps_table = here == endpoint or {here, endpoint} == {"home", "job"}
    names = _VIEW_PARAMETERS + _TABLE_PARAMETERS * keeps_table
    carried = {name: request.args.getlist(name) for name in names}
    return url_for(f".{endpoint}", **{**carried, **parameters})


def links_by(endpoint: str, parameter: str, **parameters: Any) -> Callable[[str], str]:
    """Return `link` for each value of one parameter. A table's rows then share its work."""
    url = link(endpoint, **{parameter: None}, **parameters)
    start = f"{url}{'&' if '?' in url else '?'}{parameter}="
    return lambda value: start + quote_plus(value, safe=":")


def same_page(**changes: Any) -> str:
    """Return this page's URL with some parameters replaced, or removed by None."""
    # Only known names: url_for reads some others, such as _external, as options.
    kept: dict[str, Any] = {name: request.args.getlist(name) for name in _PAGE_PARAMETERS}
    return url_for(request.endpoint or "", **{**kept, **changes})


def csv_link(route: str, **parameters: Any) -> Markup:
    """Link to a route's CSV, with those of this page's parameters that the route takes."""
    taken = inspect.signature(getattr(Metrics, route)).parameters
    carried = {name: value for name, value in request.args.items() if name in taken}
    url = url_for(".api", name=route, format="csv", **{**carried, **parameters})
    return Markup('<a class="csv" href="{}" title="Download this table">CSV</a>').format(url)


def _heaviest_tenants(site: Site, job_class: str, queue: str | None, period: Period) -> Any:
    report = site.metrics.tenants(job_class, queue=queue, **period.query)
    by_time = leading(report.tenants, lambda each: each.total_seconds, _TENANTS_LISTED)
    by_errors = leading(report.tenants, lambda each: each.failures + each.retries, _TENANTS_LISTED)
    return report, by_time, by_errors


def deploy_url(deploy: Deploy) -> str:
    return link("deploys", deploy=deploy.label, at=iso(deploy.at))


def job_url(site: Site, job_id: str) -> str:
    return (site.settings.job_url or "").replace("{job_id}", quote(job_id, safe=""))


def element_id(kind: str, *names: object) -> str:
    """Return an id that outlasts a refresh, by which the browser finds the element again."""
    return f"{kind}-{hashlib.blake2b(ascii(names).encode(), digest_size=6).hexdigest()}"


def optional_name(parameter: str) -> str | None:
    text = request.args.get(parameter, "")
    return check_name(text, parameter) if text.strip() else None


def plural(number: int, singular: str, many: str | None = None) -> str:
    return f"{number:,} {singular if number == 1 else many or singular + 's'}"


def _moment(at: Any, style: str = "minute") -> Markup:
    """Return a <time> in UTC, which the browser rewrites in the reader's zone."""
    return Markup('<time datetime="{}" data-style="{}">{:%b %d, %H:%M} UTC</time>').format(
        iso(at), style, at
    )


# Handed to each template, because a blueprint's filters would leak into the host's templates.
_HELPERS: Mapping[str, Any] = {
    "csv_link": csv_link,
    "formats": formats,
    "heaviest_tenants": _heaviest_tenants,
    "instant": instant,
    "iso": iso,
    "element_id": element_id,
    "job_url": job_url,
    "link": link,
    "same_page": same_page,
    "deploy_url": deploy_url,
    "moment": _moment,
    "period_label": formats.period,
    "plural": plural,
    "printable": printable,
}


def render(site: Site, template: str, **context: Any) -> str:
    return render_template(
        f"histostore/{template}.html",
        site=site,
        insights=site.settings.insights,
        style_sheets=assets.style_sheets(),
        version=assets.current_version(),
        # An error page must not wait for Redis again.
        problems=None if template == "error" else site.problems(),
        failed_parts=g.get("histostore_failed_parts", ()),
        now=instant(int(time.time())),
        **_HELPERS,
        **context,
    )
