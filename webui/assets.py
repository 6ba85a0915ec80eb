"""Style sheets, scripts and plotly.js, under a URL that changes whenever one of them does."""

import gzip
import hashlib
from functools import cache
from pathlib import Path

import plotly
from flask import Response, request
from werkzeug.exceptions import NotFound

# Not the mimetypes module: it follows the machine's registry, which may call a script text.
_CONTENT_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_OWN_FILES = sorted(Path(__file__).parent.glob("static/*.*"))
_PLOTLY_FILE = Path(plotly.__file__).parent / "package_data" / "plotly.min.js"
_FILES = {path.name: path for path in (*_OWN_FILES, _PLOTLY_FILE) if path.suffix in _CONTENT_TYPES}
_CONTENTS = b"".join([plotly.__version__.encode(), *map(Path.read_bytes, _OWN_FILES)])
VERSION = hashlib.sha256(_CONTENTS).hexdigest()[:12]


@cache
def _compressed(name: str) -> bytes:
    return gzip.compress(_FILES[name].read_bytes(), compresslevel=6)


def serve(version: str, name: str) -> Response:
    if name not in _FILES:
        raise NotFound("There is no such file.")
    response = Response(mimetype=_CONTENT_TYPES[_FILES[name].suffix])
    if request.accept_encodings["gzip"]:
        response.data, response.content_encoding = _compressed(name), "gzip"
    else:
        response.data = _FILES[name].read_bytes()
    # During an upgrade, an old server may be asked for a new page's files: serve, but don't pin.
    if version == VERSION:
        response.headers["Cache-Control"] = "private, max-age=31536000, immutable"
    return response
