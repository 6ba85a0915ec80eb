"""The entry point: finds the command, and turns its errors into one line."""

import importlib
import io
import logging
import sys
import traceback
from typing import NoReturn

import click

from histostore.cli.terminal import complain
from histostore.errors import StoreError

# Status 1 is kept for findings (a regression), so that a pipeline can tell them from trouble.
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130

_COMMAND_MODULES = {
    "demo": "demo.command",
    "web": "web",
    "now": "now",
    "check": "check",
    "top": "top",
    "job": "job",
    "errors": "errors",
    "mark-deploy": "mark_deploy",
    "compare": "compare",
    "watch": "watch",
    "probe": "probe",
    "doctor": "doctor",
    "clear": "clear",
}


class _Commands(click.Group):
    """Imports only the command that runs: a long-lived ``watch`` should not carry numpy."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module_name = _COMMAND_MODULES.get(cmd_name.replace("_", "-"))
        if module_name is None:
            return None
        module = importlib.import_module(f"histostore.cli.{module_name}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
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
    except (click.ClickException, StoreError, ValueError, LookupError, OSError) as error:
        complain(str(error))
    except Exception:
        # A bug of ours. Left to Python it would exit 1, which reads as a regression.
        traceback.print_exc()
    sys.exit(EXIT_ERROR)
