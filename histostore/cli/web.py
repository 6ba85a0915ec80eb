"""``histostore web``: the UI under gunicorn."""

import os
import socket

import click
from flask import Flask
from gunicorn.app.base import BaseApplication

import webui
from histostore.cli import options
from histostore.cli.listener import browser_url, listen
from histostore.cli.reachable import warn_if_unreachable
from histostore.cli.terminal import format_destination
from histostore.settings import Settings


class _Server(BaseApplication):  # type: ignore[misc]
    """Unlike the gunicorn command, this ignores another app's gunicorn.conf.py and PORT."""

    def __init__(self, app: Flask, listener: socket.socket, workers: int) -> None:
        self._app = app
        self._config = {
            "bind": f"fd://{listener.detach()}",
            "workers": workers,
            # Threads, because a browser's idle connections would each block a sync worker.
            "worker_class": "gthread",
            "threads": 4,
            "graceful_timeout": 3,
            "limit_request_line": 8190,  # Long class names travel in the query.
            "loglevel": "warning",
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._config.items():
            self.cfg.set(name, value)
        if "control_socket_disable" in self.cfg.settings:  # gunicorn 25.1 and later
            self.cfg.set("control_socket_disable", True)

    def load(self) -> Flask:
        return self._app


@click.command()
@options.bind_option
@click.option("--no-auth", is_flag=True, help="Allow any address without HISTOSTORE_AUTH.")
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    default=2,
    show_default=True,
    help="Server processes.",
)
@options.connection_options
def web(settings: Settings, bind: str, no_auth: bool, workers: int) -> None:
    """Serve the charts, the JSON API and /metrics."""
    refusal = "Set HISTOSTORE_AUTH=user:password, or pass --no-auth if something else guards it."
    listener = listen(bind, remedy_if_public=None if settings.auth or no_auth else refusal)
    os.environ.update(HISTOSTORE_URL=settings.url, HISTOSTORE_NAMESPACE=settings.namespace)
    if no_auth:
        os.environ["HISTOSTORE_WEB_ANY_HOST"] = "1"
    warn_if_unreachable(settings)
    app = webui.create_app()
    click.echo(f"Serving {browser_url(listener)} from {format_destination(settings)}.")
    _Server(app, listener, workers).run()
