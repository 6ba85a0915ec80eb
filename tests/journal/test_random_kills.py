"""Writers and collectors are killed at random instants, while Redis comes and goes."""

import json

import pytest

from tests.support.programs import run_program

# Each process records from three threads, and collects those before it. A thread counts the runs
# that it has begun and those that it has finished, in memory that outlives it.
PROGRAM = """
import json, logging, mmap, os, random, signal, sys, threading, time
import redis, histostore
from histostore.journal import collector, delivery, file, journal
from histostore.recording import run

logging.disable()
PROCESSES, THREADS = 45, 3
counts = memoryview(mmap.mmap(-1, PROCESSES * THREADS * 16)).cast("q")
server = redis.Redis.from_url(os.environ["HISTOSTORE_URL"])

def work(thread):
    while True:
        counts[2 * thread] += 1
        job_id = None if thread % THREADS else "an id that makes the ring fill sooner" * 3
        with histostore.track(f"job{thread}", job_id=job_id):
            # However fast the machine, a process then records less than its journal may hold.
            if counts[2 * thread] % 40 == 0:
                time.sleep(0.001)
        counts[2 * thread + 1] += 1

def die_at_a_line(module, lines_left):
    def on_line(frame, event, argument):
        nonlocal lines_left
        if (lines_left := lines_left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line
    threading.settrace(lambda frame, *_: on_line if frame.f_globals is vars(module) else None)

def live(number, chance):
    sys.setswitchinterval(1e-4)
    if module := chance.choice([None, collector, collector, delivery, file, journal, run]):
        die_at_a_line(module, chance.randrange(600))
    for thread in range(number * THREADS, (number + 1) * THREADS):
        threading.Thread(target=work, args=[thread]).start()
    time.sleep(chance.uniform(0.02, 0.3))
    os.kill(os.getpid(), signal.SIGKILL)

chance = random.Random(SEED)
for number in range(PROCESSES):
    if not os.fork():
        live(number, random.Random(f"{SEED} {number}"))
    server.config_set("maxmemory", int(chance.random() < 0.3))
    if chance.random() < 0.2:
        server.client_kill_filter(_type="normal", skipme=True)
    if number >= 2:
        assert os.wait()[1] == signal.SIGKILL
assert [os.wait()[1] for _ in range(2)] == [signal.SIGKILL] * 2
server.config_set("maxmemory", 0)
assert histostore.flush(60)
print(json.dumps(counts.tolist()))
"""


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_each_finished_run_is_stored_once_and_each_other_at_most_once(seed, host):
    env = {**host.env, "HISTOSTORE_FLUSH_INTERVAL": "0.01"}
    counts = json.loads(run_program(f"SEED = {seed}{PROGRAM}", env).stdout)

    stored = host.counts()
    for thread, (begun, finished) in enumerate(zip(counts[::2], counts[1::2], strict=True)):
        successes, lost = stored.get(f"job{thread}", (0, 0))
        assert finished <= successes <= successes + lost <= begun, thread
    assert sum(counts[1::2]) > 1000 and any(lost for _, lost in stored.values())
    assert host.runs_and_drops()[1] == 0
    assert [path for path in host.files() if path.stat().st_size > 126_000] == []
