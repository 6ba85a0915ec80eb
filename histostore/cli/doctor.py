"""``histostore doctor``: whether this Redis and this platform can do the job."""

from collections.abc import Iterator
from contextlib import closing
from typing import Literal, NamedTuple

import click

from histostore.cli.options import command
from histostore.cost import measurable
from histostore.errors import StoreError
from histostore.names import printable
from histostore.query import formats
from histostore.query.results import instant, iso
from histostore.settings import Settings, for_reader
from histostore.storage.connection import is_cluster
from histostore.storage.read import health
from histostore.storage.read.snapshot import Snapshot
from histostore.storage.read.store import Store
from histostore.storage.schema.job_tables import UNSTAMPED
from histostore.storage.schema.state import Stated

EXIT_PROBLEM = 1
OLDEST_VERSION = (6, 2)
TOLERATED_SKEW_SECONDS = 5
NEARLY_FULL = 0.9
CLASSES_NAMED = 5

Status = Literal["ok", "note", "unknown", "warning", "problem"]
_COLOURS: dict[Status, str] = {
    "ok": "green",
    "note": "bright_black",
    "unknown": "yellow",
    "warning": "bright_yellow",
    "problem": "bright_red",
}


class Finding(NamedTuple):
    status: Status
    subject: str
    text: str


@command(for_reader)
def doctor(settings: Settings) -> None:
    """Check the server, the stored data and what this platform can measure.

    Writes a few runs to a scratch namespace, reads them back and deletes them.
    Exits 1 if runs cannot be recorded, and 2 if Redis cannot be reached.
    """
    statuses = set()
    with closing(Store(settings)) as store:
        for status, subject, text in _findings(store):
            statuses.add(status)
            badge = click.style(f"{status:<9}", fg=_COLOURS[status])
            click.echo(f"{badge}{subject:<13}{printable(text)}")
    if "problem" in statuses:
        raise click.exceptions.Exit(EXIT_PROBLEM)


def _findings(store: Store) -> Iterator[Finding]:
    own, servers = store.settings, health.servers(store)
    server = _server(store, servers)
    yield server
    yield Finding("ok", "Namespace", store.settings.namespace)
    if server.status != "problem":
        refusals = health.refusals(store)
        for subject, refusal in refusals.items():
            yield _permission(subject, refusal)
        if not any(refusals.values()):
            yield _trial(store)
        yield max(map(_eviction, servers), key=lambda each: list(_COLOURS).index(each.status))
        skews = [server.clock_ahead_seconds for server in servers]
        skew = max((each for each in skews if each is not None), key=abs, default=None)
        yield _clock(skew)
        snapshot = store.snapshot()
        yield from _settings(snapshot)
        yield _memory(health.footprint(snapshot))
        yield _last_write(snapshot.state.last_write_at, snapshot.now)
        yield from _unstamped(snapshot)
    yield from _cost_figures(own)


def _server(store: Store, servers: list[health.Server]) -> Finding:
    info, address = servers[0].info, store.settings.address
    if "redis_version" not in info:
        return Finding("ok", "Server", f"{address} (version unknown: this user may not run INFO)")
    product = "Valkey" if "valkey_version" in info else "Redis"
    text = f"{product} {info.get('valkey_version', info['redis_version'])} at {address}"
    if tuple(map(int, str(info["redis_version"]).split(".")[:2])) < OLDEST_VERSION:
        return Finding("problem", "Server", f"{text} is too old. Use 6.2 or later.")
    if info.get("cluster_enabled"):
        if not is_cluster(store.client):
            remedy = "Start the URL with redis+cluster:// or rediss+cluster://."
            return Finding("problem", "Server", f"{text} is one node of a cluster. {remedy}")
        text += f", a cluster; primaries: {len(servers)}"
    return Finding("ok", "Server", text)


def _permission(subject: str, refusal: str | None) -> Finding:
    if refusal is None:
        return Finding("ok", subject, "allowed")
    remedy = "Workers need a primary with free memory, and the ACL in docs/redis.rst."
    return Finding("problem", subject, f"refused: {refusal.rstrip('.')}. {remedy}")


def _trial(store: Store) -> Finding:
    try:
        wrong = health.wrong_figures(store)
    except StoreError as error:
        return Finding("problem", "Trial write", str(error))
    if wrong:
        text = f"this server stored wrong values for {', '.join(wrong)}. Use Redis or Valkey."
        return Finding("problem", "Trial write", text)
    return Finding("ok", "Trial write", "known runs were stored and read back exactly")


