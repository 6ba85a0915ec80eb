"""Who may see the UI."""

import hmac
import inspect
from collections.abc import Callable

from flask import current_app, request
from werkzeug.datastructures import Authorization, WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized
from werkzeug.wrappers import Response

Authorize = Callable[..., object]

CHALLENGE = WWWAuthenticate("basic", {"realm": "histostore", "charset": "UTF-8"})
SIGN_IN = "Sign in with the user and password in HISTOSTORE_AUTH."
REFUSED = "You are not allowed to see these metrics."
_NO_GUARD = (
    "histostore lets nobody in until you say who. Set HISTOSTORE_AUTH=user:password, or pass "
    "authorize= to create_app() or create_blueprint()."
)


def check(auth: str | None, authorize: Authorize | None) -> Response | None:
    """Raise an HTTP error, or return the host's own response, unless the request may go on."""
    if request.endpoint == f"{request.blueprint}.healthz":
        return None
    if not auth and authorize is None:
        # Not even loopback is let in: every proxy on this machine has that address.
        raise Forbidden(_NO_GUARD)
    if auth and not has_password(request.headers.get("Authorization"), auth):
        raise Unauthorized(SIGN_IN, www_authenticate=CHALLENGE)
    return None if authorize is None else _ask(authorize)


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
    verdict = call(request) if _needs_an_argument(authorize) else call()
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
