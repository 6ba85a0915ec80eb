"""The routes that programs read: JSON, Prometheus and health."""

from flask import Response, jsonify, request
from werkzeug.exceptions import NotFound

from histostore import StoreError
from histostore.prometheus import CONTENT_TYPE
from webui.view import Site

# Each route is the method of Metrics with the same name, and takes these of its keywords.
_PARAMETERS = {
    "contents": ("period", "end"),
    "now": (),
    "backlog": ("period", "end", "queue"),
    "jobs": ("period", "end", "q", "queue"),
    "queues": ("period", "end"),
    "job": ("period", "end", "job_class", "queue"),
    "series": ("period", "end", "queue"),
    "errors": ("period", "end", "job_class", "queue"),
    "deploys": ("period", "end"),
    "compare": ("deploy", "at"),
    "verdicts": ("q", "job_class", "end"),
    "problems": (),
    "fleet": ("period", "end"),
    "restarts": ("period", "end"),
}


def document(site: Site, name: str) -> Response:
    if name not in _PARAMETERS:
        raise NotFound(f"The routes under /api/ are {', '.join(_PARAMETERS)}.")
    arguments = {key: request.args.get(key, "") for key in _PARAMETERS[name]}
    return jsonify(getattr(site.metrics, name)(**arguments).to_dict())


def prometheus(site: Site) -> Response:
    return Response(site.metrics.prometheus(), content_type=CONTENT_TYPE)


def health(site: Site) -> Response:
    try:
        site.metrics.ping()
    except StoreError:
        # Anyone may ask, so the response does not say where Redis is.
        return Response("Redis is unavailable\n", 503, mimetype="text/plain")
    return Response("ok\n", mimetype="text/plain")
