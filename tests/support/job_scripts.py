"""Runs a few lines of job code in a worker process of their own, and reads what they recorded."""

import subprocess
import sys
import textwrap

import pytest

import histostore

MB = 1 << 20
NOTHING = (None, None, None)

_PRELUDE = """
import asyncio, gc, os, sys, threading, time
import histostore
from histostore import track

MB = 1 << 20

def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass

def touch(size):
    return b"x" * size

def resident():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""


def figures(job):
    return job.mean_cpu_seconds, job.peak_memory_bytes, job.heap_growth_bytes


def used_cpu(job, seconds):
    return seconds <= job.mean_cpu_seconds < seconds + 0.03


class Recorded(dict):
    """Summaries by job class, and what the script printed."""

    def __init__(self, jobs, output):
        super().__init__({job.job_class: job for job in jobs})
        self.output = output


@pytest.fixture
def run_jobs(worker_env, configure):
    """Insights are on and the first job is measured, unless keywords set them otherwise."""

    def run(script, **settings):
        chosen = {"insights": "on", "skip_first_job": "off", "flush_interval": "5s", **settings}
        variables = {f"HISTOSTORE_{name.upper()}": value for name, value in chosen.items()}
        finished = subprocess.run(
            [sys.executable, "-c", f"{_PRELUDE}{textwrap.dedent(script)}\nhistostore.flush(60)"],
            env={name: value for name, value in (worker_env | variables).items() if value},
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert (finished.returncode, finished.stderr) == (0, "")
        configure(insights=True)
        return Recorded(histostore.Metrics().jobs().jobs, finished.stdout)

    return run
