"""Timing, and how a result is judged and printed."""

import time
from dataclasses import dataclass
from pkgutil import resolve_name

from histostore.process.runtime import PROCESS
from tests.support.servers import RedisServer


@dataclass(frozen=True)
class Figure:
    """A measurement. The limits apply to its ratio if it has a baseline, else to itself."""

    work: str
    value: float
    unit: str
    baseline: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    @property
    def judged(self):
        return self.value if self.baseline is None else self.value / self.baseline

    @property
    def met(self):
        if self.at_most is not None:
            return self.judged <= self.at_most
        return None if self.at_least is None else self.judged >= self.at_least

    def __str__(self):
        text = f"{self.work}: {self._amount(self.value)}"
        if self.baseline is not None:
            text += f" against {self._amount(self.baseline)} = {self.judged:.3g}x"
        if self.met is None:
            return text
        word, limit = ("least", self.at_least) if self.at_most is None else ("most", self.at_most)
        target = self._amount(limit) if self.baseline is None else f"{limit:g}x"
        return f"{text}; target at {word} {target}: {'met' if self.met else 'MISSED'}"

    def _amount(self, number):
        digits = f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
        return f"{digits} {self.unit}".strip()


def best_seconds(*works, repeats, clock=time.process_time):
    """Run the works in turn, after a warm-up, and return the shortest time of each.

    Taking turns gives each the same share of whatever else the machine is doing.
    """
    times = [[] for _ in works]
    for _ in range(1 + repeats):
        for work, taken in zip(works, times, strict=True):
            started = clock()
            work()
            taken.append(clock() - started)
    return [min(taken[1:]) for taken in times]


def run(benchmark_name):
    """Give the benchmark a private server, and return its figures."""
    with RedisServer() as server:
        figures = list(resolve_name(benchmark_name)(server))
        if own := PROCESS.get("runtime"):
            own.close()  # or its last flush would find the server gone
        return figures
