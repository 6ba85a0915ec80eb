import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import urllib.error
import urllib.request

from tests.support.waiting import wait_until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def error_line(result):
    """Check that the command failed in the one way that all commands fail; return its line."""
    assert result.returncode == 2, result
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def fetch(url, headers=None):
    try:
        response = _DIRECT.open(urllib.request.Request(url, headers=headers or {}), timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def fetch_json(url):
    status, body = fetch(url)
    assert status == 200, body
    return json.loads(body)


def announced_url(command):
    """The address that a WorkerCommand running `web` or `demo` prints."""
    command.wait_for_log("http://")
    return re.search(r"http://\S+(?=/[\s?])", command.log)[0]


class Terminal:
    """Runs the command on a pseudo-terminal of the given width."""

    def __init__(self, arguments, env, columns):
        self._screen, far_end = pty.openpty()
        fcntl.ioctl(far_end, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
        os.set_blocking(self._screen, False)
        self._output = b""
        self.process = subprocess.Popen(
            [sys.executable, "-m", "histostore", *arguments],
            env=env | {"TERM": "xterm", "COLUMNS": ""},
            stdin=far_end,
            stdout=far_end,
            stderr=far_end,
        )
        os.close(far_end)

    @property
    def raw(self):
        with contextlib.suppress(OSError):
            while chunk := os.read(self._screen, 65536):
                self._output += chunk
        return self._output.decode(errors="replace")

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", self.raw)

    def wait_for(self, text):
        wait_until(lambda: text in self.text, f"{text!r} on the terminal", timeout=90)

    def wait(self):
        """Return the exit status. It keeps reading, since a full terminal blocks the command."""
        wait_until(lambda: self.raw and self.process.poll() is not None, "its end", timeout=90)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
