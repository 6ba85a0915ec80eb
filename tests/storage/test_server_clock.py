"""A writer carries the server's time forward, and knows when it no longer can."""

from types import SimpleNamespace

import pytest

from histostore.storage.write import server_clock


@pytest.fixture
def host(monkeypatch):
    host = SimpleNamespace(wall=5.0, steady=100.0)
    clocks = SimpleNamespace(time=lambda: host.wall, monotonic=lambda: host.steady)
    monkeypatch.setattr(server_clock, "time", clocks)
    return host


@pytest.mark.parametrize(
    ("wall_seconds", "steady_seconds", "needs_reading"),
    [(59, 59, False), (61, 61, True), (3600, 5, True), (-30, 5, True)],
    ids=["soon", "a minute later", "suspended", "set back"],
)
def test_a_reading_lasts_a_minute_unless_a_clock_jumps(
    host, wall_seconds, steady_seconds, needs_reading
):
    clock = server_clock.ServerClock()
    assert clock.needs_reading
    clock.read(lambda: 9000)
    host.wall += wall_seconds
    host.steady += steady_seconds
    assert (clock.now(), clock.needs_reading) == (9000 + steady_seconds, needs_reading)


def test_a_slow_reading_is_repeated(host):
    def ask():
        host.wall += 20
        host.steady += 20
        return 9000

    clock = server_clock.ServerClock()
    clock.read(ask)
    assert clock.needs_reading
