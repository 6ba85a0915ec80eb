"""Lets the people who have one page open share its refreshes."""

import math
import threading
import time
from collections.abc import Callable

from cachetools import TTLCache
from flask import Response, make_response, request

# When a copy was made. A browser that refreshes by itself sends that of the copy which it shows.
MADE_AT_HEADER = "Histostore-Made-At"
_REFRESH_SECONDS = 10


class SharedPages:
    """A refresh gets a recent copy only if it is newer than its own, so no page stands still."""

    def __init__(self) -> None:
        self._copies: TTLCache[str, tuple[int, str]] = TTLCache(32, _REFRESH_SECONDS)
        self._lock = threading.Lock()

    def serve(self, render: Callable[[], str]) -> Response:
        shown_at = request.headers.get(MADE_AT_HEADER, math.inf, type=float)
        with self._lock:
            copy = self._copies.get(request.url)
        if copy is None or not copy[0] > shown_at:
            copy = time.time_ns() // 1000, render()
            if MADE_AT_HEADER in request.headers:
                with self._lock:
                    self._copies[request.url] = copy
        return make_response(copy[1], {MADE_AT_HEADER: str(copy[0])})
