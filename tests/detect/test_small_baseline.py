from dataclasses import replace

import numpy as np
import pytest

from benchmarks.simulation import week
from benchmarks.simulation.player import Player
from tests.detect.scenes import BUSY, kinds


@pytest.mark.parametrize(("runs_a_minute", "found"), [(0.5, []), (5, [("failing", "busy")])])
def test_only_many_runs_without_a_failure_show_that_a_class_does_not_fail(
    redis_url, runs_a_minute, found
):
    later = replace(BUSY, runs=60, failure_rate=0.09)
    first = replace(later, runs=runs_a_minute, failure_rate=0)
    random = np.random.default_rng(1)
    parts = [week.simulate(random, [each], 0, 180, week.TIDY)[0] for each in (first, later)]
    with Player(redis_url, [later], [np.concatenate(parts)], 0) as player:
        player.play_to(300)
        assert kinds(player.metrics.problems().problems) == found
