"""Measure how often the deploy comparison is wrong, on simulated traffic read from a real Redis.

python -m benchmarks.compare_rates [--deploys 300] [--seed 1] [SCENARIO ...]
"""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np

from benchmarks.simulation import week
from benchmarks.simulation.player import Player
from benchmarks.simulation.week import DAY, TIDY, WEEK, Effects, Fault
from tests.support.servers import RedisServer

SPANS = (10, 30)
PROBES = 3
_RAMP_PERIOD = 300

HARMLESS = {
    "tidy": TIDY,
    "cold": replace(TIDY, cold_starts=True),
    "swings": replace(TIDY, swings=True),
    "slow-minutes": replace(TIDY, slow_minutes=True),
    "ramp": replace(TIDY, ramps=True, ramp_period=_RAMP_PERIOD),
    "together-on-ramp": Effects(ramp_period=_RAMP_PERIOD),
    "week": Effects(),
}
# What happens to a class with 200 runs a side, and whether it happens to every class.
HARMFUL = {
    "2x": ({"factor": 2}, False),
    "2x-all": ({"factor": 2}, True),
    "1.5x": ({"factor": 1.5}, False),
    "1.5x-all": ({"factor": 1.5}, True),
    "failures": ({"failure_rate": 0.15}, False),
    "failures-all": ({"failure_rate": 0.15}, True),
}


def regressed_after(player, at, span):
    player.play_to(int(at) + 1 + span)
    report = player.metrics.compare()
    assert report.span_seconds == span * 60
    return [job for job in report.jobs if job.verdict == "regressed"]


def false_alarms(url, random, effects, deploys):
    """Return for each span the share of harmless deploys with any regression."""
    blamed, made = Counter(), 0
    while made < deploys:
        classes = week.application(random)
        if effects.ramp_period == _RAMP_PERIOD:
            # Every deploy falls in the hour of a ramp, or within ten minutes of it.
            starts = np.arange(8 * 60, WEEK - 120, _RAMP_PERIOD)
            times = (starts + random.uniform(-10, 70, len(starts))).tolist()
        else:
            times = week.deploy_times(random, 180, WEEK)
        times = times[: deploys - made]
        counted = week.simulate(random, classes, 0, int(times[-1]) + 32, effects, times)
        with Player(url, classes, counted, 0) as player:
            for at in times:
                player.mark("harmless", at)
                blamed.update(span for span in SPANS if regressed_after(player, at, span))
        made += len(times)
    return [blamed[span] / deploys for span in SPANS]


def caught(url, random, change, to_all, deploys):
    """Return for each span the share of changes that are caught, amid every untidy effect."""
    found = Counter()
    for _ in range(deploys):
        at = random.uniform(DAY, WEEK)
        start, end = int(at - 190) // 10 * 10, int(at) + 32
        probes = [
            week.any_class(random, f"{span}:{number}", 200 / span, failure_rate=0.01)
            for span in SPANS
            for number in range(PROBES)
        ]
        classes = [*probes, *week.application(random, 200 - len(probes))]
        faults = [
            Fault(each.name, int(at) + 1, end, **change) for each in (classes if to_all else probes)
        ]
        counted = week.simulate(random, classes, start, end, Effects(), [at], faults)
        with Player(url, classes, counted, start) as player:
            player.mark("harmful", at)
            for span in SPANS:
                jobs = regressed_after(player, at, span)
                found[span] += sum(job.job_class.startswith(f"{span}:") for job in jobs)
    return [found[span] / (deploys * PROBES) for span in SPANS]


def main():
    names = [*HARMLESS, *HARMFUL]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(names))
    parser.add_argument("--deploys", type=int, default=300, help="half as many are harmful")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for name in set(arguments.scenarios) - set(names):
        parser.error(f"no scenario {name!r}; choose from {', '.join(names)}")
    print(f"{'':18}{'10 min':>8}{'30 min':>8}")
    with RedisServer() as server:
        for name in arguments.scenarios or names:
            random = np.random.default_rng([arguments.seed, names.index(name)])
            if name in HARMLESS:
                rates = false_alarms(server.url, random, HARMLESS[name], arguments.deploys)
                what = f"of {arguments.deploys} harmless deploys have a regression"
            else:
                deploys = max(arguments.deploys // 2, 1)
                rates = caught(server.url, random, *HARMFUL[name], deploys)
                what = f"of {deploys * PROBES} changes in {deploys} deploys are caught"
            print(f"{name:18}{rates[0]:8.1%}{rates[1]:8.1%}  {what}", flush=True)


if __name__ == "__main__":
    main()
