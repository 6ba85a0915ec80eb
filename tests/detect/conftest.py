from contextlib import contextmanager

import numpy as np
import pytest

from benchmarks.simulation import week
from benchmarks.simulation.player import Player
from histostore.storage.read.store import Store
from tests.detect import scenes


@pytest.fixture
def still_clock(monkeypatch):
    """Stop the readers' clock at the latest minute 37, since the detector sums by whole hours."""
    at = (scenes.now() - 37.5 * 60) // 3600 * 3600 + 37.5 * 60
    monkeypatch.setattr(scenes, "now", lambda: at)
    monkeypatch.setattr(Store, "now", lambda _: at)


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
                return scenes.kinds(problems_at.report.problems)

            for place, minute in enumerate(marks):
                player.mark(f"v{place}", minute)
            problems_at.player = player
            yield problems_at

    return playing
