"""A page's URL holds all that it shows. This reads the parameters, and carries them on in links."""

import inspect
from collections.abc import Callable
from typing import Any
from urllib.parse import quote_plus

from flask import request, url_for
from markupsafe import Markup

from histostore import Metrics
from histostore.names import check_name
from histostore.query.results import Deploy, iso

_VIEW_PARAMETERS = ("period", "end", "versus", "tz", "queue")  # every link carries these on
_TABLE_PARAMETERS = ("sort", "q", "show")
_OWN_PARAMETERS = ("job_class", "job_id", "deploy", "at", "rows", "error", "id", "workers")


def parameter(name: str) -> str | None:
    """Return it without the spaces around it, or None if it is blank."""
    return request.args.get(name, "").strip() or None


def optional_name(name: str) -> str | None:
    """Spaces are part of a class's or a queue's name, so they are kept."""
    return parameter(name) and check_name(request.args[name], name)


def page_name() -> str:
    return (request.endpoint or "").rpartition(".")[2]


def link(endpoint: str, **parameters: Any) -> str:
    """Return the URL of another page, with the same view."""
    # A class's page holds the home table's state for the way back. Other pages would ignore it.
    keeps_table = page_name() == endpoint or {page_name(), endpoint} == {"home", "job"}
    return _url(endpoint, _VIEW_PARAMETERS + _TABLE_PARAMETERS * keeps_table, parameters)


def same_page(**changes: Any) -> str:
    """Return this page's URL with some parameters replaced, or removed by None."""
    return _url(page_name(), _VIEW_PARAMETERS + _TABLE_PARAMETERS + _OWN_PARAMETERS, changes)


def csv_link(route: str, **parameters: Any) -> Markup:
    """Link to a route's CSV, with those of this page's parameters that the route takes."""
    taken = tuple(inspect.signature(getattr(Metrics, route)).parameters)[1:]
    url = _url("api", taken, {"name": route, "format": "csv", **parameters})
    return Markup('<a class="csv" href="{}" title="Download this table">CSV</a>').format(url)


def _url(endpoint: str, carried: tuple[str, ...], changes: dict[str, Any]) -> str:
    # Only known names are carried: url_for reads some others, such as _external, as options.
    kept: dict[str, Any] = {name: request.args.getlist(name) for name in carried}
    return url_for(f".{endpoint}", **kept | changes)


def links_by(endpoint: str, name: str) -> Callable[[str], str]:
    """Return `link` for each value of one parameter. A table's rows then share its work."""
    url = link(endpoint, **{name: None})
    return lambda value: f"{url}{'&' if '?' in url else '?'}{name}={quote_plus(value, safe=':')}"


def deploy_url(deploy: Deploy) -> str:
    return link("deploys", deploy=deploy.label, at=iso(deploy.at))
