"""The three probability distributions that the deploy comparison needs."""

import math

import numpy as np
from numpy.typing import NDArray


def normal_tail(score: float) -> float:
    """The chance that a standard normal value exceeds `score`."""
    return math.erfc(score / math.sqrt(2)) / 2


def student_tail(score: float, degrees: int) -> float:
    """The chance that Student's t exceeds `score`, to within 1e-15, by its finite series."""
    angle = math.atan(score / math.sqrt(degrees))
    odd = degrees % 2
    series, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, degrees - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * series
    if odd:
        inside = (inside + angle) * 2 / math.pi
    return max((1 - inside) / 2, 0.0)


def hypergeometric(
    population: int, marked: int, drawn: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """How many marked items a draw can hold, and the chance of each count.

    Counts too far from the mean to have any chance are left out, so that the cost grows only
    with the square root of the number of items.
    """
    mean = drawn * marked / population
    reach = 20 * math.sqrt(mean) + 50
    fewest = max(0, drawn + marked - population, int(mean - reach))
    counts = np.arange(fewest, min(marked, drawn, int(mean + reach)) + 1, dtype=np.int64)
    held = counts[:-1].astype(np.float64)
    to_next = (marked - held) * (drawn - held) / (held + 1)
    to_next /= population - marked - drawn + held + 1
    logs = np.concatenate(([0.0], np.cumsum(np.log(to_next))))
    weights = np.exp(logs - logs.max())
    return counts, weights / weights.sum()
