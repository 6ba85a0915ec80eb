import asyncio

from taskiq import TaskiqEvents


def keep_awake(broker):
    """taskiq's signal handler does not wake its loop, so an idle worker would never stop."""

    @broker.on_event(TaskiqEvents.WORKER_STARTUP)
    def tick(state):
        asyncio.get_running_loop().call_later(0.1, tick, state)
