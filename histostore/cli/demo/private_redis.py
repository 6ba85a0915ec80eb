"""A Redis of the demo's own: on loopback, in memory, on a port that was free."""

import shutil
import socket
import time
from pathlib import Path

import click

from histostore.cli.demo.children import Children

_START_TIMEOUT_SECONDS = 30


def find_server() -> str:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise click.ClickException(
            "The demo needs redis-server or valkey-server on PATH. Install one "
            "(apt install redis-server, brew install redis), or run scripts/demo in a checkout."
        )
    return str(Path(program).absolute())


def start_server(program: str, children: Children, directory: Path) -> str:
    """Return the URL once the server listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = directory / "redis.log"
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(directory)]
    with log.open("w") as output:
        server = children.start("Redis server", [program, *options], stdout=output)
    # Its log is the proof. An answer on the port could come from some other server.
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while "ready to accept connections" not in log.read_text().lower():
        if server.poll() is not None or time.monotonic() > deadline:
            last_words = log.read_text().strip().rpartition("\n")[2] or "no output"
            raise click.ClickException(
                f"{program} did not start ({last_words}). Check that it runs by itself."
            )
        time.sleep(0.02)
    return f"redis://127.0.0.1:{port}/0"
