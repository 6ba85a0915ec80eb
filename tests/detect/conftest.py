from contextlib import contextmanager

import numpy as np
import pytest

from benchmarks.simulation import week
from benchmarks.simulation.player import Player
from tests.detect.scenes import kinds


@pytest.fixture
def play(redis_url, configure):
    """Simulate classes up to a minute. Yield a function that plays on, and lists the problems."""

    @contextmanager
    def playing(classes, end, *faults, effects=week.TIDY, marks=(), seed=1, **settings):
        configure(**settings)
        random = np.random.default_rng(seed)
        counted = week.simulate(random, classes, 0, end, effects, marks, faults)
        with Player(redis_url, classes, counted, 0) as player:

            def problems_at(minute):
                player.play_to(minute)
                problems_at.report = player.metrics.problems()
                return kinds(problems_at.report.problems)

            for place, minute in enumerate(marks):
                player.mark(f"v{place}", minute)
            problems_at.player = player
            yield problems_at

    return playing
