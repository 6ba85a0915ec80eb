"""What a dead process's journal holds is delivered whole. Never change these bytes or figures.

They are spelled out and not dumped, since runs with old dates would expire as they are collected.
"""

import hashlib
import json
import marshal
import os
import struct
import time
import zlib

import pytest

SEND, EXPORT = "billing.Send", "App::Export Отчёт 📨"
STACK = marshal.dumps((("app.py", 2, "send"), ("mail.py", 7, "connect")), 2)
PLACE = "app.py\n2\nsend\napp.py\n2\nsend\nsmtplib\nabcd"


def record(number, started, seconds, at, outcome=0, *details):
    data = marshal.dumps(details, 2) if details else b""
    data += bytes(-len(data) % 32)
    counts = number, len(data) // 32, bool(data), outcome, zlib.adler32(data) >> 16
    return struct.pack("=HH?BHddd", *counts, started, seconds, at) + data


def failure(at, job_id, stack):
    error = ("KeyError", "mail.py", "connect"), "no host", 7, stack, False, 2
    return record(1, 0, 0.125, at, 1, None, job_id, None, error, None, None, False, None, None)


def frame(kind, data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return struct.pack("=cI", kind, len(data)) + data


def unsent(minute):
    def batch(job_class, runs):
        return [[["j", [job_class, "mail"], minute, [0, 28], [runs, runs * 1000]]], []]

    calls = [["00aa11bb22cc33dd", 4, minute, batch("numbered", 3)]]
    first = {"unnumbered": [[], []], "calls": calls, "commands": [["SET", "tidy", 1]], "drops": 9}
    lines = first, {"unnumbered": batch("unnumbered", 5)}
    return zlib.compress("".join(json.dumps(line) + "\n" for line in lines).encode())


def journal(minute, adopted):
    names = [[1, SEND, "mail", None], [2, EXPORT, "slow", "nightly"]]
    logged = ("shop", "app.py", "send"), None, 2, STACK, False, None
    measured = 0, 1.5, "id-1", "acme", logged, 0.25, 90_000_000, False, None, None
    former_ring = record(1, 0, 0.5, minute + 1, *measured) + failure(minute + 2, "id-2", STACK)
    tail = frame(b"I", ["web-a", 77, 4_000_000, ["mailers", "mail"], True, 0])
    tail += frame(b"N", names[:1]) + frame(b"E", [480.0])
    tail += frame(b"B", unsent(minute)) + frame(b"A", [adopted])
    tail += frame(b"R", struct.pack("=d", 0) + former_ring) + frame(b"N", names[1:])
    ring = record(1, 490.0, 0.25, minute + 3) + failure(minute + 4, "id-3", zlib.crc32(STACK))
    ring += record(1, 0, 0, minute + 5, 3, *[None] * 6, False, None, None)
    ring += record(1, 0, 0, minute + 5, 4, *[None] * 6, False, 4096, None)
    ring += record(1, 0, 0, minute + 5, 4, *[None] * 6, False, None, {PLACE: [3, 600]})
    ring += failure(minute + 6, "torn by the kill", STACK)[:-64]

    mapped = bytearray(120_320)
    cells = {0: 4_000_000, 1: 1, 3: 16 * 2**26 + 16 + len(tail), 4: 1, 5: 2, 6: minute + 30}
    cells |= {7: 530, 9: 1, 11: 50_000_000, 12: 200_000_000, 13: 1, 14: 120_000_000, 23: 9}
    for cell, value in cells.items():
        struct.pack_into("=d", mapped, 8 * cell, value)
    # One job is running, two have been recorded, and one is ignored.
    struct.pack_into("=4d", mapped, 512, 500.0, 480.0, 490.0, 510.0)
    struct.pack_into("=4H", mapped, 16_896, 2 + 16_384, 1, 1, 2 + 32_768)
    struct.pack_into("=d128p128p", mapped, 20_992, 4.0, b"id-4", b"zeta")
    struct.pack_into("=I2s", mapped, 54_784, 2, b"{}")
    mapped[87_552 : 87_552 + len(ring)] = ring
    return mapped + b"an earlier tail." + tail


def test_the_next_process_delivers_all_of_it(server, host, namespace):
    minute = int(time.time() // 60 * 60) - 120
    place = repr(((server.url, []), namespace)).encode()
    key = hashlib.blake2b(place, digest_size=8).hexdigest()
    prefix = f"{host.folder.resolve()}/histostore-journal-2-{os.geteuid()}-{key}"
    path, adopted = (f"{prefix}-{name * 12}-4000000-of-1-in-1" for name in "ab")
    with open(path, "wb") as own, open(adopted, "wb") as other:
        own.write(journal(minute, adopted))
        other.write(b"its runs are in the first already")

    assert "lost 2 runs of web-a" in host.collect()

    assert host.files() == []
    assert host.counts() == {SEND: (2, 2), EXPORT: (0, 1), "numbered": (3, 0), "unnumbered": (5, 0)}
    assert (host.runs_and_drops(), server.client.get("tidy")) == ((13, 11), b"1")
    metrics = host.metrics
    send = metrics.job(SEND)
    assert (send.total_seconds, send.skipped, send.mean_wait_seconds) == (0.75, 1, 1.5)
    assert (send.mean_cpu_seconds, send.peak_memory_bytes) == (0.25, 90_000_000)
    assert (send.heap_growth_bytes, send.slowest[0].job_id) == (4096, "id-1")
    assert send.last_success_at.timestamp() == pytest.approx(minute + 3, abs=1)
    assert metrics.job(EXPORT).mean_wait_seconds == 4
    errors = {each.error_type: each for each in metrics.errors().errors}
    raised, lost, logged = map(errors.pop, ("KeyError", "histostore.errors.WorkerLost", "shop"))
    assert (raised.count, raised.example.job_id) == (2, "id-3")
    assert (raised.example.message, len(raised.example.stack)) == ("no host", 2)
    assert (lost.count, lost.example.job_id) == (1, "id-4")
    assert (lost.example.worker, lost.example.tenant) == ("web-a", "zeta")
    assert (logged.count, logged.logged, errors) == (1, True, {})
    assert {each.tenant for each in metrics.tenants().tenants} == {"acme", "zeta"}
    assert [each.inside for each in metrics.profile(SEND).places] == ["smtplib"]
    [restart] = metrics.restarts().recent
    assert (restart.supervisor, restart.reason, restart.signal) == ("mailers", "crashed", "SIGKILL")
    assert (restart.worker, restart.job_class) == ("web-a", EXPORT)
    assert (restart.suspect.job_class, restart.suspect.memory_bytes) == (SEND, 120_000_000)
    assert restart.at.timestamp() == pytest.approx(minute + 30, abs=1)
