"""What the first inbox holds is folded whole. Never change these bytes or figures.

They are spelled out and not dumped, since rows with old dates would expire as they are folded.
"""

import json
import struct
import time
import zlib

import histostore

# Both classes are in the tag "dt", in this order.
FIRST, SECOND = "App::Job {x} Отчёт 📨", "billing.Send11"


def test_a_reader_finishes_a_fold_that_was_left_half_done(server, configure):
    minute, serial = int(time.time() // 60 * 60) - 120, int(time.time() - 100) * 10**6
    at = f"{minute * 1000:012x}"
    example = at + zlib.compress(b'["id-8", "host", null, 3, [["app.py", 3, "run"]]]').hex()
    slowest = "0000000493e0" + f"{minute % 3600 << 4:04x}" + "aabbcc" + b"id-7".hex()
    settings = [True, 28800.0, 259200.0, 5000]
    first = ["j", [FIRST, "mail"], minute, [0], [1]]
    second = [
        ["j", [SECOND, "mail"], minute, [0, 7, 26, 28, 29], [1, 1, 2, 301_000, 300_000]],
        ["j", [SECOND, "mail"], minute, [38, 39, 40], [slowest, at, at]],
        ["jf", [SECOND, "mail"], minute, [8], [1]],
        ["je", [SECOND, "mail", "KeyError", "app.py", "run"], minute, [0, 1, 4], [2, 5, example]],
    ]
    later = [first, ["jk", [FIRST, "mail"], minute, [0], [4]], ["d", [], minute, [0], [9]]]
    event = [["n", 5000, None], minute, "host"]
    entries = [
        stamp % (serial // 10**6) + zlib.compress(json.dumps(batch).encode())
        for stamp, batch in (
            (b"aa 0000000001 %d 5 5000000 ", [settings, [[first, *second], []]]),
            (b"bb 0000000007 %d 4 5000000 ", [[False, 28800.0, 86400.0, 5000], [later, [event]]]),
        )
    ]
    # The first batch has a serial, and has come again. The second has only just arrived.
    again = entries[0].replace(b" 5000000 ", b" 0 ")
    client, inbox = server.client, "histostore:{qp}:inbox:1"
    client.zadd(inbox, {entries[0]: serial, again: 0, entries[1]: 0, "end": "+inf"})
    hour = serial // 3_600_000_000
    client.zadd(f"{inbox}:guards", {"aa": (hour << 32) + 1, "bb": (hour << 32) + 6})
    client.set(f"{inbox}:state", struct.pack(">6q", serial - 1, serial, 5, 5_000_000, 5_000_000, 0))
    # The mark says that the first class's row of the first batch has been added.
    client.hset("histostore:{dt}:state", "folded", f"0 {serial} 1")

    configure(url=server.url, namespace="histostore")
    metrics = histostore.Metrics()
    one, two = metrics.job(FIRST), metrics.job(SECOND)
    assert (one.executions, one.skipped, two.successes, two.failures) == (1, 4, 2, 2)
    assert (two.total_seconds, two.max_seconds, two.fine_histogram[8]) == (0.301, 0.3, 1)
    assert (two.slowest[0].job_id, two.last_failure_at.timestamp()) == ("id-7", minute)
    assert two.slowest[0].at.timestamp() == minute
    [error] = metrics.errors().errors
    assert (error.error_type, error.count, error.example.job_id) == ("KeyError", 2, "id-8")
    [warning] = two.warnings
    assert "dropped 9 runs" in warning
    assert client.keys("*:notes:n:*") and client.zrange(inbox, 0, -1) == [b"end"]
