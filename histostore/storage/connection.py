"""Clients for every URL scheme, and Redis errors in plain words."""

import contextlib
import copy
import importlib.metadata
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partialmethod
from itertools import islice
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.exceptions import MovedError, NoPermissionError, NoScriptError, RedisClusterException
from redis.retry import Retry

from histostore.errors import StoreError
from histostore.names import printable
from histostore.settings import Settings
from histostore.storage.replies import WRONG_TYPE
from histostore.storage.scripts import source_of
from histostore.urls import GarbledURL, Target, read_url

TIMEOUT_SECONDS = 5.0

# redis-py gives all of these as a ConnectionError or a ResponseError, so only the text tells.
_REMEDIES_BY_TEXT = {
    "hostname mismatch|address mismatch": "Use the name that the server's certificate is for.",
    "certificate has expired": "Renew the server's certificate.",
    "certificate.verify.failed": (
        "Add ?ssl_ca_certs=/path/ca.pem with the certificate that signed the server's, "
        "or ?ssl_cert_reqs=none to skip the check."
    ),
    "certificate.required": "Add ?ssl_certfile= and ssl_keyfile=: the server wants a certificate.",
    "wrong.version.number|record.layer|handshake operation": "If the port has no TLS, use redis://.",
    "no such file": "Check the paths in the URL.",
    "reset by peer|closed by server": "If the port needs TLS, use rediss://.",
    "name or service not known|name resolution|nodename nor|no address": "Check the host name.",
    "no master found|unknown command .sentinel": (
        "Check the sentinels' addresses, the service name and sentinel_password."
    ),
    "cluster mode is not enabled|cluster support disabled": "Take +cluster out of the URL.",
    "select is not allowed": "Start the URL with redis+cluster://, and name no database.",
    "db index is out of range": "Use a lower database number.",
    "max number of clients": "Raise maxclients, or close idle connections.",
    "inbox is full": "Workers fold it; if this lasts, run 'histostore doctor'.",
    "loading the dataset": "Wait until Redis has started.",
    "timeout|timed out": "Check that Redis is running and that no firewall is in between.",
}
_REMEDIES: tuple[tuple[type[Exception], str], ...] = (
    (redis.AuthenticationError, "Check the user and password in the URL."),
    (NoPermissionError, "Give this user the commands and keys that docs/redis.rst lists."),
    (redis.OutOfMemoryError, "Free some memory or raise maxmemory."),
    (redis.ReadOnlyError, "Point the URL at the primary."),
    (MovedError, "Start the URL with redis+cluster://."),
    (redis.ResponseError, "Run 'histostore doctor'."),
    (Exception, "Start Redis, or set HISTOSTORE_URL to where it runs."),
)

_COMMANDS_PER_ROUND_TRIP = 2000
_KEYS_PER_COMMAND = 100

T = TypeVar("T")
Command = Sequence[Any]
# Makes commands that hold the server's time, just before they are sent.
Dated = Callable[[float], list[Command]]


# Load now what the first connection would. A fork while the sender imports it would leave the child
# with half a module, and its 1 MB would pass for a job's heap growth.
"localhost".encode("idna")
with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    importlib.metadata.version("redis")  # redis-py tells the server its version


