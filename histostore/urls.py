"""Reads a Redis URL into a client's arguments, or says which part of it cannot be used."""

import inspect
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import redis
from redis.connection import parse_url

_SENTINEL_PORT = 26379
# A URL that is shared with the application may hold these. They do not concern our connections.
_IGNORED_OPTIONS = ("decode_responses", "visibility_timeout")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_TRUTHS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "0", "no", "off"), False
)


class GarbledURL(Exception):
    """No part of the URL can be quoted, since any of them may belong to a password."""


class Target(NamedTuple):
    """Where to connect. `options` are for redis-py's client; `service` is Sentinel's."""

    kind: str  # "redis", "unix", "cluster" or "sentinel"
    addresses: list[tuple[str, int]]
    service: str
    options: dict[str, Any]


def read_url(url: str) -> Target:
    """Raise ValueError, with the end of a sentence about the URL, if a part cannot be used."""
    scheme, _, rest = url.partition("://")
    kind = scheme.partition("+")[2] or scheme.replace("rediss", "redis")
    if f";{scheme}://" in rest:
        raise ValueError("lists several servers. Give one, or use redis+sentinel:// for failover")
    try:
        parts = urlsplit(url)
        hosts = parts.netloc.rpartition("@")[2]
        default_port = _SENTINEL_PORT if kind == "sentinel" else 6379
        addresses = [
            (unquote(each.hostname or "localhost"), each.port or default_port)
            for each in (urlsplit(f"//{host}") for host in hosts.split(","))
        ]
    except ValueError:
        raise GarbledURL from None
    # A raw / ? or # in a password ends the address early, and what is left may be another server.
    if "@" in parts.path * (kind != "unix") + parts.query.partition("=")[0] + parts.fragment:
        raise GarbledURL
    try:
        if len(addresses) > 1 and kind != "sentinel":
            raise ValueError("lists several hosts, which only redis+sentinel:// takes")
        if any(host.startswith(".") or ".." in host for host, _ in addresses):
            raise ValueError("has a host name with an empty part")
        options = _read_options(parts.query, kind, uses_tls=scheme.startswith("rediss"))
        service = _read_path(parts.path, kind, options)
    except ValueError:
        if "@" in parts.path + parts.query:
            raise GarbledURL from None
        raise
    for name, value in (("username", parts.username), ("password", parts.password)):
        if value:
            options[name] = unquote(value)
    return Target(kind, addresses, service, options)


def _read_path(path: str, kind: str, options: dict[str, Any]) -> str:
    if kind == "unix":
        options["unix_socket_path"] = unquote(path)
        return ""
    service, database = "", path.strip("/")
    if kind == "sentinel":
        service, _, database = database.partition("/")
        if not service:
            raise ValueError("must name its service: redis+sentinel://HOST:PORT/SERVICE")
    if database and not database.isdecimal():
        raise ValueError(f"must end with a database number, such as /3, not /{database[:40]}")
    if database:
        options.setdefault("db", int(database))  # as in redis-py, ?db= comes first
    if kind == "cluster" and options.pop("db", 0):
        raise ValueError("must not name a database: a cluster has only database 0")
    return unquote(service)


def _read_options(query: str, kind: str, *, uses_tls: bool) -> dict[str, Any]:
    known = {"ssl", *inspect.signature(redis.Redis.__init__).parameters}
    known |= set(_SENTINEL_OPTIONS) if kind == "sentinel" else set()
    known |= set(inspect.signature(redis.RedisCluster).parameters) if kind == "cluster" else set()
    options: dict[str, Any] = {}
    for name, text in parse_qsl(query):
        if name in _IGNORED_OPTIONS:
            continue
        if name not in known or name in ("self", "retry", "host", "port", "connection_pool"):
            raise ValueError(f"has the option {name[:40]!r}, which redis-py does not take in a URL")
        try:
            options[name] = _read_value(name, text)
        except (KeyError, ValueError):
            raise ValueError(f"cannot have {name}={text[:40]}") from None
    if uses_tls and not options.setdefault("ssl", True):
        raise ValueError("has ssl=false, but rediss:// means TLS")
    if not options.get("ssl"):
        for name in options:
            if name.startswith("ssl_"):
                raise ValueError(f"has {name} without TLS. Start it with rediss://")
    elif options.get("ssl_cert_reqs") == "none":
        options["ssl_check_hostname"] = False
    else:
        options.setdefault("ssl_check_hostname", True)  # redis-py does so only from version 6
    return options


def _read_value(name: str, text: str) -> Any:
    if name == "ssl":
        return _TRUTHS[text.lower()]
    if name == "ssl_cert_reqs":  # Celery writes CERT_NONE
        level = text.lower().removeprefix("ssl.").removeprefix("cert_")
        return {each: each for each in ("none", "optional", "required")}[level]
    parse: Any = parse_url
    return parse(f"redis://?{urlencode({name: text})}")[name]
