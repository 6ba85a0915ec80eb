"""The routes that programs read: JSON, Prometheus and health."""

import inspect
from collections.abc import Callable

from flask import Response, request
from werkzeug.exceptions import NotFound

from histostore import QueryError, StoreError
from histostore.prometheus import CONTENT_TYPE
from histostore.query.sheets import to_csv
from webui.context import metrics

# Each route is the method of Metrics with the same name, and takes its parameters.
ROUTES = (
    *("contents", "now", "backlog", "jobs", "queues", "job", "series", "errors", "deploys"),
    *("compare", "verdicts", "problems", "fleet", "restarts", "schedules", "incidents", "incident"),
    *("profile", "runs", "tenants", "report"),
)


def document(name: str) -> Response:
    if name not in ROUTES:
        raise NotFound(f"The routes under /api/ are {', '.join(ROUTES)}.")
    method = getattr(metrics, name)
    arguments = _arguments(method, "format", "table")
    form, table = arguments.pop("format", "").strip().lower(), arguments.pop("table", None)
    if form not in ("", "json", "csv"):
        raise QueryError("format must be json or csv")
    if table and form != "csv":
        raise QueryError("table needs format=csv")
    report = method(**arguments)
    if form != "csv":
        return Response(report.to_json(), mimetype="application/json")
    text = to_csv(report, table or ("jobs" if name == "compare" else None))
    download = {"Content-Disposition": f'attachment; filename="histostore-{name}.csv"'}
    return Response(text, mimetype="text/csv", headers=download)


def prometheus() -> Response:
    return Response(metrics.prometheus(**_arguments(metrics.prometheus)), content_type=CONTENT_TYPE)


def _arguments(method: Callable[..., object], *more: str) -> dict[str, str]:
    """A filter that was silently dropped would pass the whole fleet off as one class."""
    parameters = inspect.signature(method).parameters
    for name, values in request.args.lists():
        if name not in (*parameters, *more):
            taken = ", ".join(parameters) or "none"
            raise QueryError(f"This route has no parameter {name!r}; it takes {taken}")
        if len(set(values)) > 1:
            raise QueryError(f"{name} may be given only once")
    required = {name: "" for name, each in parameters.items() if each.default is each.empty}
    return required | request.args.to_dict()


def health() -> Response:
    try:
        metrics.ping()
    except StoreError:
        # Anyone may ask, so the response does not say where Redis is.
        return Response("Redis is unavailable\n", 503, mimetype="text/plain")
    return Response("ok\n", mimetype="text/plain")
