"""Measure histostore beside its baselines, and print the ratios."""

import argparse
import os
import platform
import subprocess
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context

from benchmarks.measuring import run
from tests.support.servers import server_program

BENCHMARKS = {
    "record": "benchmarks.hot_path:record",
    "track": "benchmarks.hot_path:track",
    "track-insights": "benchmarks.hot_path:track_with_insights",
    "failure": "benchmarks.hot_path:failure",
    "heap-sampling": "benchmarks.worker:heap_sampling",
    "worker": "benchmarks.worker:ordinary_worker",
    "profile": "benchmarks.lines:accuracy",
    "profile-cost": "benchmarks.lines:cost",
    "logging": "benchmarks.lines:logging_below_error",
    "odd-workers": "benchmarks.odd_workers:rates",
    "memory-lines": "benchmarks.lines:added_memory",
    "memory": "benchmarks.memory:busy_classes",
    "memory-sparse": "benchmarks.memory:hourly_classes",
    "query": "benchmarks.query:against_sidekiq",
    "query-2000": "benchmarks.query:ten_times_the_classes",
    "query-14d": "benchmarks.query:two_weeks",
    "viewers": "benchmarks.query:ten_viewers",
    "series-limit": "benchmarks.query:at_the_series_limit",
    "width": "benchmarks.width:everything",
    "tenants": "benchmarks.tenants:memory",
    "now": "benchmarks.query:now_of_1000_workers",
    "percentiles": "benchmarks.percentiles:error",
    "check": "benchmarks.problem_rates:cost",
    "schedules": "benchmarks.schedules:added_to_a_check",
    "flush": "benchmarks.fleet_load:against_sidekiq",
    "flush-watched": "benchmarks.fleet_load:with_a_reader",
    "flush-cluster": "benchmarks.fleet_load:on_a_cluster",
    "queues": "benchmarks.queues:a_thousand",
    "slots-needed": "benchmarks.queues:slots_needed",
    "fold": "benchmarks.flush:fold",
    "outage": "benchmarks.flush:after_an_outage",
    **{
        framework: f"benchmarks.throughput:{framework}"
        for framework in ("celery", "rq", "dramatiq", "huey", "arq", "taskiq", "django")
    },
}


def describe_machine():
    server = subprocess.check_output([server_program(), "--version"], text=True).split(" sha=")[0]
    packages = ("redis", "hiredis", "numpy", "prometheus_client", "celery")
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"load {os.getloadavg()[0]:.1f}; Python {platform.python_version()}; {server}\n"
        + ", ".join(f"{package} {version(package)}" for package in packages)
    )


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(BENCHMARKS)}"
    )
    names = parser.parse_args().names or list(BENCHMARKS)
    for unknown in sorted(set(names) - BENCHMARKS.keys()):
        parser.error(f"no benchmark is named {unknown!r}; choose from {', '.join(BENCHMARKS)}")
    # The user's own settings would change what is measured, and where it is written.
    for variable in list(os.environ):
        if variable.startswith(("HISTOSTORE_", "CELERY_", "PROMETHEUS_", "REDIS_URL")):
            del os.environ[variable]

    print(describe_machine())
    figures = []
    for name in names:
        print(f"\n{name}", flush=True)
        # A fresh process, so that no benchmark inherits another's heap, imports or threads.
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            for figure in process.submit(run, BENCHMARKS[name]).result():
                print(f"  {figure}", flush=True)
                figures.append(figure)
    met = [figure.met for figure in figures if figure.met is not None]
    print(f"\n{sum(met)} of {len(met)} targets met")


if __name__ == "__main__":
    main()
