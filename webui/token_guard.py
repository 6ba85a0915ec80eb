"""Lets in whoever has the token that ``histostore web`` printed."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Iterable
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from werkzeug.datastructures import WWWAuthenticate
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

from webui.responses import CONTENT_SECURITY_POLICY

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIApplication, WSGIEnvironment

_HOW = "Open the link that histostore web printed, or send its token as Authorization: Bearer."
# A form, since a proxy would write a link's token into its own access log.
_SIGN_IN_PAGE = f"""<!doctype html>
<html lang="en" style="color-scheme: light dark; font: 16px/1.5 system-ui">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sign in · histostore</title>
<form method="post" style="max-width: 30rem; margin: 20vh auto; padding: 1rem">
  <h1>histostore</h1>
  <p>{_HOW} The token changes when the server restarts; HISTOSTORE_AUTH sets a lasting password.</p>
  <label>Token <input name="token" type="password" autofocus required></label>
  <button>Sign in</button>
</form>
"""
_LONGEST_FORM_BYTES = 4096


class TokenGuard:
    """WSGI middleware. It needs the server's own environ, from which access logs are made."""

    def __init__(self, app: WSGIApplication, token: str, port: int) -> None:
        self._app, self._token = app, token
        # Browsers share a host's cookies among its ports, so each server needs a name of its own.
        self._cookie_name = f"histostore-{port}"
        self._cookie = hashlib.sha256(token.encode()).hexdigest()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return (self._answer(Request(environ)) or self._app)(environ, start_response)

    def _answer(self, request: Request) -> Response | None:
        """Return a redirect or a refusal, or None if the request may go on."""
        is_form = (
            request.method == "POST" and 0 < (request.content_length or 0) <= _LONGEST_FORM_BYTES
        )
        offered = (request.form if is_form else request.args).get("token")
        query = urlencode([pair for pair in request.args.items(multi=True) if pair[0] != "token"])
        address = quote(request.root_path + request.path) + (query and f"?{query}")
        if "token" in request.args:
            request.environ.update(QUERY_STRING=query, RAW_URI=address)
        bearer = request.authorization.token if request.authorization else None
        is_known = _equal(bearer, self._token) or _equal(
            request.cookies.get(self._cookie_name), self._cookie
        )
        if offered is None and (is_known or request.path == "/healthz"):
            return None
        if is_known or _equal(offered, self._token):
            response = redirect(address, 303)
            response.set_cookie(
                self._cookie_name,
                self._cookie,
                path=request.root_path or "/",
                secure=request.is_secure,
                httponly=True,
                samesite="Lax",
            )
        elif "text/html" in request.accept_mimetypes.values():
            response = Response(_SIGN_IN_PAGE, 401, mimetype="text/html")
        else:
            response = Response(f"{_HOW}\n", 401)
        if response.status_code == 401:
            response.www_authenticate = WWWAuthenticate("bearer", {"realm": "histostore"})
        response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
        response.headers["Referrer-Policy"] = "no-referrer"
        response.headers["Cache-Control"] = "no-store"
        return response


def _equal(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").strip().encode(errors="replace"), secret.encode())
