"""Puts the routes, the access check and the error pages together."""

from functools import partial

from flask import Blueprint, Flask
from werkzeug.exceptions import HTTPException

from histostore import Metrics, StoreError
from histostore.alerting.background import BackgroundChecker
from histostore.errors import NotFoundError, QueryError
from webui import access, api, assets, responses
from webui.context import Site
from webui.pages import deploys, errors, fleet, home, incidents, job, now, queues, schedules
from webui.sharing import SharedPages

# Each is served at its name, and the home page at the root.
_PAGES = (
    *(home.home_page, now.now_page, errors.errors_page, queues.queues_page, fleet.fleet_page),
    *(job.job_page, job.runs_page, schedules.schedules_page, deploys.deploys_page),
    *(incidents.incidents_page, incidents.incident_page, incidents.report_page),
)


def create_blueprint(
    *, authorize: access.Authorize | None = None, metrics: Metrics | None = None
) -> Blueprint:
    """Return the UI as a blueprint, to be registered under any prefix.

    `authorize` runs before every request but those for ``/healthz``. It returns True to let the
    request in, False to refuse it, or a response such as a redirect to a login page. It may take
    the request as its one argument. With neither `authorize` nor ``HISTOSTORE_AUTH``, it lets
    nobody in. `metrics` is what to show; by default, ``histostore.Metrics()``.
    """
    metrics = metrics or Metrics()
    blueprint = unguarded_blueprint(metrics)
    blueprint.before_request(partial(access.check, metrics.settings.auth, authorize))
    return blueprint


def unguarded_blueprint(metrics: Metrics) -> Blueprint:
    blueprint = Blueprint("histostore", __name__, template_folder="templates")
    # This runs before the host's own hooks, whose errors our pages may have to show.
    blueprint.url_value_preprocessor(Site(metrics).begin_request)
    # Not before the first request: a worker that only imports the application must not check.
    blueprint.before_app_request(BackgroundChecker(metrics).start)
    blueprint.after_request(responses.finish)
    # Any other exception is ours. Flask logs it, and hands it on as an HTTPException.
    for error in (QueryError, NotFoundError, StoreError, HTTPException):
        blueprint.register_error_handler(error, responses.explain)

    shared = SharedPages()
    for page in _PAGES:
        name = page.__name__.removesuffix("_page")
        rule = "/" if name == "home" else f"/{name}"
        blueprint.add_url_rule(rule, name, partial(shared.serve, page))
    blueprint.add_url_rule("/api/<name>", "api", api.document)
    blueprint.add_url_rule("/metrics", "metrics", api.prometheus)
    blueprint.add_url_rule("/healthz", "healthz", api.health)
    blueprint.add_url_rule("/assets/<version>/<name>", "asset", assets.serve)
    return blueprint


def create_app(
    *, authorize: access.Authorize | None = None, metrics: Metrics | None = None
) -> Flask:
    """Return the UI as a WSGI application. The arguments are those of `create_blueprint`."""
    return app_of(create_blueprint(authorize=authorize, metrics=metrics))


def app_of(blueprint: Blueprint) -> Flask:
    app = Flask(__name__, static_folder=None)
    # A blueprint must leave unknown paths to its host. Here they are ours, to guard and explain.
    blueprint.add_url_rule("/<path:path>", "unknown", responses.unknown_path)
    app.register_blueprint(blueprint)
    return app
