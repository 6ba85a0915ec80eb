"""Measure how often the deploy comparison is wrong, on simulated traffic.

python -m benchmarks.compare_rates [--deploys 200] [--seed 1] [SCENARIO ...]
"""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np

from benchmarks.simulation import week
from benchmarks.simulation.arrays import Arrays
from benchmarks.simulation.week import DAY, TIDY, WEEK, Effects, Fault

SPANS = (10, 30)
PROBES = 6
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
# What happens to a class with 200 runs a side, and to what share of the other classes.
HARMFUL = {
    "2x": ({"factor": 2}, 0),
    "2x-third": ({"factor": 2}, 1 / 3),
    "2x-all": ({"factor": 2}, 1),
    "1.5x": ({"factor": 1.5}, 0),
    "failures": ({"failure_rate": 0.15}, 0),
    "failures-all": ({"failure_rate": 0.15}, 1),
}


def false_alarms(random, effects, deploys):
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
        counted = week.each_class(random, classes, 0, int(times[-1]) + 32, effects, times)
        arrays = Arrays(classes, counted, 0)
        for place, at in enumerate(times, 1):
            blamed.update(s for s in SPANS if arrays.regressed(times[:place], int(at) + 1 + s))
        made += len(times)
    return [blamed[span] / deploys for span in SPANS]


def caught(random, change, share, deploys, history_minutes=190):
    """Return for each span the share of changes that are caught, amid every untidy effect."""
    found = Counter()
    for _ in range(deploys):
        at = random.uniform(DAY, WEEK)
        start, end = int(at - history_minutes) // 60 * 60, int(at) + 32
        probes = [
            week.any_class(random, f"{span}:{number}", 200 / span, failure_rate=0.01)
            for span in SPANS
            for number in range(PROBES)
        ]
        others = week.application(random, 200 - len(probes))
        changed = [*probes, *(each for each in others if random.random() < share)]
        faults = [Fault(each.name, int(at) + 1, end, **change) for each in changed]
        classes = [*probes, *others]
        counted = week.each_class(random, classes, start, end, Effects(), [at], faults)
        arrays = Arrays(classes, counted, start)
        for span in SPANS:
            names = arrays.regressed([at], int(at) + 1 + span)
            found[span] += sum(name.startswith(f"{span}:") for name in names)
    return [found[span] / (deploys * PROBES) for span in SPANS]


def main():
    names = [*HARMLESS, *HARMFUL]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(names))
    parser.add_argument("--deploys", type=int, default=200, help="half as many are harmful")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for name in set(arguments.scenarios) - set(names):
        parser.error(f"no scenario {name!r}; choose from {', '.join(names)}")
    print(f"{'':18}{'10 min':>8}{'30 min':>8}")
    for name in arguments.scenarios or names:
        random = np.random.default_rng([arguments.seed, names.index(name)])
        if name in HARMLESS:
            rates = false_alarms(random, HARMLESS[name], arguments.deploys)
            what = f"of {arguments.deploys} harmless deploys have a regression"
        else:
            deploys = max(arguments.deploys // 2, 1)
            rates = caught(random, *HARMFUL[name], deploys)
            what = f"of {deploys * PROBES} changes in {deploys} deploys are caught"
        print(f"{name:18}{rates[0]:8.1%}{rates[1]:8.1%}  {what}", flush=True)


if __name__ == "__main__":
    main()
