"""The UI as a Django URLconf: ``path("jobs/", include("webui.django"))``."""

from typing import Any

from django.urls import path


def _view(request: Any, page: str = "", **_: Any) -> Any:
    # Imported here, since workers load the URLs too, for Django's system checks.
    from webui.django_view import respond

    return respond(request, page)


# LoginRequiredMiddleware would turn away scrapers and health checks.
_view.login_required = False  # type: ignore[attr-defined]

app_name = "histostore"
urlpatterns = [path("", _view, name="home"), path("<path:page>", _view, name="page")]
