"""A page's URL holds all that it shows. This reads the parameters, and carries them on in links."""

import inspect
from typing import Any
from urllib.parse import quote_plus

from flask import g, request, url_for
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
    return _url(endpoint, parameters)


def same_page(**changes: Any) -> str:
    """Return this page's URL with some parameters replaced, or removed by None."""
    return _url(None, changes)


def csv_link(route: str, **parameters: Any) -> Markup:
    """Link to a route's CSV, with those of this page's parameters that the route takes."""
    taken = tuple(inspect.signature(getattr(Metrics, route)).parameters)[1:]
    url = url_for(".api", name=route, format="csv", **_carried(taken) | parameters)
    return Markup('<a class="csv" href="{}" title="Download this table">CSV</a>').format(url)


def _url(endpoint: str | None, changes: dict[str, Any]) -> str:
    """The rows of a table share all but their own values, since url_for is slow."""
    urls, key = g.histostore_urls, (endpoint, *changes)
    if key not in urls:
        page = endpoint or page_name()
        # A class's page holds the home table's state for the way back. Others would ignore it.
        keeps_table = page_name() == page or {page_name(), page} == {"home", "job"}
        kept = _VIEW_PARAMETERS + _TABLE_PARAMETERS * keeps_table + _OWN_PARAMETERS * (not endpoint)
        urls[key] = url_for(f".{page}", **_carried(kept) | dict.fromkeys(changes))
    url: str = urls[key]
    for name, value in changes.items():
        if value is not None:
            url += f"{'&' if '?' in url else '?'}{name}={quote_plus(str(value), ':')}"
    return url


def _carried(names: tuple[str, ...]) -> dict[str, Any]:
    # Only known names are carried: url_for reads some others, such as _external, as options.
    return {name: request.args.getlist(name) for name in names}


def deploy_url(deploy: Deploy) -> str:
    return link("deploys", deploy=deploy.label, at=iso(deploy.at))
