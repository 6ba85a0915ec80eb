import pytest

from tests.support.brokers import IS_RABBITMQ, RabbitMQ
from tests.support.servers import RedisServer


@pytest.fixture(scope="session")
def rabbitmq():
    with RabbitMQ() as node:
        yield node


@pytest.fixture
def broker_url(request):
    if IS_RABBITMQ:
        with request.getfixturevalue("rabbitmq").virtual_host() as url:
            yield url
    else:
        with RedisServer() as server:
            yield server.url
