"""Measure false and missed problems, on the simulated week read from a real Redis.

python -m benchmarks.problem_rates [--every 1] [--days 7] [--trials 100] [--seed 1]
"""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np

from benchmarks.measuring import Figure, best_seconds
from benchmarks.simulation import week
from benchmarks.simulation.fleet import Fleet, put_queue, put_worker, simulated_clock
from benchmarks.simulation.player import Player
from benchmarks.simulation.week import DAY, Fault
from histostore.alerts import KINDS
from tests.support.servers import RedisServer

BUSY_RUNS_A_MINUTE = 60


def false_problems(url, random, days, every_minutes):
    """Return each problem of a healthy week, from an empty store, as it began."""
    classes, end = week.application(random), round(days * DAY)
    counted = week.simulate(random, classes, 0, end, deploys=week.deploy_times(random, 0, end))
    begun, present = [], set()
    with Player(url, classes, counted, 0) as player, simulated_clock(player):
        fleet = Fleet(random, player, classes, counted, 0)
        for minute in range(every_minutes, end + 1, every_minutes):
            player.play_to(minute)
            fleet.report(minute)
            problems = player.metrics.problems().problems
            begun += [each for each in problems if (each.kind, each.subject) not in present]
            present = {(each.kind, each.subject) for each in problems}
    return begun


def found_kinds(url, random):
    """Start one fault of each kind, and return those found within five minutes of their limits."""
    at = int(random.integers(DAY, 7 * DAY))
    start, end = (at - 360) // 10 * 10, at + 5
    probes = [week.any_class(random, kind, BUSY_RUNS_A_MINUTE) for kind in ("failing", "slow")]
    probes += [
        week.any_class(random, kind, BUSY_RUNS_A_MINUTE, slow_share=0)
        for kind in ("stopped", "stuck")
    ]
    classes = [*probes, *week.application(random, 196)]
    faults = [
        Fault("failing", at, end, failure_rate=0.3),
        Fault("slow", at, end, factor=3),
        Fault("stopped", at - 10, end, stopped=True),
    ]
    deploys = week.deploy_times(random, start, end + 33)
    counted = week.simulate(random, classes, start, end, deploys=deploys, faults=faults)
    found = set()
    with Player(url, classes, counted, start) as player, simulated_clock(player):
        fleet, crossed_at = Fleet(random, player, classes, counted, start), player.instant(at)
        put_worker(player, "dead", "no_workers", crossed_at - 120, [("any", 1)])
        for number in range(3):
            put_worker(
                player, f"killed{number}", "crashing", crossed_at - 100 * number, [("any", 1)]
            )
        depths = random.poisson(30, 100).cumsum() - random.poisson(28, 100).cumsum() + 500
        for minute in (at + 3, at + 5):
            player.play_to(minute)
            fleet.report(minute)
            late = player.now - crossed_at
            put_worker(player, "replacement", "crashing", player.now)
            put_worker(player, "hung", "backlog", player.now, [("stuck", 300 + late)])
            put_queue(player, "backlog", depths[(minute - at) * 6 :][:30].tolist(), 300 + late)
            problems = player.metrics.problems().problems
            found.update(each.kind for each in problems if each.subject == each.kind)
    return found


def cost(server):
    """Three days of 2,000 classes: the 200 of the week, ten times over."""
    random, end = np.random.default_rng(1), 3 * DAY + 700
    classes = week.application(random)
    counted = week.simulate(random, classes, 0, end)
    copies = [replace(each, name=f"{each.name}.{copy}") for copy in range(10) for each in classes]
    with Player(server.url, copies, counted * 10, 0) as player, simulated_clock(player):
        for minute in (*range(480, end, 480), end):
            player.play_to(minute)
        metrics = player.metrics
        check, overview = best_seconds(
            lambda: metrics.problems().to_dict(),
            lambda: metrics.jobs(period="8h").to_dict(),
            repeats=3,
        )
    work = "a check of 2,000 classes, against their 8-hour overview, process CPU"
    yield Figure(work, check * 1e3, "ms", overview * 1e3, at_most=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every", type=int, default=1, help="minutes between checks")
    parser.add_argument("--days", type=float, default=7)
    parser.add_argument("--trials", type=int, default=100, help="faults of each kind")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with RedisServer() as server:
        random = np.random.default_rng([arguments.seed, 0])
        found = Counter(
            kind for _ in range(arguments.trials) for kind in found_kinds(server.url, random)
        )
        for kind in KINDS if arguments.trials else ():
            print(f"{kind:12}{found[kind]} of {arguments.trials} found", flush=True)
        if arguments.days:
            random = np.random.default_rng([arguments.seed, 1])
            problems = false_problems(server.url, random, arguments.days, arguments.every)
            print(f"{len(problems)} problems in {arguments.days:g} healthy days")
            for each in problems:
                print(f"  {each.since:%a %H:%M} {each.kind} {each.text}")


if __name__ == "__main__":
    main()
