"""Measure how often the deploy comparison is wrong, over seeded simulated deploys.

    python -m benchmarks.compare_rates [--deploys 1000] [--seed 1] [SCENARIO ...]

Runs are drawn one by one, bucketed as a worker would, and judged by the product's own code.
"""

import argparse
import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from histostore.analysis.compare_verdicts import Side, judge
from histostore.analysis.summaries import Groups
from histostore.buckets import BUCKET_COUNT, UPPER_EDGES_MICROSECONDS
from histostore.storage.tables import JOBS

CLASSES = 200


@dataclass(frozen=True)
class JobClass:
    """Log-normal run times, of which `slow_share` are `hump_gap` times slower."""

    runs: int
    median_seconds: float
    sigma: float
    slow_share: float = 0.0
    hump_gap: float = 1.0
    failure_rate: float = 0.0
    cpu_share: float = 0.3
    step_noise: float = 0.0

    def slower(self, factor):
        return replace(self, median_seconds=self.median_seconds * factor)


def log_uniform(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))


def any_class(random, runs, two_humps, widest):
    return JobClass(
        runs=runs,
        median_seconds=log_uniform(random, 0.005, 5),
        sigma=random.uniform(0.2, widest),
        slow_share=random.uniform(0.1, 0.5) if two_humps else 0.0,
        hump_gap=log_uniform(random, 5, 50),
        failure_rate=random.choice([0, 0.001, 0.01, 0.05]),
        cpu_share=random.uniform(0.05, 0.7),
    )


def bystander(random, fewest=20, most=2000, step_noise=0.0):
    """A class that the deploy leaves alone, while its traffic halves, holds or doubles."""
    runs = round(log_uniform(random, fewest, most))
    before = replace(any_class(random, runs, random.random() < 0.5, 1.2), step_noise=step_noise)
    return before, replace(before, runs=round(runs * random.choice([0.5, 1, 2])))


def slowed(two_humps, widest=0.6, runs=200, **fixed):
    def pair(random):
        before = replace(any_class(random, runs, two_humps, widest), failure_rate=0, **fixed)
        return before, before.slower(1.5)

    return pair


def failing(random):
    before = replace(any_class(random, 200, False, 1.2), failure_rate=0.01)
    return before, replace(before, failure_rate=0.15)


def inside_first_bucket(random):
    before = JobClass(runs=1000, median_seconds=0.002, sigma=0.15)
    return before, replace(before.slower(4), runs=round(1000 * random.choice([0.5, 1, 2])))


def hungrier(random):
    before = replace(any_class(random, 200, False, 0.6), cpu_share=0.3)
    return before, replace(before, cpu_share=0.6)


@dataclass(frozen=True)
class Scenario:
    """Deploys of 200 classes. `changed` draws the one class that gets worse, if any does."""

    changed: object = None
    others: object = bystander
    steps: int = 30
    insights: bool = True


SCENARIOS = {
    "nothing": Scenario(),
    "nothing-200-runs": Scenario(others=lambda random: bystander(random, 200, 200)),
    "nothing-few-runs": Scenario(others=lambda random: bystander(random, 20, 60)),
    "nothing-3-steps": Scenario(steps=3),
    "nothing-1-step": Scenario(steps=1),
    "nothing-restless": Scenario(others=lambda random: bystander(random, step_noise=0.15)),
    "slower-skewed": Scenario(slowed(two_humps=False), insights=False),
    "slower-two-humps": Scenario(slowed(two_humps=True), insights=False),
    "slower-3-steps": Scenario(slowed(two_humps=False), steps=3, insights=False),
    "slower-sigma-0.7": Scenario(slowed(False, sigma=0.7, median_seconds=0.3), insights=False),
    "slower-sigma-1": Scenario(slowed(False, sigma=1.0, median_seconds=0.3), insights=False),
    "slower-sigma-1-450-runs": Scenario(
        slowed(False, runs=450, sigma=1.0, median_seconds=0.3), insights=False
    ),
    "failures": Scenario(failing),
    "first-bucket": Scenario(inside_first_bucket, insights=False),
    "first-bucket-1-step": Scenario(inside_first_bucket, steps=1, insights=False),
    "cpu": Scenario(hungrier),
}


