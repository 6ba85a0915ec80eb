"""The UI as a Django URLconf: ``path("jobs/", include("webui.django"))``.

One view checks access in Django's terms, and hands the request to the Flask application.
"""

from __future__ import annotations

import functools
import inspect
from contextlib import suppress
from typing import Any

from asgiref.sync import async_to_sync
from django.conf import global_settings, settings
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import HttpResponse, HttpResponseBase
from django.urls import NoReverseMatch, is_valid_path, path, reverse
from django.utils.cache import patch_cache_control
from flask import Flask
from werkzeug.test import EnvironBuilder, run_wsgi_app

from histostore import Metrics
from histostore.integrations.django import project
from webui import access
from webui.app import app_of, unguarded_blueprint


def _is_staff(request: Any) -> bool:
    return bool(request.user.is_active and request.user.is_staff)


@functools.cache
def _site() -> tuple[Flask, str | None, Any]:
    """Return the application, the scrapers' password and the function that lets people in."""
    project.apply_settings()
    given = getattr(settings, "HISTOSTORE_AUTHORIZE", None)
    authorize = project.function_in(given, "HISTOSTORE_AUTHORIZE") or _is_staff
    if inspect.iscoroutinefunction(authorize):
        authorize = async_to_sync(authorize)
    metrics = Metrics()
    app = app_of(unguarded_blueprint(metrics))
    app.config["PROPAGATE_EXCEPTIONS"] = True  # to the project's own error reports
    return app, metrics.settings.auth, authorize


@receiver(setting_changed)  # type: ignore[untyped-decorator]
def _forget_site(**_: Any) -> None:
    _site.cache_clear()


def _view(request: Any, page: str = "", **_: Any) -> Any:
    app, auth, authorize = _site()
    has_password = auth and access.has_password(request.headers.get("Authorization"), auth)
    verdict = True if page == "healthz" or has_password else authorize(request)
    if isinstance(verdict, HttpResponseBase):
        return verdict
    response = (
        _ask(app, request, page) if access.is_allowed(verdict) else _refuse(request, page, auth)
    )
    # Django's cache middleware must not give one visitor's answer to another.
    patch_cache_control(response, private=True)
    return response


def _refuse(request: Any, page: str, auth: str | None) -> Any:
    user = getattr(request, "user", None)
    if user is None or user.is_authenticated:
        return HttpResponse(f"{access.REFUSED}\n", status=403, content_type="text/plain")
    if auth and (page == "metrics" or page.startswith("api/")):
        headers = {"WWW-Authenticate": access.CHALLENGE.to_header()}
        return HttpResponse(f"{access.SIGN_IN}\n", "text/plain", 401, headers=headers)
    from django.contrib.auth.views import redirect_to_login  # it imports the auth app's models

    return redirect_to_login(request.get_full_path(), _login_url())


def _login_url() -> str:
    """Many projects have only the admin's login, and nothing at Django's default address."""
    url = settings.LOGIN_URL
    if url == global_settings.LOGIN_URL and not is_valid_path(url):
        with suppress(NoReverseMatch):
            url = reverse("admin:login")
    return str(url)


def _ask(app: Flask, request: Any, page: str) -> Any:
    environ = EnvironBuilder(
        base_url=f"{request.scheme}://{request.get_host()}",
        method=request.method,
        query_string=request.GET.urlencode(),
        headers=[("Accept-Encoding", request.headers.get("Accept-Encoding", ""))],
    ).get_environ()
    prefix = request.path.removesuffix(page).rstrip("/")
    for key, text in (("SCRIPT_NAME", prefix), ("PATH_INFO", f"/{page}")):
        environ[key] = text.encode().decode("latin-1")  # as WSGI spells paths
    body, status, headers = run_wsgi_app(app, environ, buffered=True)
    return HttpResponse(body, status=int(status[:3]), headers=headers.to_wsgi_list())


# LoginRequiredMiddleware would turn away scrapers and health checks.
_view.login_required = False  # type: ignore[attr-defined]

app_name = "histostore"
urlpatterns = [path("", _view, name="home"), path("<path:page>", _view, name="page")]
