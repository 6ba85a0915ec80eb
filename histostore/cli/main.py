"""The entry point: finds the command, and turns its errors into one line."""

import importlib
import io
import logging
import sys
import traceback
from typing import NoReturn

import click

from histostore.cli.terminal import complain
from histostore.errors import NotFoundError, QueryError, StoreError

# Status 1 is kept for findings (a regression), so that a pipeline can tell them from trouble.
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130

# What each does is said here, so that ``--help`` imports none of them.
_SUMMARIES = {
    "demo": "Try it out, with real workers and a private Redis.",
    "web": "Serve the charts, the JSON API and /metrics.",
    "now": "Show the queues, running jobs and workers.",
    "check": "Say what is wrong right now.",
    "incidents": "List what has gone wrong, newest first.",
    "mute": "Keep problems from paging, for a while.",
    "unmute": "End a mute.",
    "top": "List job classes, the busiest first.",
    "job": "Show one class's figures and histogram.",
    "errors": "List failures by exception and place.",
    "tenants": "List the customers that take most time, or fail most.",
    "report": "Say what changed this week.",
    "profile": "Show the lines at which a class spends its time.",
    "runs": "Find a job by its id, or list the runs that are kept.",
    "schedules": "List the schedules, and how their latest due times went.",
    "run": "Run a crontab line's command, and record it.",
    "mark-deploy": "Mark a deploy on every chart.",
    "deploys": "List the deploys and their verdicts.",
    "compare": "Say what a deploy changed.",
    "watch": "Report a supervisor's worker memory, CPU and restarts.",
    "probe": "Measure the queues, for a fleet that scales to zero.",
    "doctor": "Check the server, the stored data and this platform.",
    "clear": "Delete a namespace's data.",
}
_MODULES = {"demo": "demo.command", "unmute": "mute"}
# What a worker's image may leave out, by the names of the modules.
_READING_PACKAGES = (
    "cachetools",
    "cattrs",
    "flask",
    "gunicorn",
    "numpy",
    "orjson",
    "plotly",
    "rich",
    "werkzeug",
)


class _Commands(click.Group):
    """Imports only the command that runs: a long-lived ``watch`` should not carry numpy.

    Commands import what needs numpy only when they run, so their help is quick too.
    """

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name.replace("_", "-") not in _SUMMARIES:
            return None
        name = cmd_name.replace("-", "_")
        module = importlib.import_module(f"histostore.cli.{_MODULES.get(name, name)}")
        command: click.Command = getattr(module, name)
        return command


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="histostore", message="histostore %(version)s")
@click.pass_context
def commands(context: click.Context) -> None:
    """Histograms, cost and deploy marks for background jobs, kept in Redis."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run the command, by default the one in ``sys.argv``, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Any name may be stored, whatever this terminal can encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(name)s: %(message)s")
    try:
        sys.exit(commands.main(arguments, prog_name="histostore", standalone_mode=False))
    except click.Abort:
        sys.exit(EXIT_INTERRUPTED)
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "histostore"
        complain(f"{error.format_message()} See '{command_path} --help'.")
    except (click.ClickException, StoreError, QueryError, NotFoundError, OSError) as error:
        complain(str(error))
    except Exception as error:
        package = isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0]
        if package in _READING_PACKAGES:
            complain(
                f"This command needs {package}, which a worker's image leaves out. Install "
                "histostore with its dependencies: pip install PATH_OF_ITS_CLONE."
            )
        else:
            # Left to Python it would exit 1, which reads as a regression.
            traceback.print_exc()
            complain("This is a fault in histostore, not in what you typed; see above.")
    sys.exit(EXIT_ERROR)
