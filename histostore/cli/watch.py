"""``histostore watch``: the fleet reporter, beside any supervisor."""

import click

from histostore.cli.options import command, configure_writer
from histostore.cli.stopping import StopRequest
from histostore.cli.terminal import format_destination, tell, warn, warn_if_unreachable
from histostore.fleet import Reporter
from histostore.settings import Settings

_CHECK_SECONDS = 0.5


@command(configure_writer)
@click.option("--pid", type=int, metavar="PID", required=True, help="The supervisor's process id.")
@click.option("--supervisor", metavar="NAME", required=True, help="Its name on the charts.")
@click.option("--queues", metavar="A,B", multiple=True, help="Its queues, to label its restarts.")
def watch(settings: Settings, pid: int, supervisor: str, queues: tuple[str, ...]) -> None:
    """Report a supervisor's worker memory, CPU and restarts.

    PID is as this machine or container sees it, and its children are the workers. Give the same
    NAME on every host and after every deploy. Runs until PID ends, or until Ctrl-C or SIGTERM.
    """
    stop = StopRequest()
    try:
        reporter = Reporter(supervisor, pid=pid, queues=",".join(queues))
    except ValueError as error:
        raise click.UsageError(f"{error}.", click.get_current_context()) from error
    # Neither a switch turned off nor an outage ends the command: as a sidecar it would be
    # restarted in a loop.
    if settings.insights and settings.enabled:
        warn_if_unreachable(settings)
    else:
        switch = "HISTOSTORE_ENABLED" if settings.insights else "HISTOSTORE_INSIGHTS"
        warn(f"Nothing is reported until {switch}=true is set, here and for the workers.")
    with reporter:
        tell(f"Watching process {pid} as {supervisor}, for {format_destination(settings)}.")
        while not stop.wait(_CHECK_SECONDS) and not reporter.wait(0):
            pass
    if not stop.made:
        click.echo(f"Process {pid} has ended.")
