"""``histostore check``: what is wrong right now."""

from typing import Any

import click

from histostore.cli.options import JSON, command, open_metrics, option, url_option


@command(
    open_metrics,
    option("--every", "DURATION", "Keep checking at this interval, such as 30s."),
    option("--queue patterns", "PATTERN", "Leave out the problems of other queues.", multiple=True),
    url_option("notify", "An Apprise URL to tell when an incident begins and ends."),
    url_option("webhook", "A URL to post each incident to, as JSON."),
    url_option("heartbeat", "A URL to request after each check that could tell."),
    option("--remind", "DURATION", "How often to remind.", default="24h", show_default=True),
    JSON,
)
@click.option("--test", "is_test", is_flag=True, help="Send a trial incident, and check nothing.")
@click.argument("stray", nargs=-1, metavar="")
def check(metrics: Any, stray: tuple[str, ...], **arguments: Any) -> None:
    """Say what is wrong right now, and write down the incidents.

    Exits 0 with no problem, 1 with any that is not muted, and 2 when it cannot tell.
    """
    if stray:  # Click's own message would repeat it, and it may be a secret URL.
        raise click.UsageError("check takes no arguments; give each URL its own --notify.")
    from histostore.cli.checking import run_checks

    run_checks(metrics, **arguments)
