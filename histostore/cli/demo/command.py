"""The ``demo`` command: starts the parts, and stops them all."""

import contextlib
import os
import select
import subprocess
import tempfile
import time
from pathlib import Path

import click

from histostore.cli.demo.children import Children, find_redis
from histostore.cli.demo.scenario import SUPERVISORS
from histostore.cli.listener import listen
from histostore.cli.options import BIND
from histostore.cli.stopping import StopRequest


@click.command(params=[BIND])
@click.option("--no-auth", is_flag=True, help="Allow an address other than loopback.")
def demo(bind: str, no_auth: bool) -> None:
    """Try it out, with real workers and a private Redis.

    Your own Redis and HISTOSTORE_* settings are not used, and nothing is left behind.
    """
    redis_program = find_redis()
    # A wrong address should fail before anything has started.
    refusal = "The demo has no password. Pass --no-auth to open it to them all the same."
    listen(bind, remedy_if_public=None if no_auth else refusal).close()
    stop = StopRequest()
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="histostore-demo-"))
        started_at = time.time()
        children = Children(stack, _environment(directory, started_at))
        redis_url = children.start_redis(redis_program, Path(directory))
        children.environment["HISTOSTORE_URL"] = redis_url

        history = children.start_module(
            "sample data", "histostore.cli.demo.history", str(started_at), stdout=subprocess.PIPE
        )
        web_arguments = ["web", "--bind", bind, "--workers", "1", "--no-auth"]
        web = children.start_module("UI", "histostore", *web_arguments, stdout=subprocess.PIPE)

        # Each prints one line when it is worth looking at.
        for output in (history.stdout, web.stdout):
            line = ""
            while output and not line:
                children.check(may_finish=history)
                if stop.made:
                    return
                if select.select([output], [], [], 0.1)[0]:
                    line = output.readline()
        # Only now, so that they do not hold up the two that the visitor is waiting for.
        for supervisor in SUPERVISORS:
            children.start_module("supervisor", "histostore.cli.demo.supervisor", supervisor.name)
        click.echo(_welcome(line.split()[1], redis_url, started_at))
        while not stop.wait():
            children.check(may_finish=history)


def _environment(directory: str, started_at: float) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HISTOSTORE_") and name != "REDIS_URL"
    }
    return inherited | {
        "TMPDIR": directory,
        "HISTOSTORE_INSIGHTS": "true",
        # Short limits, so that the hung job is a problem before the visitor has left.
        "HISTOSTORE_ALERTS": "stuck:partners.sync_catalog=30s, backlog:partners=30s",
        "HISTOSTORE_FLUSH_INTERVAL": "1s",
        "HISTOSTORE_SAMPLE_INTERVAL": "1s",
        "HISTOSTORE_WEB_NOTICE": f"Demo. {_sample_notice(started_at)}",
    }


def _sample_notice(started_at: float) -> str:
    clock = time.strftime("%H:%M UTC", time.gmtime(started_at))
    return f"Everything before {clock} is sample data; the rest comes from real worker processes."


def _welcome(web_url: str, redis_url: str, started_at: float) -> str:
    return (
        f"The demo is running at {click.style(web_url, bold=True)}\n\n"
        f"{_sample_notice(started_at)}\n"
        "The other commands work on it too:\n\n"
        f"    histostore top --url {redis_url}\n\n"
        "Ctrl-C stops it and removes everything."
    )
