"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

from histostore.settings import with_connection

Command = Callable[..., Any]


def connection_options(command: Command) -> Command:
    """Add ``--url`` and ``--namespace``; the command receives them resolved, as ``settings``."""

    @click.option(
        "--url",
        metavar="URL",
        help="Redis URL.  [default: HISTOSTORE_URL, REDIS_URL or redis://localhost:6379/0]",
    )
    @click.option(
        "--namespace",
        metavar="NAME",
        help="Prefix of every key.  [default: HISTOSTORE_NAMESPACE or histostore]",
    )
    @functools.wraps(command)
    def with_settings(url: str | None, namespace: str | None, **arguments: Any) -> Any:
        return command(settings=with_connection(url=url, namespace=namespace), **arguments)

    return with_settings


period_option = click.option(
    "--period", metavar="DURATION", help="How far to look back: 15m, 8h, 3d.  [default: 1h]"
)
end_option = click.option(
    "--end", metavar="INSTANT", help="End of the period, in ISO 8601.  [default: now]"
)
queue_option = click.option("--queue", metavar="NAME", help="Count only the runs of this queue.")
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the HTTP API's JSON document."
)
bind_option = click.option(
    "--bind",
    metavar="HOST:PORT",
    default="127.0.0.1:8000",
    show_default=True,
    help="Where to listen. Port 0 takes any free port.",
)
