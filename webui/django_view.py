"""Checks access in Django's terms, and hands the request to the Flask application."""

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
from django.urls import NoReverseMatch, is_valid_path, reverse
from django.utils.cache import patch_cache_control
from flask import Flask
from werkzeug.test import EnvironBuilder, run_wsgi_app

from histostore import Metrics
from histostore.integrations.django import project
from webui import access
from webui.app import app_of, unguarded_blueprint
from webui.sharing import MADE_AT_HEADER

_PASSED_ON = ("Accept-Encoding", MADE_AT_HEADER)


def _is_staff(request: Any) -> bool:
    user = getattr(request, "user", None)
    return bool(user and user.is_active and getattr(user, "is_staff", False))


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


def respond(request: Any, page: str) -> Any:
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
    user = getattr(request, "user", None)  # a project may have no logins at all
    can_log_in = user is not None and not user.is_authenticated
    is_for_programs = page == "metrics" or page.startswith("api/")
    if auth and (user is None or (can_log_in and is_for_programs)):
        headers = {"WWW-Authenticate": access.CHALLENGE.to_header()}
        return HttpResponse(f"{access.SIGN_IN}\n", "text/plain", 401, headers=headers)
    if not can_log_in:
        return HttpResponse(f"{access.REFUSED}\n", "text/plain", 403)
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
        headers=[(name, request.headers[name]) for name in _PASSED_ON if name in request.headers],
    ).get_environ()
    prefix = request.path.removesuffix(page).rstrip("/")
    for key, text in (("SCRIPT_NAME", prefix), ("PATH_INFO", f"/{page}")):
        environ[key] = text.encode().decode("latin-1")  # as WSGI spells paths
    body, status, headers = run_wsgi_app(app, environ, buffered=True)
    return HttpResponse(body, status=int(status[:3]), headers=headers.to_wsgi_list())
