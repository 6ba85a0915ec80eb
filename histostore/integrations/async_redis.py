"""Reads an asyncio application's Redis from another thread, even while a job blocks its loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from redis.asyncio import ConnectionPool, Redis

from histostore.integrations.common import BROKER_TIMEOUT_SECONDS
from histostore.storage.schema.live import Waiting


def measure_on_own_loop(
    connect: Callable[[], Awaitable[Any]],
    measure: Callable[[Any, str], Awaitable[Waiting | None]],
    queues: list[str],
) -> dict[str, Waiting]:
    """Give ``measure`` a new client and each queue. It returns None for one it cannot tell."""

    async def measure_all() -> dict[str, Waiting]:
        client = await connect()
        try:
            return {queue: found for queue in queues if (found := await measure(client, queue))}
        finally:
            await client.aclose(close_connection_pool=True)

    return asyncio.run(asyncio.wait_for(measure_all(), BROKER_TIMEOUT_SECONDS))


async def client_like(pool: Any) -> Redis:
    """Connect as this pool does. Its own connections belong to the application's loop."""
    own = ConnectionPool(connection_class=pool.connection_class, **pool.connection_kwargs)
    return Redis(connection_pool=own)
