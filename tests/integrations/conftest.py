import pytest

from tests.integrations.deployment import Deployment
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


@pytest.fixture
def deployment(configure, worker_env, tmp_path):
    """With insights on, and a Redis of its own as the broker."""
    configure(insights=True)
    env = worker_env | {"HISTOSTORE_INSIGHTS": "true"}
    with RedisServer() as broker, Deployment(env | {"BROKER_URL": broker.url}, tmp_path) as made:
        made.broker = broker
        yield made
