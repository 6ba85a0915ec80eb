"""What a request reads through: its mounted UI, and one snapshot of the store."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from cachetools import TLRUCache
from flask import current_app, g
from werkzeug.local import LocalProxy

from histostore import Metrics, QueryError, StoreError

T = TypeVar("T")

_CACHED_SECONDS_PER_CPU_SECOND = 30
_LONGEST_CACHED_SECONDS = 60


class Site:
    """One mounted UI."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        # Each entry is a result, and the seconds for which to keep it.
        self._cache: TLRUCache[Hashable, Any] = TLRUCache(64, lambda _, entry, now: now + entry[1])
        self._cache_lock = threading.Lock()
        self._turns: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()

    def begin_request(self, *_: object) -> None:
        g.histostore_site, g.histostore_metrics = self, self._metrics.snapshot()
        g.histostore_failed_parts, g.histostore_urls = [], {}

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Reuse a result for a time in proportion to its cost, so that a cheap one stays fresh."""
        with self.turn(key):
            with self._cache_lock:
                entry = self._cache.get(key)
            if entry is None:
                # CPU time, because waiting for a slow Redis is no reason to keep a result longer.
                cpu_before, result = time.thread_time(), compute()
                seconds = (time.thread_time() - cpu_before) * _CACHED_SECONDS_PER_CPU_SECOND
                with self._cache_lock:
                    self._cache[key] = entry = result, min(seconds, _LONGEST_CACHED_SECONDS)
        return cast(T, entry[0])

    def turn(self, key: Hashable) -> threading.Lock:
        """Visitors who arrive together take turns at costly work, or its memory would add up."""
        metrics.window()  # If Redis hangs, they time out together here, and not one by one.
        with self._cache_lock:
            return self._turns.setdefault(key, threading.Lock())


site = cast(Site, LocalProxy(lambda: g.histostore_site))
metrics = cast(Metrics, LocalProxy(lambda: g.histostore_metrics))


def part(title: str, build: Callable[..., T], *arguments: Any, **keywords: Any) -> T | None:
    """Build one part of a page. After a fault of ours the page says so, and shows the others."""
    try:
        return build(*arguments, **keywords)
    except (QueryError, StoreError):
        raise
    except Exception:
        current_app.logger.exception("histostore could not build a part of a page: %s", title)
        g.histostore_failed_parts.append(title)
        return None
