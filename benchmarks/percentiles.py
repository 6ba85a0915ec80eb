"""How far estimated percentiles lie from the true ones, on smooth distributions."""

import numpy as np

import histostore
from benchmarks import workload
from benchmarks.measuring import Figure

CLASSES, RUNS = 300, 2000


def error(server):
    workload.configure(server)
    chance, times = np.random.default_rng(7), {}
    for name in workload.class_names(CLASSES):
        # Log-normal or gamma, narrow or wide, with a middle from 0.5 ms to 2 h.
        spread = chance.uniform(0.2, 1.2)
        shapes = chance.lognormal(0, spread, RUNS), chance.gamma(spread**-2, spread**2, RUNS)
        times[name] = shapes[chance.integers(2)] * 10 ** chance.uniform(-3.3, 3.85)
        for seconds in times[name].tolist():
            histostore.record(name, seconds)
    workload.flush()
    jobs = histostore.Metrics().jobs().jobs
    for percent in (50, 95, 99):
        estimates = np.array([getattr(job, f"p{percent}_seconds") for job in jobs])
        truths = np.array([np.percentile(times[job.job_class], percent) for job in jobs])
        errors = 100 * abs(estimates / truths - 1)
        yield Figure(f"median error of p{percent}", np.median(errors), "%", at_most=5)
        yield Figure(f"largest error of p{percent}", errors.max(), "%")
