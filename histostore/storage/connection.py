"""Clients for every URL scheme, and Redis errors in plain words."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError, RedisClusterException
from redis.retry import Retry

from histostore.errors import StoreError
from histostore.names import printable
from histostore.settings import Settings

TIMEOUT_SECONDS = 5.0
_SENTINEL_PORT = 26379

_REMEDIES: tuple[tuple[type[Exception], str], ...] = (
    (redis.AuthenticationError, "Check the user and password in the URL."),
    (NoPermissionError, "Give this user the commands and keys that docs/redis.rst lists."),
    (redis.OutOfMemoryError, "Free some memory or raise maxmemory."),
    (redis.ReadOnlyError, "Point the URL at the primary."),
    (redis.ResponseError, "Run 'histostore doctor'."),
    (Exception, "Start Redis, or set HISTOSTORE_URL to where it runs."),
)


class Connection:
    """A client that is made on first use: the user's own, or ours for the URL."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._own_client: Any = None

    @property
    def client(self) -> Any:
        if self._settings.client is not None:
            return self._settings.client
        if self._own_client is None:
            with self.explaining_errors():
                self._own_client = self._connect()
        return self._own_client

    def _connect(self) -> Any:
        try:
            return _client_for(self._settings.url)
        except (ValueError, TypeError):
            # The parser's own message can quote part of a password.
            raise StoreError(
                f"The URL for {self._settings.address} cannot be read. Check its port and options, "
                "and percent-encode any of / ? # in a password."
            ) from None

    def pipelined(self, commands: Iterable[Sequence[Any]]) -> list[Any]:
        """Run commands in one round trip. A refused command gives its error as its reply."""
        with self.explaining_errors():
            pipeline = self.client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute(raise_on_error=False))

    def close(self) -> None:
        """Drop our client. The next use looks for the servers afresh."""
        client, self._own_client = self._own_client, None
        if client is not None:
            with contextlib.suppress(redis.RedisError, RedisClusterException, OSError):
                client.close()

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, RedisClusterException, OSError) as error:
            raise self.explain(error) from error

    def explain(self, error: Exception) -> StoreError:
        remedy = next(text for kind, text in _REMEDIES if isinstance(error, kind))
        cause = printable(" ".join(str(error).split()))[:200].rstrip(".") or type(error).__name__
        return StoreError(f"Cannot use Redis at {self._settings.address}: {cause}. {remedy}")


def _client_for(url: str) -> Any:
    # Our callers retry. redis-py's own retries would only hold up a worker's exit.
    options: dict[str, Any] = {
        "socket_timeout": TIMEOUT_SECONDS,
        "socket_connect_timeout": TIMEOUT_SECONDS,
        "socket_keepalive": True,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    scheme, _, rest = url.partition("://")
    if scheme == "redis+sentinel":
        return _sentinel_client(url, options)
    if scheme == "unix":
        del options["socket_keepalive"]
    # A REDIS_URL shared with the application may ask for text, and histograms are bytes.
    place, _, query = rest.partition("?")
    query = "&".join(part for part in query.split("&") if not part.startswith("decode_responses="))
    plain_url = f"{scheme.removesuffix('+cluster')}://{place}?{query}"
    if scheme.endswith("+cluster"):
        return redis.RedisCluster.from_url(plain_url, **options)
    return redis.Redis.from_url(plain_url, **options)


def _sentinel_client(url: str, options: dict[str, Any]) -> Any:
    """Read ``redis+sentinel://[user:password@]host:port,host:port/service[/db]``."""
    parts = urlsplit(url)
    addresses = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
    service, _, database = parts.path.strip("/").partition("/")
    if not service:
        raise StoreError("A Sentinel URL names its service: redis+sentinel://HOST:PORT/SERVICE")
    query = dict(parse_qsl(parts.query))
    sentinel_class: Any = redis.Sentinel
    sentinel = sentinel_class(
        [(address.hostname, address.port or _SENTINEL_PORT) for address in addresses],
        sentinel_kwargs={
            **options,
            "username": query.get("sentinel_username"),
            "password": query.get("sentinel_password"),
        },
    )
    return sentinel.master_for(
        unquote(service),
        db=int(database or 0),
        username=unquote(parts.username or "") or None,
        password=unquote(parts.password or "") or None,
        **options,
    )
