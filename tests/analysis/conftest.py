import pytest

import histostore


@pytest.fixture
def metrics_with(configure):
    """Configure with the given settings, and return a Metrics that follows them."""

    def build(**settings):
        configure(**settings)
        return histostore.Metrics()

    return build
