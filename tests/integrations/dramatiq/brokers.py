from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker


def make_broker(url, **options):
    if url.startswith("amqp"):
        return RabbitmqBroker(url=url, confirm_delivery=True, **options)
    return RedisBroker(url=url, **options)
