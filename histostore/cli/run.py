"""``histostore run``: records a command, as in a crontab line."""

import errno
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, NoReturn

import click

import histostore
from histostore.cli.options import DESTINATION, configure_writer
from histostore.cli.terminal import complain, warn
from histostore.journal.processes import MAXRSS_UNIT_BYTES, peak_bytes
from histostore.process.live import WorkerInfo, default_name
from histostore.process.runtime import runtime
from histostore.recording.run import Run
from histostore.recording.schedules import add_schedule

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
# As a shell has them.
_EXIT_CANNOT_RUN, _EXIT_NOT_FOUND = 126, 127
# Linux counts resident pages in batches, so two readings of one peak may differ.
_PEAK_ERROR_BYTES = 1_000_000


@click.command(options_metavar="", params=[*DESTINATION])
@click.argument("name", metavar="NAME [OPTIONS]")
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--schedule", metavar="CRON", help="When it is due, as in the crontab line.")
@click.option("--timezone", metavar="ZONE", help="That of CRON; by default, this machine's.")
@click.option("--queue", metavar="NAME", default="default", help="The queue to file it under.")
def run(
    name: str,
    command: tuple[str, ...],
    schedule: str | None,
    timezone: str | None,
    queue: str,
    **where: Any,
) -> NoReturn:
    """Run COMMAND, and record it as a run of the class NAME.

    Input, output, signals and the exit status pass through. It runs whatever else is wrong.
    """
    recorded = None
    try:
        # It takes no jobs from its queue, and must not pass for one of its workers.
        configure_writer(**where, worker=WorkerInfo(default_name(), list, slots=lambda: None))
        if schedule is not None:
            try:
                add_schedule(name, schedule, timezone or _machine_timezone(), source="run")
            except (histostore.QueryError, ImportError) as error:
                warn(f"The schedule is left out: {error}")
        recorded = histostore.begin(name, queue=queue)
    except Exception as error:
        warn(f"This run is not recorded: {error}")
    status = _run_child(command, recorded)
    if status >= 0:
        sys.exit(status)
    if recorded is not None:
        runtime().exit()
    with suppress(OSError):  # nobody can handle SIGKILL
        signal.signal(-status, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or ours would replace the command's core
    os.kill(os.getpid(), -status)
    sys.exit(128 - status)


def _machine_timezone(link: str = "/etc/localtime") -> str:
    """Cron goes by this zone, whatever TZ says. A container mostly has UTC, or none."""
    zone = re.search(r"/zoneinfo[^/]*/(?:posix/)?(.+)", os.path.realpath(link))
    return zone[1] if zone and zone[1] != "Etc/UTC" else "UTC"


def _run_child(command: tuple[str, ...], recorded: Run | None) -> int:
    """Return its exit status, or minus the signal that ended it."""
    early: list[int] = []
    child: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif child.returncode is None and not _is_from_terminal(number):
            os.kill(child.pid, number)

    for number in (signal.Signals[name] for name in _PASSED_ON):
        if signal.getsignal(number) != signal.SIG_IGN:  # which the command inherits, as under nohup
            signal.signal(number, pass_on)
    try:
        child = _start(command)
    except OSError as error:
        complain(f"Cannot run {command[0]}: {error.strerror}.")
        if recorded is not None:
            recorded.finish(error=error.with_traceback(None))
        return _EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_CANNOT_RUN
    for each in early:
        os.kill(child.pid, each)
    _, wait_status, usage = os.wait4(child.pid, 0)
    status = child.returncode = os.waitstatus_to_exitcode(wait_status)
    if recorded is not None:
        # A process inherits its parent's peak over exec, so only a higher one is its own.
        peak = usage.ru_maxrss * MAXRSS_UNIT_BYTES
        is_own = peak > peak_bytes() + _PEAK_ERROR_BYTES
        recorded.set_cost(usage.ru_utime + usage.ru_stime, peak if is_own else None)
        recorded.finish(error=_error_for(status) if status else None)
    return status


def _start(command: tuple[str, ...]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A shell runs a script that has no #! line, so a crontab line may name one.
    script = shutil.which(command[0]) or command[0]
    return subprocess.Popen(["/bin/sh", script, *command[1:]], close_fds=False)


def _is_from_terminal(number: int) -> bool:
    """A terminal sends Ctrl-C to the command too, and a second one may mean something else."""
    with suppress(OSError):
        return number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(0) == os.getpgrp()
    return False


def _error_for(status: int) -> Exception:
    """Errors are told apart by the names of their types."""
    signals = {each.value: each.name for each in signal.Signals}
    name = f"exit status {status}" if status > 0 else f"killed by {signals.get(-status, -status)}"
    error: Exception = type(name, (Exception,), {"__module__": "builtins"})()
    return error
