"""The entry point: finds the command, and turns its errors into one line."""

import importlib
import io
import logging
import os
import sys
import traceback
from typing import NoReturn, cast

import click

from histostore.cli.terminal import complain
from histostore.errors import NotFoundError, QueryError, StoreError

# Status 1 is kept for findings (a regression), so that a pipeline can tell them from trouble.
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130

# Each module's commands. What each does is said here, so that ``--help`` imports none of them.
_COMMANDS = {
    "demo.command": {"demo": "Try it out, with real workers and a private Redis."},
    "web": {"web": "Serve the charts, the JSON API and /metrics."},
    "check": {"check": "Say what is wrong right now."},
    "status": {
        "now": "Show the queues, running jobs and workers.",
        "incidents": "List what has gone wrong, newest first.",
        "schedules": "List the schedules, and how their latest due times went.",
    },
    "top": {"top": "List job classes, the busiest first."},
    "classes": {
        "job": "Show one class's figures and histogram.",
        "errors": "List failures by exception and place.",
        "tenants": "List the customers that take most time, or fail most.",
        "profile": "Show the lines at which a class spends its time.",
        "runs": "Find a job by its id, or list the runs that are kept.",
    },
    "changes": {
        "report": "Say what changed this week.",
        "deploys": "List the deploys and their verdicts.",
        "compare": "Say what a deploy changed.",
    },
    "edits": {
        "mark-deploy": "Mark a deploy on every chart.",
        "mute": "Keep problems from paging, for a while.",
        "unmute": "End a mute.",
        "clear": "Delete a namespace's data.",
    },
    "run": {"run": "Run a crontab line's command, and record it."},
    "watch": {"watch": "Report a supervisor's worker memory, CPU and restarts."},
    "probe": {"probe": "Measure the queues, for a fleet that scales to zero."},
    "doctor": {"doctor": "Check the server, the stored data and this platform."},
}
_MODULES = {name: module for module, own in _COMMANDS.items() for name in own}


class _Commands(click.Group):
    """Imports only the command that runs: a long-lived ``watch`` should not carry numpy.

    Commands import what needs numpy only when they run, so their help is quick too.
    """

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([each for own in _COMMANDS.values() for each in own.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if module := _MODULES.get(cmd_name.replace("_", "-")):
            found = importlib.import_module(f"histostore.cli.{module}")
            return cast(click.Command, getattr(found, cmd_name.replace("-", "_")))
        return None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (BrokenPipeError, SystemExit) as error:
            # click and rich would exit 1 after ``| head``, which reads as a finding.
            if BrokenPipeError not in (type(error), type(error.__context__)):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return EXIT_ERROR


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
    except ModuleNotFoundError as error:
        complain(
            f"This command needs {str(error.name).partition('.')[0]}. If a worker's image has left "
            "out histostore's dependencies, install them: pip install PATH_OF_ITS_CLONE."
        )
    except Exception:
        # Left to Python it would exit 1, which reads as a regression.
        traceback.print_exc()
        complain("This is a fault in histostore, not in what you typed; see above.")
    sys.exit(EXIT_ERROR)
