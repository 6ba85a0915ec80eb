"""``histostore check``: what is wrong right now."""

from collections.abc import Callable
from typing import Any

import click

from histostore.cli import options


def _url_option(name: str, text: str) -> Callable[[options.Command], options.Command]:
    variable = f"HISTOSTORE_{name.upper()}"
    text += f"  [default: {variable}, where ps does not show it]"
    return click.option(f"--{name}", metavar="URL", envvar=variable, help=text, multiple=True)


@click.command()
@click.option("--every", metavar="DURATION", help="Keep checking at this interval, such as 30s.")
@click.option(
    "--queue",
    "patterns",
    metavar="PATTERN",
    multiple=True,
    help="Only these queues' problems, and those of none.",
)
@_url_option("notify", "An Apprise URL to tell when an incident begins and ends.")
@_url_option("webhook", "A URL to post each incident to, as JSON.")
@_url_option("heartbeat", "A URL to request after each check that could tell.")
@click.option(
    "--remind",
    metavar="DURATION",
    default="24h",
    show_default=True,
    help="Tell of an open incident again this often.",
)
@click.option("--test", "is_test", is_flag=True, help="Send a trial incident, and check nothing.")
@click.argument("stray", nargs=-1, metavar="")
@options.json_option
@options.metrics_options
def check(stray: tuple[str, ...], **arguments: Any) -> None:
    """Say what is wrong right now, and write down the incidents.

    Exits 0 with no problem, 1 with any that is not muted, and 2 when it cannot tell.
    """
    if stray:  # Click's own message would repeat it, and it may be a secret URL.
        raise click.UsageError("check takes no arguments; give each URL its own --notify.")
    from histostore.cli.checking import run_checks

    run_checks(**arguments)
