"""``histostore web``: the UI under gunicorn."""

from __future__ import annotations

import gc
import os
import re
import secrets
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click
from gunicorn.app.base import BaseApplication

from histostore.cli.listener import browser_url, listen
from histostore.cli.options import BIND, command, open_metrics
from histostore.cli.terminal import format_destination, warn, warn_if_unreachable
from histostore.errors import QueryError

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIApplication, WSGIEnvironment

    from histostore import Metrics


_SHARED_MEMORY = "/dev/shm"
_DEFAULTS = {
    "workers": 2,
    # Threads, because a browser's idle connections would each block a sync worker.
    "worker_class": "gthread",
    "threads": 4,
    "graceful_timeout": 3,
    # Longer than a load balancer keeps an idle connection, or it would reuse one that we closed.
    "keepalive": 75,
    "limit_request_line": 8190,  # Long class names travel in the query.
    "loglevel": "warning",
    "control_socket_disable": True,  # gunicorn 25.1 and later
}


class _Server(BaseApplication):  # type: ignore[misc]
    """Unlike the gunicorn command, this ignores another app's gunicorn.conf.py and PORT."""

    def __init__(
        self, app: WSGIApplication, listener: socket.socket, workers: int | None, metrics: Metrics
    ) -> None:
        from histostore.alerting.background import BackgroundChecker

        self._app, self._checker = app, BackgroundChecker(metrics)
        self._from_command_line = {"bind": f"fd://{listener.detach()}", "workers": workers}
        super().__init__()

    def load_config(self) -> None:
        # A container with a read-only root still has this folder.
        folder = {"worker_tmp_dir": _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None}
        given = vars(self.cfg.parser().parse_args(self.cfg.get_cmd_args_from_env()))
        for name in ("bind", "config"):
            if given.pop(name):
                warn(f"--{name} in GUNICORN_CMD_ARGS is ignored.")
        for values in (_DEFAULTS, folder, given, self._from_command_line):
            for name, value in values.items():
                if value is not None and name in self.cfg.settings:
                    self.cfg.set(name, value)

    def load(self) -> WSGIApplication:
        gc.freeze()  # Or each full collection walks all of numpy and Flask, in some request.
        self._checker.start(first_after_seconds=1)  # even if nobody visits
        return self._app


def _under(prefix: str, app: WSGIApplication) -> WSGIApplication:
    """Put the prefix in every link. A request may lack it: probes do, and some proxies strip it."""

    def call(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if f"{path}/".startswith(f"{prefix}/"):
            path = path.removeprefix(prefix) or "/"
        environ.update(SCRIPT_NAME=prefix, PATH_INFO=path)
        return app(environ, start_response)

    return call if prefix else app


def _read_prefix(text: str) -> str:
    path = text.strip().strip("/")
    if path and not re.fullmatch(r"[\w~-][\w.~-]*(/[\w~-][\w.~-]*)*", path, re.ASCII):
        raise QueryError(f"--prefix takes a path such as /jobs, not {text!r}.")
    return path and f"/{path}"


@command(open_metrics, BIND)
@click.option("--no-auth", is_flag=True, help="Ask for no token: something else guards it.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Processes.  [default: 2]")
@click.option(
    "--prefix",
    metavar="PATH",
    default="",
    envvar="SCRIPT_NAME",
    help="The path at which a proxy shows the UI, such as /jobs.",
)
def web(metrics: Metrics, bind: str, no_auth: bool, workers: int | None, prefix: str) -> None:
    """Serve the charts, the JSON API and /metrics.

    Without HISTOSTORE_AUTH, it lets in whoever has the link that it prints.
    """
    import webui
    from webui.token_guard import TokenGuard

    prefix = _read_prefix(prefix)
    os.environ.pop("SCRIPT_NAME", None)  # gunicorn would answer 500 to any path outside it
    settings, listener = metrics.settings, listen(bind)
    warn_if_unreachable(settings)
    # Only the password or the token stands in the way.
    app: WSGIApplication = webui.create_app(metrics=metrics, authorize=lambda: True)
    url = f"{browser_url(listener).rstrip('/')}{prefix}/"
    if not (settings.auth or no_auth):
        token = secrets.token_hex(24)
        app, url = TokenGuard(app, token, listener.getsockname()[1]), f"{url}?token={token}"
    click.echo(f"Serving {url} from {format_destination(settings)}.")
    _Server(_under(prefix, app), listener, workers, metrics).run()
