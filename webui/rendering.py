"""Renders a template, with what every template may use."""

import hashlib
import html
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

import orjson
from flask import render_template
from markupsafe import Markup

from histostore import StoreError
from histostore.detect.problems.results import ProblemsReport
from histostore.names import printable
from histostore.query import formats
from histostore.query.errors import Frame
from histostore.query.results import instant, iso
from webui import assets
from webui.context import metrics, part, site
from webui.links import csv_link, deploy_url, link, page_name, parameter, same_page

T = TypeVar("T")


def problems_now() -> ProblemsReport | None:
    """They are listed on the home page, and counted on every page."""
    with suppress(StoreError):
        return part("Problems", site.cached, "problems", metrics.problems)
    return None


def first_rows(rows: Sequence[T], count: int) -> Sequence[T]:
    return rows if parameter("rows") == "all" else rows[:count]


def element_id(kind: str, *names: object) -> str:
    """Return an id that outlasts a refresh, by which the browser finds the element again."""
    return f"{kind}-{hashlib.blake2b(ascii(names).encode(), digest_size=6).hexdigest()}"


def moment(at: datetime, style: str = "minute") -> Markup:
    """Return a <time>. The browser rewrites it in the reader's zone, unless it is an age."""
    if style == "age":
        seconds = metrics.window().now - at.timestamp()
        text = f"{formats.span(seconds)} ago" if seconds >= 60 else "just now"
    else:
        text = formats.moment(at)
    return Markup(f'<time datetime="{iso(at)}" data-style="{style}">{text}</time>')


def stack_list(stack: Sequence[Frame], own: Frame | None, left_out: int = 0) -> Markup:
    """This is no macro, since a page may list thousands of frames."""
    items = [f"<li>… {formats.counted(left_out, 'outer frame')} left out</li>"] * bool(left_out)
    items += [_frame_item(frame, is_own=frame == own) for frame in stack]
    return Markup(f'<ol class="frames" aria-label="Stack, outermost first">{"".join(items)}</ol>')


def _frame_item(frame: Frame, *, is_own: bool) -> str:
    text = html.escape(printable(formats.location(frame)))
    return f'<li class="own">{text}</li>' if is_own else f"<li>{text}</li>"


def script_json(value: object) -> Markup:
    """Jinja's tojson would take longer than building a chart does."""
    return Markup(orjson.dumps(value, float).decode().replace("<", r"\u003c"))


# Handed to each template, because a blueprint's filters would leak into the host's templates.
_LINKS = (csv_link, deploy_url, link, page_name, same_page)
_WORDING = (element_id, first_rows, html.unescape, instant, iso, moment, printable)
_HELPERS = {
    function.__name__: function for function in (*_LINKS, *_WORDING, script_json, stack_list)
}


def render(template: str, **context: Any) -> str:
    is_error = template == "error"  # That page must not wait for Redis again.
    return render_template(
        f"histostore/{template}.html",
        problems=None if is_error else problems_now(),
        settings=metrics.settings,
        notice=os.environ.get("HISTOSTORE_WEB_NOTICE"),
        version=assets.VERSION,
        now=instant(int(time.time() if is_error else metrics.window().now)),
        formats=formats,
        plural=formats.counted,
        **_HELPERS,
        **context,
    )