def _eviction(server: health.Server) -> Finding:
    policy, limit = server.info.get("maxmemory_policy"), server.info.get("maxmemory")
    if policy is None or limit is None:
        return Finding("unknown", "Eviction", "INFO is denied, or does not give the policy")
    if not limit:
        return Finding("ok", "Eviction", f"no memory limit, so nothing is evicted ({policy})")
    used = server.info.get("used_memory", 0)
    text = f"{policy}, {formats.size(used)} of {formats.size(limit)} used"
    if policy.startswith("volatile"):
        danger = (
            "a full server evicts all metrics before any key without an expiry, such as a "
            "broker's queue. Set maxmemory-policy noeviction, or use another server"
        )
    elif policy != "noeviction":
        danger = "a full server evicts metrics. Set maxmemory-policy noeviction, or keep room"
    elif used > NEARLY_FULL * limit:
        danger = "a full server refuses new runs. Raise maxmemory, or shorten the retention"
    else:
        return Finding("ok", "Eviction", text)
    return Finding("warning", "Eviction", f"{text}: {danger}.")


def _clock(ahead_seconds: float | None) -> Finding:
    if ahead_seconds is None:
        return Finding("unknown", "Clock", "this user may not run TIME")
    if abs(ahead_seconds) <= TOLERATED_SKEW_SECONDS:
        return Finding("ok", "Clock", f"within {TOLERATED_SKEW_SECONDS} s of this machine's")
    side = "ahead of" if ahead_seconds > 0 else "behind"
    return Finding(
        "warning",
        "Clock",
        f"the server is {formats.duration(abs(ahead_seconds))} {side} this machine, so runs "
        "from here are moved to the server's time, by whole minutes. Run NTP on both.",
    )


def _settings(snapshot: Snapshot) -> Iterator[Finding]:
    """Show the limits in force, and who stated others in the last day of writing."""
    in_force, statements = Stated.of(snapshot.settings), snapshot.state.in_force
    source = "" if statements else " (this process's own: no writer has stated any)"
    yield Finding("ok", "Settings", _limits(in_force) + source)
    if len({each.stated[1:] for each in statements}) > 1:
        for each in sorted(statements, key=lambda each: each.stated[1:], reverse=True):
            who = "a worker of an earlier release" if not each.host else each.host
            when = formats.moment(instant(each.last_at))
            yield Finding("note", "Stated", f"{_limits(each.stated)}, last by {who} at {when}")


def _limits(stated: Stated) -> str:
    retentions = [f"{name} {formats.period(getattr(stated, name))}" for name in Stated._fields[1:4]]
    return ", ".join([*retentions, f"max_series {stated.max_series:,}"])


def _memory(held: health.Footprint) -> Finding:
    keys = f"{formats.count(held.keys)} keys"
    if held.size_bytes is None:
        return Finding("unknown", "Memory", f"{keys}; this user may not run MEMORY USAGE")
    return Finding("ok", "Memory", f"{formats.size(held.size_bytes)} in {keys}")


def _last_write(at: float | None, server_now: float) -> Finding:
    if at is None:
        remedy = "Check that the workers have this HISTOSTORE_URL and HISTOSTORE_NAMESPACE."
        return Finding("warning", "Last write", f"none yet. {remedy}")
    age = formats.duration(max(int(server_now - at), 0))
    return Finding("ok", "Last write", f"{age} ago, at {iso(instant(at))}")


def _unstamped(snapshot: Snapshot) -> Iterator[Finding]:
    now = snapshot.now
    if events := sorted(snapshot.events(UNSTAMPED, now - 3600, now + 3600), reverse=True):
        named = formats.listed([*dict.fromkeys(name for _, name in events)], CLASSES_NAMED)
        yield Finding(
            "warning",
            "Queue wait",
            f"missing from runs of {named}, last at {instant(events[0][0]):%H:%M} UTC. Their "
            "producer lacks histostore's line: call instrument() in every process that sends jobs.",
        )


def _cost_figures(settings: Settings) -> Iterator[Finding]:
    if not settings.enabled:
        yield Finding("warning", "Recording", "off here. Unset HISTOSTORE_ENABLED to record.")
    if settings.insights:
        yield Finding("ok", "Insights", "on")
    else:
        yield Finding("note", "Insights", "off. Set HISTOSTORE_INSIGHTS=true to measure job cost.")
    for figure, obstacle in measurable().items():
        subject = figure[0].upper() + figure[1:]
        if obstacle is None:
            yield Finding("ok", subject, "can be measured on this platform")
        else:
            yield Finding("note", subject, f"cannot be measured on this platform: {obstacle}")
