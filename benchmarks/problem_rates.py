"""Measure false and missed problems, on simulated weeks or on real series.

python -m benchmarks.problem_rates [--every 5] [--days 7] [--trials 100] [--seed 1] [--series DIR]
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.measuring import Figure, best_seconds
from benchmarks.simulation import traces, week
from benchmarks.simulation.arrays import Arrays
from benchmarks.simulation.fleet import Fleet, put_queue, put_worker, simulated_clock
from benchmarks.simulation.player import Player
from benchmarks.simulation.week import DAY, Fault
from histostore.alerts import KINDS
from histostore.detect.problems.report import _earlier
from histostore.detect.sums import _pasts_by_reader
from tests.support.servers import RedisServer

BUSY_RUNS_A_MINUTE = 60


# What happens to a class, its runs a minute, and the minutes in which that must be found.
FAULTS = {
    "3x slower": ({"factor": 3}, BUSY_RUNS_A_MINUTE, 5),
    "30% failures": ({"failure_rate": 0.3}, BUSY_RUNS_A_MINUTE, 5),
    "0 to 10% failures": ({"failure_rate": 0.1}, 30, 15),
}


def as_they_begin(checks):
    """Yield the minute and the problem, for each that the check before did not have."""
    present = set()
    for minute, problems in checks:
        yield from ((minute, p) for p in problems if (p.kind, p.subject) not in present)
        present = {(each.kind, each.subject) for each in problems}


def false_problems(random, days, every_minutes, history_days=14, url=None):
    """Return the problems of healthy days. Only through Redis are workers and queues checked."""
    classes, start = week.application(random), round(history_days * DAY)
    end = start + round(days * DAY)
    counted = week.each_class(random, classes, 0, end, deploys=week.deploy_times(random, 0, end))
    minutes = range(start + every_minutes, end + 1, every_minutes)
    if not url:
        arrays = Arrays(classes, counted, 0)
        return list(as_they_begin((minute, arrays.check(minute).problems) for minute in minutes))
    with Player(url, classes, counted := list(counted), 0) as player, simulated_clock(player):
        fleet = Fleet(random, player, classes, counted, 0)

        def check(minute):
            player.play_to(minute)
            fleet.report(minute)
            return minute, player.metrics.problems().problems

        return list(as_they_begin(map(check, minutes)))


def series_problems(random, folder, path):
    """Check one real series every ten minutes from its third day. Return what is not marked."""
    job, counted, start = traces.play(random, path)
    arrays, windows = Arrays([job], [counted], start), traces.marked_windows(folder, path)
    minutes = range(start + 2 * DAY, start + len(counted), 10)
    checks = [(minute, arrays.check(minute)) for minute in minutes]
    found = {}
    for what in ("problems", "notices"):
        for minute, each in as_they_begin((at, getattr(check, what)) for at, check in checks):
            where = "inside" if any(a <= minute <= b for a, b in windows) else "outside"
            found.setdefault(f"{what} {where}", []).append(each)
    return found


def found_faults(random):
    """Start each of FAULTS among 200 classes, and return those that are found in time."""
    at = int(random.integers(2 * DAY, 7 * DAY))
    start, end = (at - 360) // 60 * 60, at + 15
    probes = [week.any_class(random, name, runs) for name, (_, runs, _) in FAULTS.items()]
    probes[-1] = replace(probes[-1], failure_rate=0)
    classes = [*probes, *week.application(random, 200 - len(probes))]
    faults = [Fault(name, at, end, **change) for name, (change, _, _) in FAULTS.items()]
    deploys = week.deploy_times(random, start, end + 33)
    counted = week.each_class(random, classes, start, end, deploys=deploys, faults=faults)
    arrays = Arrays(classes, counted, start)
    arrays.check(at)
    checks = {minutes: arrays.check(at + minutes) for minutes in (5, 10, 15)}
    # A slowdown that adds too little to hurt anyone is found as a notice.
    return {
        each.subject
        for minutes, check in checks.items()
        for each in (*check.problems, *check.notices)
        if each.subject in FAULTS and minutes <= FAULTS[each.subject][2]
    }


def found_kinds(url, random, others=0):
    """Start one fault of each kind, and return those found within five minutes of their limits."""
    at = int(random.integers(DAY + 13 * 60, 4 * DAY))
    start, end = (at - DAY - 120) // 60 * 60, at + 5
    probes = [week.any_class(random, kind, BUSY_RUNS_A_MINUTE) for kind in ("failing", "slow")]
    probes += [
        week.any_class(random, kind, BUSY_RUNS_A_MINUTE, slow_share=0)
        for kind in ("stopped", "stuck")
    ]
    classes = [*probes, *week.application(random, others)]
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
            report = player.metrics.problems()
            slower = (each for each in report.notices if each.kind == "slow")
            found.update(p.kind for p in (*report.problems, *slower) if p.subject == p.kind)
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
        check, overview, sweep = best_seconds(
            lambda: metrics.problems().to_dict(),
            lambda: metrics.jobs(period="8h").to_dict(),
            lambda: _earlier.clear() or _pasts_by_reader.clear() or metrics.problems(),
            repeats=3,
        )
    work = "check of 2,000 classes, against their 8-hour overview, process CPU"
    yield Figure(f"a repeated {work}", check * 1e3, "ms", overview * 1e3, at_most=1)
    yield Figure(f"a first {work}", sweep * 1e3, "ms", overview * 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every", type=int, default=5, help="minutes between checks")
    parser.add_argument("--days", type=float, default=7, help="healthy days to check")
    parser.add_argument("--history", type=float, default=14, help="days before the first check")
    parser.add_argument("--trials", type=int, default=100, help="faults of each kind")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--redis", action="store_true", help="read through Redis, with workers")
    parser.add_argument("--series", type=Path, help="a folder of CSV files to play instead")
    options = parser.parse_args()
    random = np.random.default_rng(options.seed)
    if options.series:
        for path in sorted(options.series.rglob("*.csv")):
            found = series_problems(random, options.series, path)
            print(path.stem, {what: len(each) for what, each in found.items()}, flush=True)
        return
    with RedisServer() as server:
        url = server.url if options.redis else None
        trials = (
            found_kinds(url, random) if url else found_faults(random) for _ in range(options.trials)
        )
        found = Counter(name for each in trials for name in each)
        for name in (KINDS if url else FAULTS) if options.trials else ():
            print(f"{name:20}{found[name]} of {options.trials} found", flush=True)
        if options.days:
            problems = false_problems(random, options.days, options.every, options.history, url)
            print(f"{len(problems)} problems in {options.days:g} healthy days")
            for minute, each in problems:
                print(f"  minute {minute}, since {each.since:%a %H:%M}: {each.kind} {each.text}")


if __name__ == "__main__":
    main()
