"""How a command is declared, and the options that several share."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

import histostore
from histostore import settings
from histostore.cli.terminal import Form
from histostore.process.runtime import restart

Declare = Callable[[Callable[..., object]], click.Command]


def option(names: str, metavar: str, text: str, **more: Any) -> click.Option:
    return click.Option(names.split(), metavar=metavar, help=text, **more)


def url_option(name: str, text: str, prefix: str = "") -> click.Option:
    variable = f"HISTOSTORE_{prefix}{name.upper()}"
    text += f"  [default: {variable}, where ps does not show it]"
    return option(f"--{name}", "URL", text, envvar=variable, multiple=True)


ANY_CLASS = click.Argument(["job_class"], metavar="[CLASS]", required=False)
QUEUE = option("--queue", "NAME", "Count only the runs of this queue.")
LIMIT = option("-n --limit", "N", "Only the first N.", type=click.IntRange(min=1))
_BIND_HELP = "Where to listen. Port 0 takes any free port."
BIND = option("--bind", "HOST:PORT", _BIND_HELP, default="127.0.0.1:8000", show_default=True)
JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print the HTTP API's JSON document.")
_CSV = click.Option(["--csv", "as_csv"], is_flag=True, help="Print CSV, with the JSON's names.")
_TABLE = option("--table", "NAME", "For --csv, which list of the JSON document.")
_URL_HELP = (
    "Redis URL. Give one with a password in HISTOSTORE_URL, where ps does not show it."
    "  [default: HISTOSTORE_URL, REDIS_URL or redis://localhost:6379/0]"
)
_NAMESPACE_HELP = "Prefix of every key.  [default: HISTOSTORE_NAMESPACE or histostore]"
DESTINATION = option("--url", "URL", _URL_HELP), option("--namespace", "NAME", _NAMESPACE_HELP)


def window(default: str = "1h") -> tuple[click.Option, ...]:
    return (
        option("--period", "DURATION", f"How far to look back: 15m, 8h, 3d.  [default: {default}]"),
        option("--start", "INSTANT", "Start of the period, in place of --period or --end."),
        option("--end", "INSTANT", "End of the period, in ISO 8601.  [default: now]"),
    )


def configure_writer(url: str | None, namespace: str | None, **role: Any) -> settings.Settings:
    settings.set_current(own := settings.for_writer(url, namespace))
    restart(**role)
    return own


def open_metrics(url: str | None, namespace: str | None) -> object:
    # numpy is imported here, and would start a spinning thread for each core. No query needs them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    return histostore.Metrics(url, namespace=namespace)


def command(opens: Callable[..., object], *shared: click.Parameter) -> Declare:
    """Declare a command. It gets first what `opens` makes of ``--url`` and ``--namespace``."""

    def declare(function: Callable[..., object]) -> click.Command:
        @click.command(params=list(shared))
        @functools.wraps(function)
        def declared(url: str | None, namespace: str | None, **given: Any) -> None:
            if _CSV in shared:
                given["form"] = Form(*map(given.pop, ("as_json", "as_csv", "table")))
            function(opens(url=url, namespace=namespace), **given)

        # The help lists last what most commands have.
        declared.params.sort(key=lambda each: each in (JSON, _CSV, _TABLE))
        declared.params += DESTINATION
        return declared

    return declare


def query(*shared: click.Parameter) -> Declare:
    """Declare a command that prints a query's result. It gets a `Metrics`, and a `form`."""
    return command(open_metrics, *shared, JSON, _CSV, _TABLE)
