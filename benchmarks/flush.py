"""How long folding holds Redis, and the worker that does it."""

import contextlib
import gc
import statistics
import threading
import time
from itertools import chain

import histostore
from benchmarks import workload
from benchmarks.measuring import Figure
from histostore import settings
from histostore.storage.write.writer import Writer
from tests.support.rows import rows_of

FIVE_SUCCESSES = ("success",) * 5


def fold(server):
    """Fold the most that one turn takes, beside a thread that wants the GIL all the time."""
    workload.configure(server)
    names = workload.class_names(2000)
    writer = Writer(settings.current(), print)
    waits_ms = []
    for _ in range(3):
        for flush in range(1000):
            [runs] = workload.busy_minutes(names[flush % 100 :: 100], [0], ("success",))
            rows = rows_of(runs)
            writer.send(writer.seal(rows, []), [], is_urgent=False)
        gc.collect()  # or the fold would pay for the garbage of making its batches
        folding = threading.Thread(target=writer.catch_up)
        folding.start()
        # By the folding thread's CPU clock, so that other processes do not count.
        clock, longest = time.pthread_getcpuclockid(folding.ident), 0
        with contextlib.suppress(OSError):  # the clock ends with the thread
            before = time.clock_gettime(clock)
            while True:
                longest, before = max(longest, (now := time.clock_gettime(clock)) - before), now
                sum(range(100))
        folding.join()
        waits_ms.append(longest * 1e3)
    histostore.record("last", 1)
    workload.flush()
    workload.check_stored(60_001)
    work = "a fold of 1,000 flushes over 2,000 classes, longest hold of the GIL"
    yield Figure(work, max(waits_ms), "ms", at_most=10)


def after_an_outage(server):
    server.client.config_set("slowlog-log-slower-than", 100)
    server.client.config_set("slowlog-max-len", 100_000)
    names = workload.class_names(200)
    attempts = []
    for attempt in range(3):
        workload.configure(server, insights=True, namespace=f"attempt{attempt}")
        server.client.slowlog_reset()
        outcomes = (*FIVE_SUCCESSES * 4, "failure", "retry")
        runs = list(chain(*workload.busy_minutes(names, range(59, -1, -1), outcomes)))
        workload.record_with_cost(runs)
        workload.flush()
        attempts.append(_script_calls_ms(server))
        workload.check_stored(len(runs), "2h")
    # Redis times a call by the wall clock, so being descheduled inflates an attempt.
    calls_ms = min(attempts, key=max)
    work = "an hour of 200 busy classes at once"
    yield Figure(f"{work}, longest script call", max(calls_ms), "ms", at_most=10)
    yield Figure(f"median of its {len(calls_ms):,} calls", statistics.median(calls_ms), "ms")
    work = "300 full batches from as many workers, longest call that admits them"
    yield Figure(work, min(_admit_ms(server, runs, n) for n in range(3)), "ms", at_most=10)


def _admit_ms(server, runs, attempt):
    workload.configure(server, namespace=f"admitting{attempt}")
    rows = rows_of(runs[:20_000])[:500]
    writers = [Writer(settings.current(), print) for _ in range(300)]
    # A writer's first flush admits what waits, so that one comes before any batch.
    for own_rows in ([], rows):
        for writer in writers:
            writer.send(writer.seal(own_rows, [])[:1], [], is_urgent=False)
    server.client.slowlog_reset()
    writer.inbox.look()
    return max(_script_calls_ms(server))


def _script_calls_ms(server):
    # As two words, the command escapes redis-py's parser, which expects text arguments.
    slow_log = server.client.execute_command("SLOWLOG", "GET", 100_000)
    return [
        us / 1e3 for _, _, us, command, *_ in slow_log if command[0].upper().startswith(b"EVAL")
    ]
