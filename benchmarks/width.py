"""Every command, route and page, on the usual store and on ten times it.

While you work on one of them, fill a server of your own once and measure only what matches:

    python -m benchmarks.width --fill redis://localhost:6390
    python -m benchmarks.width redis://localhost:6390 /deploys "histostore top"
"""

import argparse
import contextlib
import inspect
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock
from urllib.parse import urlencode

import click
import flask
import redis

import webui
from benchmarks import wide_store, workload
from benchmarks.measuring import Figure, best_seconds
from benchmarks.query import _filled_app
from histostore import Metrics
from histostore.alerting.background import BackgroundChecker
from histostore.cli.main import commands
from webui import api

SCALES = 1, 10
LONGEST = "15d"
VISITORS = 4
_CLASS = workload.class_names(2)[1]
_REQUIRED = {"job_class": _CLASS, "name": _CLASS, "id": "0"}
_PAGE_ARGUMENTS = {"/job": {"job_class": _CLASS}, "/incident": {"id": "0"}}
# These write, or run until they are stopped, so only their help is timed.
_NOT_QUERIES = {"demo", "web", "mute", "unmute", "run", "mark-deploy", "watch", "probe", "clear"}
# A child's ru_maxrss starts at its parent's, so a command reports its own peak.
_COMMAND = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
runpy.run_module("histostore", run_name="__main__")
"""


class Cost(NamedTuple):
    cpu_seconds: float
    peak_bytes: int
    sent_bytes: int
    redis_seconds: float = 0
    warm_seconds: float = 0

    def __str__(self):
        warm = f"{self.warm_seconds * 1e3:.0f} ms" if self.warm_seconds else "-"
        return (
            f"{self.cpu_seconds * 1e3:6,.0f} ms, warm {warm:>7}, "
            f"Redis {self.redis_seconds * 1e3:4,.0f} ms, "
            f"peak {self.peak_bytes / 1e6:4,.0f} MB, {self.sent_bytes / 1e3:6,.0f} kB"
        )


def everything(server):
    for scale in SCALES:
        wide_store.fill(server, scale)
    [overview] = best_seconds(_filled_app(server, 200), repeats=7)
    return measure(server.url, overview_seconds=overview)


def measure(url, wanted=("",), overview_seconds=None):
    """Print a line for each interface, and return the worst figures."""
    print(f"  {'':44}{'the usual store':69}ten times it")
    costs, os.environ["HISTOSTORE_INSIGHTS"] = {}, "true"
    with contextlib.ExitStack() as stack:
        # Processes of their own, since a peak includes whatever a process did before.
        warm = {
            scale: stack.enter_context(
                ProcessPoolExecutor(1, get_context("spawn"), _warm_up, (url, scale))
            )
            for scale in SCALES
        }
        for name in (*_paths(), *_command_lines()):
            if any(each in name for each in wanted):
                usual, large = costs[name] = [
                    warm[scale].submit(_cost, url, scale, name).result() for scale in SCALES
                ]
                print(f"  {name.replace(_CLASS, 'C'):42}{usual}   |{large}", flush=True)

    def worst(what, figure, unit, at_most, names=costs):
        name = max(names, key=lambda name: figure(*costs[name]))
        return Figure(f"{what}: {name}", figure(*costs[name]), unit, at_most=at_most)

    pages = [name for name in costs if name[0] == "/" and not name.startswith(("/api", "/metrics"))]
    what = "slowest warm load on the usual store, against the overview of 200 classes"
    slowest = worst(what, lambda usual, _: usual.warm_seconds * 1e3, "ms", None)
    if overview_seconds:
        slowest = replace(slowest, baseline=overview_seconds * 1e3, at_most=5)
    return [
        slowest,
        worst("most growth of CPU", lambda a, b: b.cpu_seconds / a.cpu_seconds, "times", 12),
        worst("highest peak", lambda _, large: large.peak_bytes / 1e6, "MB", 200),
        worst("largest page", lambda _, large: large.sent_bytes / 1e6, "MB", 1, pages or costs),
    ]


def _paths():
    for rule in webui.create_app(authorize=lambda: True).url_map.iter_rules():
        if not rule.arguments:
            is_page = rule.rule not in ("/metrics", "/healthz")
            yield from _with_periods(rule.rule, _PAGE_ARGUMENTS.get(rule.rule, {}), is_page)
            if is_page:
                yield f"{rule.rule}?{urlencode(_PAGE_ARGUMENTS.get(rule.rule, {}))} x{VISITORS}"
    for name in api.ROUTES:
        _, *parameters = inspect.signature(getattr(Metrics, name)).parameters.values()
        required = {p.name: _REQUIRED[p.name] for p in parameters if p.default is p.empty}
        has_period = any(each.name == "period" for each in parameters)
        yield from _with_periods(f"/api/{name}", required, has_period)


def _with_periods(path, arguments, has_period):
    for more in ({}, {"period": LONGEST})[: 1 + has_period]:
        yield f"{path}?{urlencode(arguments | more)}".rstrip("?")


def _command_lines():
    for name in commands.list_commands(None):
        yield f"histostore {name} --help"
        if name not in _NOT_QUERIES:
            parameters = commands.get_command(None, name).params
            required = (p for p in parameters if isinstance(p, click.Argument) and p.required)
            yield (line := " ".join(["histostore", name, *(_REQUIRED[p.name] for p in required)]))
            if any(each.name == "period" for each in parameters):
                yield f"{line} --period {LONGEST}"


_apps = {}


def _warm_up(url, scale):
    """Compile the templates, and check once. Each load then has a fork of this process."""
    metrics = Metrics(url, namespace=wide_store.namespace(scale))
    with mock.patch.object(BackgroundChecker, "start", lambda self: None):
        app = _apps[scale] = webui.create_app(authorize=lambda: True, metrics=metrics)
    for template in app.jinja_env.list_templates():
        app.jinja_env.get_template(template)
    metrics.problems()


def _cost(url, scale, name):
    client = redis.from_url(url)
    before = _redis_seconds(client)
    if name.startswith("/"):
        with ProcessPoolExecutor(1, get_context("fork")) as fork:
            cost = fork.submit(_load, scale, *name.split(" x")).result()
    else:
        cost = _run(url, scale, name)
    cost = cost._replace(redis_seconds=_redis_seconds(client) - before)
    if scale == 1 and name.startswith("/") and " x" not in name:
        with ProcessPoolExecutor(1, get_context("fork")) as fork:
            return cost._replace(warm_seconds=fork.submit(_load_warm, name).result())
    return cost


def _load_warm(path):
    """A fork copies each page of memory that it touches. A server that has run a while does not."""

    def load_with_nothing_cached():
        with _apps[1].test_client() as client:
            client.get(path)
            flask.g.histostore_site._cache.clear()

    return best_seconds(load_with_nothing_cached, repeats=2)[0]


def _load(scale, path, visitors=1):
    started = time.process_time()
    with ThreadPoolExecutor(VISITORS) as threads:
        clients = [_apps[scale].test_client() for _ in range(int(visitors))]
        responses = [*threads.map(lambda client: client.get(path), clients)]
    seconds = time.process_time() - started
    assert all(each.status_code == 200 for each in responses), path
    return Cost(seconds, _peak(Path("/proc/self/status").read_text()), len(responses[0].data))


def _run(url, scale, line):
    where = {"HISTOSTORE_URL": url, "HISTOSTORE_NAMESPACE": wide_store.namespace(scale)}
    arguments, before = [sys.executable, "-c", _COMMAND, *line.split()[1:]], sum(os.times()[2:4])
    done = subprocess.run(arguments, env=os.environ | where, capture_output=True, check=False)
    assert b"error:" not in done.stderr, (line, done.stderr)
    return Cost(sum(os.times()[2:4]) - before, _peak(done.stderr.decode()), len(done.stdout))


def _peak(status):
    return int(status.rpartition("VmHWM:")[2].split()[0]) * 1024


def _redis_seconds(client):
    used = client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--fill", action="store_true", help="fill the server, and measure nothing")
    parser.add_argument("url")
    parser.add_argument("wanted", nargs="*", default=[""], metavar="TEXT")
    given = parser.parse_args()
    if not given.fill:
        print(*measure(given.url, given.wanted), sep="\n")
        return
    with contextlib.closing(redis.from_url(given.url)) as client:
        for scale in SCALES:
            wide_store.fill(SimpleNamespace(url=given.url, client=client), scale)


if __name__ == "__main__":
    main()
