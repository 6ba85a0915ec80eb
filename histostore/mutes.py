"""Silencing known problems for a while."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timedelta, timezone

from histostore import settings
from histostore.alerts import parse_pattern
from histostore.errors import NotFoundError, QueryError
from histostore.names import check_name
from histostore.storage.checks import KEPT_SECONDS, CheckStore, StoredMute
from histostore.storage.connection import Connection
from histostore.storage.read.live import LiveReader

_MAX_MUTES = 200


def mute(pattern: str, duration: str | float | timedelta, *, reason: str | None = None) -> datetime:
    """Keep problems such as ``failing:billing.*``, or ``*`` for all, from paging for a while.

    Return when that ends. It writes at once, and raises StoreError if it cannot.
    """
    pattern, seconds = parse_pattern(pattern), settings.parse_duration(duration, "the duration")
    if isinstance(duration, str) and not duration.strip().strip("0123456789."):
        raise QueryError(f"the duration has no unit; write {duration}h or {duration}m")
    if seconds > KEPT_SECONDS:
        raise QueryError("a mute lasts at most 90d; to turn a problem off for good, use alerts")
    reason = check_name(reason, "reason") if reason else None
    with _opened() as (store, now):
        if len({pattern, *(each.pattern for each in store.mutes(now))}) > _MAX_MUTES:
            raise QueryError(f"there are {_MAX_MUTES} mutes already; use a pattern with *")
        store.save_mute(StoredMute(pattern, now + seconds, reason), now)
    return datetime.fromtimestamp(int(now + seconds), timezone.utc)


def unmute(pattern: str) -> None:
    """End the mute that has this very pattern; `LookupError` if there is none."""
    pattern = parse_pattern(pattern)
    with _opened() as (store, now):
        patterns = [each.pattern for each in store.mutes(now)]
        if pattern not in patterns:
            raise NotFoundError(
                f"{pattern} is not muted. The mutes are: {', '.join(patterns) or 'none'}."
            )
        store.remove_mute(pattern)


def list_mutes() -> list[StoredMute]:
    with _opened() as (store, now):
        return store.mutes(now)


@contextmanager
def _opened() -> Iterator[tuple[CheckStore, float]]:
    own = settings.for_writer()
    with closing(Connection(own)) as connection:
        yield CheckStore(connection, own.namespace), LiveReader(connection, own.namespace).now()
