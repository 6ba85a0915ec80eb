import pytest

import webui


@pytest.fixture
def client(configure):
    configure()
    return webui.create_app(authorize=lambda: True).test_client()


@pytest.fixture
def insights_client(configure):
    configure(insights=True)
    return webui.create_app(authorize=lambda: True).test_client()
