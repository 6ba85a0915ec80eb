"""Puts the routes, the access check and the error pages together."""

import os
from functools import partial

from flask import Blueprint, Flask
from werkzeug.exceptions import HTTPException

from histostore import Metrics, StoreError
from histostore.alerting.background import BackgroundChecker
from histostore.errors import NotFoundError, QueryError
from webui import access, api, assets, responses
from webui.pages import (
    deploys,
    errors,
    fleet,
    incidents,
    job,
    now,
    ranking,
    report,
    runs,
    schedules,
)
from webui.sharing import SharedPages
from webui.view import Site

_PAGES = {
    "home": ("/", ranking.jobs_page),
    "now": ("/now", now.now_page),
    "queues": ("/queues", ranking.queues_page),
    "errors": ("/errors", errors.errors_page),
    "runs": ("/runs", runs.runs_page),
    "job": ("/job", job.job_page),
    "incidents": ("/incidents", incidents.incidents_page),
    "incident": ("/incident", incidents.incident_page),
    "schedules": ("/schedules", schedules.schedules_page),
    "report": ("/report", report.report_page),
    "deploys": ("/deploys", deploys.deploys_page),
    "fleet": ("/fleet", fleet.fleet_page),
}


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
    site = Site(metrics, notice=os.environ.get("HISTOSTORE_WEB_NOTICE"))
    blueprint = Blueprint("histostore", __name__, template_folder="templates")
    # Not before the first request: a worker that only imports the application must not check.
    blueprint.before_app_request(BackgroundChecker(metrics).start)
    blueprint.after_request(responses.finish)
    # Any other exception is ours. Flask logs it, and hands it on as an HTTPException.
    for error in (QueryError, NotFoundError, StoreError, HTTPException):
        blueprint.register_error_handler(error, partial(responses.explain, site))

    shared = SharedPages()
    for endpoint, (rule, page) in _PAGES.items():
        blueprint.add_url_rule(rule, endpoint, partial(shared.serve, partial(page, site)))
    blueprint.add_url_rule("/api/<name>", "api", partial(api.document, site))
    blueprint.add_url_rule("/metrics", "metrics", partial(api.prometheus, site))
    blueprint.add_url_rule("/healthz", "healthz", partial(api.health, site))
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
