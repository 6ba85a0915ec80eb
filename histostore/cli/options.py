"""Options that several commands share."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

import histostore
from histostore import settings
from histostore.cli.terminal import Form
from histostore.process.runtime import restart

Command = Callable[..., Any]


def _destination_options(
    keyword: str, resolve: Callable[..., object]
) -> Callable[[Command], Command]:
    """Add ``--url`` and ``--namespace``. The command receives what `resolve` makes of them."""

    def decorate(command: Command) -> Command:
        @click.option(
            "--url",
            metavar="URL",
            help="Redis URL. Give one with a password in HISTOSTORE_URL, where ps does not show it."
            "  [default: HISTOSTORE_URL, REDIS_URL or redis://localhost:6379/0]",
        )
        @click.option(
            "--namespace",
            metavar="NAME",
            help="Prefix of every key.  [default: HISTOSTORE_NAMESPACE or histostore]",
        )
        @functools.wraps(command)
        def resolved(url: str | None, namespace: str | None, **arguments: Any) -> Any:
            return command(**{keyword: resolve(url=url, namespace=namespace)}, **arguments)

        return resolved

    return decorate


def _configure_writer(url: str | None, namespace: str | None) -> settings.Settings:
    settings.set_current(own := settings.for_writer(url, namespace))
    restart()
    return own


def _open_metrics(url: str | None, namespace: str | None) -> object:
    # numpy is imported here, and would start a spinning thread for each core. No query needs them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    return histostore.Metrics(url, namespace=namespace)


connection_options = _destination_options("settings", settings.for_reader)
writer_options = _destination_options("settings", _configure_writer)
metrics_options = _destination_options("metrics", _open_metrics)

queue_option = click.option("--queue", metavar="NAME", help="Count only the runs of this queue.")
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the HTTP API's JSON document."
)
limit_option = click.option(
    "-n", "--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N."
)
bind_option = click.option(
    "--bind",
    metavar="HOST:PORT",
    default="127.0.0.1:8000",
    show_default=True,
    help="Where to listen. Port 0 takes any free port.",
)


def window_options(default: str = "1h") -> Callable[[Command], Command]:
    period = f"How far to look back: 15m, 8h, 3d.  [default: {default}]"
    start = "Start of the period, in place of --period or --end."
    end = "End of the period, in ISO 8601.  [default: now]"

    def decorate(command: Command) -> Command:
        command = click.option("--end", metavar="INSTANT", help=end)(command)
        command = click.option("--start", metavar="INSTANT", help=start)(command)
        return click.option("--period", metavar="DURATION", help=period)(command)

    return decorate


def query_options(command: Command) -> Command:
    """Add the options of a command that prints a query's result. It gets `metrics` and `form`."""

    @json_option
    @click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with the JSON's names.")
    @click.option("--table", metavar="NAME", help="For --csv, which list of the JSON document.")
    @metrics_options
    @functools.wraps(command)
    def chosen(as_json: bool, as_csv: bool, table: str | None, **arguments: Any) -> Any:
        if as_json and as_csv:
            raise click.UsageError("Give --json or --csv, not both.")
        if table and not as_csv:
            raise click.UsageError("--table needs --csv.")
        return command(form=Form(as_json, as_csv, table), **arguments)

    return chosen
