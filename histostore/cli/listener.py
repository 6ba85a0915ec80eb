"""Opens the UI's socket.

gunicorn would retry a busy port for five seconds and log each try; opening the socket here
gives one line at once, and tells which port a request for port 0 got.
"""

import errno
import ipaddress
import socket

import click

from histostore.errors import QueryError

_HIGHEST_PORT = 65535


def listen(bind: str, *, remedy_if_public: str | None = None) -> socket.socket:
    """Listen on ``HOST:PORT``. A bare port means loopback.

    Given ``remedy_if_public``, any address but loopback is refused with that advice.
    """
    host, port = _split(bind)
    try:
        # Of localhost's two addresses, IPv4 is the one that every client tries.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if remedy_if_public and not ipaddress.ip_address(address[0]).is_loopback:
            raise click.ClickException(
                f"Anyone who can reach {bind} could read the metrics. {remedy_if_public}"
            )
        return socket.create_server(address, family=family)
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise click.ClickException(
            f"Cannot listen on {bind}: {cause}. Choose another address with --bind HOST:PORT."
        ) from error


def _split(bind: str) -> tuple[str, int]:
    host, _, port = bind.strip().removeprefix("http://").rstrip("/").rpartition(":")
    if not port.isdecimal() or int(port) > _HIGHEST_PORT:
        raise QueryError(f"--bind takes HOST:PORT, such as 127.0.0.1:8000, not {bind!r}.")
    return host.strip("[]") or "127.0.0.1", int(port)


def browser_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
