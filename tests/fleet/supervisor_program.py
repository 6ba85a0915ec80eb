"""A small forking supervisor. Each line on stdin is a worker to start, as JSON."""

import json
import os
import select
import signal
import sys
import time

import histostore


def say(value):
    """Tell the test something, under this worker's pid."""
    with open(os.path.join(sys.argv[1], str(os.getpid())), "a") as mailbox:
        mailbox.write(json.dumps(value) + "\n")


def idle():
    say("ready")
    time.sleep(600)


def burn(cpu_seconds):
    until = time.process_time() + cpu_seconds
    while time.process_time() < until:
        pass


def hold(megabytes):
    return b"x" * (megabytes << 20)


def supervise():
    """Returns only in a worker, with the code that it is to run."""
    replacements = {}
    while True:
        orders = []
        if select.select([0], [], [], 0.02)[0]:
            line = sys.stdin.readline()
            if not line:
                sys.exit()
            orders.append(json.loads(line))
        for pid in list(replacements):
            if os.waitpid(pid, os.WNOHANG)[0] and (codes := replacements.pop(pid)[1:]):
                orders.append({"codes": codes, "is_replacement": True})
        for order in orders:
            if "here" in order:
                exec(order["here"], globals())
                pid = os.getpid()
            elif pid := os.fork():
                replacements[pid] = order["codes"]
            else:
                return order["codes"][0]
            if "is_replacement" not in order:
                print(pid, flush=True)


if __name__ == "__main__":
    exec(supervise(), {**globals(), "histostore": histostore, "signal": signal})
