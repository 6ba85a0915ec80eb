"""Who may see the UI."""

import hmac
import inspect
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from flask import current_app, request
from werkzeug.datastructures import Authorization, WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized
from werkzeug.wrappers import Response

Authorize = Callable[..., object]

CHALLENGE = WWWAuthenticate("basic", {"realm": "histostore", "charset": "UTF-8"})
SIGN_IN = "Sign in with the user and password in HISTOSTORE_AUTH."
REFUSED = "You are not allowed to see these metrics."


def check(auth: str | None, authorize: Authorize | None, open_to_all: bool) -> Response | None:
    """Raise an HTTP error, or return the host's own response, unless the request may go on."""
    if request.endpoint == f"{request.blueprint}.healthz":
        return None
    if auth and not has_password(request.headers.get("Authorization"), auth):
        raise Unauthorized(SIGN_IN, www_authenticate=CHALLENGE)
    if authorize is not None:
        return _ask(authorize)
    if not (auth or open_to_all):
        _check_loopback()
    return None


def has_password(authorization_header: str | None, expected: str) -> bool:
    given = Authorization.from_header(authorization_header)
    typed = f"{given.username}:{given.password}" if given and given.type == "basic" else ""
    return hmac.compare_digest(typed.encode(), expected.encode(errors="surrogateescape"))


def is_allowed(verdict: object) -> bool:
    """Read what `authorize` returned, if that is not a response."""
    if verdict and verdict is not True:
        # Flask's way to refuse, ("No", 403), is truthy and must not let anyone in.
        raise TypeError(f"authorize must return True, False or a response, not {type(verdict)}")
    return verdict is True


def _ask(authorize: Authorize) -> Response | None:
    call = current_app.ensure_sync(authorize)
    try:
        verdict = call(request) if _needs_an_argument(authorize) else call()
    except (ValueError, LookupError) as error:
        # These two would otherwise be shown to the visitor, as if the query were at fault.
        raise RuntimeError("authorize failed") from error
    if isinstance(verdict, Response):
        return verdict
    if not is_allowed(verdict):
        raise Forbidden(REFUSED)
    return None


def _needs_an_argument(function: Authorize) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _check_loopback() -> None:
    # A web page can point its own name at 127.0.0.1 (DNS rebinding), so the Host counts too.
    # A peer on a Unix socket has no address.
    peer = request.remote_addr or "localhost"
    if not (_is_loopback(peer) and _is_loopback(urlsplit(f"//{request.host}").hostname or "")):
        raise Forbidden(
            "Without authentication, histostore answers only on localhost. "
            "Set HISTOSTORE_AUTH=user:password to reach it by another name or address."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
