"""What every response goes through, and how errors are shown."""

import gzip
from typing import NoReturn

from flask import Response, jsonify, make_response, request
from werkzeug.exceptions import HTTPException, InternalServerError, NotFound

from histostore import StoreError
from webui.links import page_name
from webui.rendering import render

# plotly.js styles its charts inline and needs 'unsafe-inline' for that; scripts are not allowed it.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
)
_WORTH_COMPRESSING_BYTES = 4096


def finish(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Referrer-Policy"] = "same-origin"
    response.headers.setdefault("Cache-Control", "no-store")
    response.vary.add("Accept-Encoding")
    if (
        request.accept_encodings["gzip"]
        and response.status_code == 200
        and response.is_sequence
        and not response.content_encoding
        and len(response.data) > _WORTH_COMPRESSING_BYTES
    ):
        response.data, response.content_encoding = gzip.compress(response.data, 1), "gzip"
    return response


def unknown_path(path: str) -> NoReturn:
    raise NotFound("There is no page at this address.")


def explain(error: Exception) -> Response:
    """Answer with the cause, in the form that the route's reader expects."""
    status, reason = _status_and_reason(error)
    if page_name() == "api":
        response = jsonify(error=reason)
    elif page_name() in ("metrics", "asset") or status in (401, 403):
        # A visitor who is refused could not load the style sheet either.
        response = Response(f"{reason}\n", mimetype="text/plain")
    else:
        response = make_response(render("error", reason=reason, status=status))
    response.status_code = status
    if isinstance(error, HTTPException):
        response.headers.extend(each for each in error.get_headers() if each[0] != "Content-Type")
    return response


def _status_and_reason(error: Exception) -> tuple[int, str]:
    if isinstance(error, InternalServerError):
        return 500, "This is a fault in histostore, not in your request. The server's log has it."
    if isinstance(error, HTTPException):
        return error.code or 500, error.description or error.name
    if isinstance(error, StoreError):
        return 503, str(error)
    return (404 if isinstance(error, LookupError) else 400), str(error)
