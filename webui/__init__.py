"""histostore's pages, JSON routes and Prometheus endpoint, as a Flask app or a blueprint."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from webui.app import create_app, create_blueprint

__all__ = ["create_app", "create_blueprint"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # A Django worker imports the project's URLs, and must not get Flask and numpy with them.
        if name in __all__:
            from webui import app

            return getattr(app, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