class Connection:
    """A client that is made on first use: the user's own, or ours for the URL."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._own: dict[str, Any] = {}

    @property
    def client(self) -> Any:
        if self._settings.client is not None:
            return self._settings.client
        if (client := self._own.get("client")) is None:
            # Of threads that come at once, all use the first's. A client that was replaced would
            # close its sockets under the thread that reads them. A lock could be held at a fork.
            with self.explaining_errors():
                client = self._own.setdefault("client", self._connect())
        return client

    def _connect(self) -> Any:
        try:
            return _client_for(read_url(self._settings.url))
        except (ValueError, TypeError) as error:
            raise StoreError(f"The URL for {self._settings.address} is refused: {error}") from None
        except GarbledURL:
            # The parser's own message can quote part of a password.
            raise StoreError(
                f"The URL for {self._settings.address} cannot be read. Check its port and options, "
                "and percent-encode any of / ? # in a password."
            ) from None

    def ping(self) -> None:
        with self.explaining_errors():
            self.client.ping()

    def pipelined(self, commands: Iterable[Command]) -> list[Any]:
        """Run commands in one round trip. A refused command gives its error as its reply.

        A server that lacks a script takes a second one, so the commands must be safe to repeat.
        """
        if not (commands := list(commands)):
            return []
        replies = self._round_trip(commands)
        unknown = [n for n, reply in enumerate(replies) if isinstance(reply, NoScriptError)]
        if unknown:
            # The plain commands behind the first are sent again too, to keep their order.
            plain = [n for n in range(unknown[0], len(commands)) if commands[n][0] != "EVALSHA"]
            again = {n: commands[n] for n in sorted(unknown + plain)}
            again |= {n: ("EVAL", source_of(commands[n][1]), *commands[n][2:]) for n in unknown}
            for position, reply in zip(again, self._round_trip(again.values()), strict=True):
                replies[position] = reply
        return replies

    def _round_trip(self, commands: Iterable[Command]) -> list[Any]:
        with self.explaining_errors():
            pipeline = self.client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute(raise_on_error=False))

    def fetch(self, commands: Iterable[Command]) -> list[Any]:
        """Run commands. A key of another type gives WRONG_TYPE, and any other refusal raises."""
        trips = batched(commands, _COMMANDS_PER_ROUND_TRIP)
        replies = [reply for some in trips for reply in self.pipelined(some)]
        for position, reply in enumerate(replies):
            if isinstance(reply, Exception):
                if "WRONGTYPE" not in str(reply):
                    raise self.explain(reply) from reply
                replies[position] = WRONG_TYPE
        return replies

    def raise_refusal(self, replies: list[Any]) -> None:
        """Raise for the first command that ``pipelined`` had refused, if there is one."""
        for reply in replies:
            if isinstance(reply, Exception):
                raise self.explain(reply) from reply

    def get_all(self, keys: Sequence[str]) -> list[Any]:
        """Read strings that have a hash tag. A key of another type may give None."""
        by_slot: dict[str, Any] = {"": keys}
        if is_cluster(self.client):
            by_slot = defaultdict(list)
            for key in keys:
                by_slot[key.partition("}")[0]].append(key)
        groups = [some for own in by_slot.values() for some in batched(own, _KEYS_PER_COMMAND)]
        replies = self.pipelined(("MGET", *map(str.encode, group)) for group in groups)
        values: dict[str, Any] = {}
        for group, reply in zip(groups, replies, strict=True):
            # MGET is refused while its slot migrates.
            own = self.fetch(("GET", k) for k in group) if isinstance(reply, Exception) else reply
            values.update(zip(group, own, strict=True))
        return [*map(values.__getitem__, keys)]

    def close(self) -> None:
        """Drop our client. The next use looks for the servers afresh."""
        if (client := self._own.pop("client", None)) is not None:
            with contextlib.suppress(redis.RedisError, RedisClusterException, OSError):
                client.close()

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, RedisClusterException, OSError) as error:
            raise self.explain(error) from error

    def explain(self, error: Exception) -> StoreError:
        words = str(error).lower()
        remedies = [text for sign, text in _REMEDIES_BY_TEXT.items() if re.search(sign, words)]
        remedy, *_ = remedies or [text for kind, text in _REMEDIES if isinstance(error, kind)]
        cause = printable(" ".join(str(error).split()))[:200].rstrip(".") or type(error).__name__
        return StoreError(f"Cannot use Redis at {self._settings.address}: {cause}. {remedy}")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Like that of itertools, which came with Python 3.12."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def is_cluster(client: Any) -> bool:
    return isinstance(client, redis.RedisCluster)


class _Sentinel(redis.Sentinel):
    def discover_master(self, service_name: str) -> Any:
        """Search a copy of the list: redis-py reorders it while other threads go through it."""
        own: Any = copy.copy(self)
        own.sentinels = [*self.sentinels]
        search: Any = redis.Sentinel.discover_master
        address, self.sentinels = search(own, service_name), own.sentinels
        return address


def _client_for(target: Target) -> Any:
    # Our callers retry. redis-py's own retries would only hold up a worker's exit.
    options: dict[str, Any] = {
        "socket_timeout": TIMEOUT_SECONDS,
        "socket_connect_timeout": TIMEOUT_SECONDS,
        "socket_keepalive": True,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        **target.options,
    }
    host, port = target.addresses[0]
    if target.kind == "cluster" and options.pop("ssl", False):
        # redis-py 5 drops this option on the way to the nodes, and takes a class only with a URL.
        checks = options.pop("ssl_check_hostname")

        class Secure(redis.SSLConnection):
            __init__ = partialmethod(redis.SSLConnection.__init__, ssl_check_hostname=checks)

        url = f"redis://[{host}]:{port}" if ":" in host else f"redis://{host}:{port}"
        return redis.RedisCluster(url=url, connection_class=Secure, **options)
    if target.kind != "sentinel":
        client_class = redis.RedisCluster if target.kind == "cluster" else redis.Redis
        return client_class(host=host, port=port, **options)
    for_sentinels = options | {"db": 0}
    for name in ("username", "password"):
        for_sentinels.pop(f"sentinel_{name}", None)
        for_sentinels[name] = options.pop(f"sentinel_{name}", None)
    sentinel_class: Any = _Sentinel
    sentinel = sentinel_class(target.addresses, sentinel_kwargs=for_sentinels)
    return sentinel.master_for(target.service, **options)
