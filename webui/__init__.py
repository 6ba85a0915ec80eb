"""histostore's pages, JSON routes and Prometheus endpoint, as a Flask app or a blueprint."""

from webui.app import create_app, create_blueprint

__all__ = ["create_app", "create_blueprint"]
