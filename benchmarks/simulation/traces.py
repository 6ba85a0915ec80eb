"""Play a real series, in steps of five minutes, as one class's run times or arrivals."""

import json
from datetime import datetime, timezone

import numpy as np

from benchmarks.simulation.week import EPOCH, JobClass, count

_RUNS_A_MINUTE, _SIGMA, _UNIT_SECONDS = 6, 0.4, 0.01


def _minute(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=timezone.utc).timestamp() - EPOCH) // 60


def play(random, path):
    """Return the class, its minutes and the first of them. The file has `timestamp,value` rows.

    In a folder named ``arrivals`` a value is a number of runs. Elsewhere it is a run time.
    """
    texts, values = np.loadtxt(path, str, delimiter=",", skiprows=1, unpack=True)
    at, values = np.array([_minute(text) for text in texts]), values.astype(float)
    start = at[0] // 60 * 60
    minutes = np.arange(start, at[-1] + 5)
    held = values[(at.searchsorted(minutes, "right") - 1).clip(0)]
    job = JobClass(path.stem, "default", _RUNS_A_MINUTE, _UNIT_SECONDS, _SIGMA)
    runs, slowness = np.full(len(minutes), _RUNS_A_MINUTE), np.log(held.clip(1e-3))
    if path.parent.name == "arrivals":
        first = np.repeat(at - start, values.astype(int))
        runs = np.bincount(first + random.integers(5, size=len(first)), minlength=len(minutes))
        slowness = np.zeros(len(minutes))
    return job, count(random, job, runs, slowness, 0 * slowness, 0, 0 * slowness), int(start)


def marked_windows(folder, path):
    """Return the minutes that ``anomaly_windows.json`` marks as anomalies, if it is there."""
    listing = folder / "anomaly_windows.json"
    windows = json.loads(listing.read_text()) if listing.exists() else {}
    return [tuple(map(_minute, each)) for each in windows.get(str(path.relative_to(folder)), [])]