def simulate(random, classes, steps, insights):
    """Return a `Side` for each class, with its runs spread at random over the steps."""
    owner = np.repeat(np.arange(len(classes)), [each.runs for each in classes])

    def trait(name):
        return np.array([getattr(each, name) for each in classes])[owner]

    size = len(owner)
    key = owner * steps + random.integers(steps, size=size)
    mood = random.normal(size=len(classes) * steps)[key] * trait("step_noise")
    seconds = trait("median_seconds") * np.exp(trait("sigma") * random.normal(size=size) + mood)
    seconds *= np.where(random.random(size) < trait("slow_share"), trait("hump_gap"), 1)
    cpu_seconds = seconds * trait("cpu_share") * random.uniform(0.6, 1.4, size)
    good = random.random(size) >= trait("failure_rate") * np.exp(mood)
    run_us = np.rint(seconds[good] * 1e6).astype(np.int64)
    bucket = np.searchsorted(UPPER_EDGES_MICROSECONDS, run_us, side="right")

    def grouped(keys, count):
        def total(weights):
            return np.bincount(keys[good], weights, count).astype(np.int64)

        columns = {field.name: np.zeros(count, np.int64) for field in JOBS.fields[BUCKET_COUNT:]}
        np.maximum.at(columns["longest_us"], keys[good], run_us)
        columns["failures"] = np.bincount(keys[~good], minlength=count)
        columns["total_us"] = columns["cpu_run_us"] = total(run_us)
        columns["cpu_count"], columns["cpu_us"] = total(None), total(cpu_seconds[good] * 1e6)
        cells = np.bincount(keys[good] * BUCKET_COUNT + bucket, minlength=count * BUCKET_COUNT)
        return Groups(np.arange(count), cells.reshape(count, BUCKET_COUNT), columns)

    whole, by_step = grouped(owner, len(classes)), grouped(key, len(classes) * steps)
    return list(Side.split(whole, by_step, steps, insights).values())


def deploy(random, pairs, steps=30, insights=False):
    """Judge one deploy. `pairs` maps each name to the class as it was before and after."""
    flat = [side for pair in pairs.values() for side in pair]
    sides = simulate(random, flat, steps, insights)
    return judge(dict(zip(pairs, zip(sides[::2], sides[1::2], strict=True), strict=True)))


def measure(scenario, deploys, seed, changed_classes=1):
    """Return how often a changed class is `regressed`, or any class is when none changed."""
    random = np.random.default_rng(seed)
    changed = changed_classes if scenario.changed else 0
    counts = Counter()
    for _ in range(deploys):
        pairs = {f"other {n}": scenario.others(random) for n in range(CLASSES - changed)}
        pairs |= {f"changed {n}": scenario.changed(random) for n in range(changed)}
        jobs = deploy(random, pairs, scenario.steps, scenario.insights)
        blamed = [job.job_class.split()[0] for job in jobs if job.verdict == "regressed"]
        counts.update(changed=blamed.count("changed"), other="other" in blamed)
    return counts["changed"] / (deploys * changed) if changed else counts["other"] / deploys


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--deploys", type=int, default=1000, help="for each false-alarm rate")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for name in set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario {name!r}; choose from {', '.join(SCENARIOS)}")
    for name in arguments.scenarios or SCENARIOS:
        scenario = SCENARIOS[name]
        # The threshold takes no account of how many classes changed, so a deploy can try twenty.
        deploys = max(arguments.deploys // 10, 1) if scenario.changed else arguments.deploys
        rate = measure(scenario, deploys, arguments.seed, changed_classes=20)
        what = f"{deploys * 20} changes caught" if scenario.changed else f"{deploys} deploys blamed"
        print(f"{name:26}{rate:7.1%} of {what}", flush=True)


if __name__ == "__main__":
    main()
