"""Reads the next messages of queues in Redis, without their arguments.

A message may be megabytes long, and decoding one may run the application's code. So Redis cuts out
its middle, and single fields are picked from what is left.
"""

import asyncio
import json
import pickletools
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from redis.asyncio import ConnectionPool, Redis

from histostore.integrations.common import BROKER_TIMEOUT_SECONDS, HEAD_LENGTH
from histostore.storage.schema.live import Waiting

FIRST_BYTES, LAST_BYTES = 1024, 8192
_KEYS_PER_CALL = 200
# A scan of a million keys is spread over 40 measurements.
_SCAN_STEPS, _SCAN_STEP_KEYS = 5, 5000

# Once a call has looked at 200 messages or a megabyte, each further queue gives only its first.
_HEADS = f"""
local kind, heads, messages_left, bytes_left = ARGV[1], {{}}, 200, 2^20
local function message_at(key, n)
  if kind == 'list' then return redis.call('LINDEX', key, -n) end
  if kind == 'sorted' then return redis.call('ZRANGE', key, n - 1, n - 1)[1] end
  if kind == 'ids' then
    return redis.call('HGET', key .. '.msgs', redis.call('LINDEX', key, n - 1)) or ''
  end
  local entry = redis.call('XRANGE', key, '(' .. ARGV[2], '+', 'COUNT', 1)[1]
  if entry then ARGV[2] = entry[1] return entry[1] .. ' ' .. entry[2][2] end
end
for _, key in ipairs(KEYS) do
  local length = redis.pcall(({{sorted = 'ZCARD', stream = 'XLEN'}})[kind] or 'LLEN', key)
  local head = {{type(length) == 'number' and length or 0}}
  for n = 1, math.min(head[1], {HEAD_LENGTH}) do
    local data = (n == 1 or (messages_left > 0 and bytes_left > 0)) and message_at(key, n)
    if not data then break end
    messages_left, bytes_left = messages_left - 1, bytes_left - #data
    local is_long = #data > {FIRST_BYTES + LAST_BYTES}
    head[n + 1] = is_long and data:sub(1, {FIRST_BYTES}) .. data:sub(-{LAST_BYTES}) or data
  end
  heads[#heads + 1] = head
end
return heads
"""

# A list that is taken from the right; a sorted set; a list of ids into the hash KEY.msgs; or a
# stream, of which the entries after a given id are read, each as its id, a space and its value.
Kind = Literal["list", "sorted", "ids", "stream"]


def ask_for_heads(client: Any, kind: Kind, keys: Sequence[str], after: bytes = b"") -> Any:
    """The reply has, for each key, its length and then the two ends of its next messages."""
    return client.execute_command("EVAL", _HEADS, len(keys), *keys, kind, after, NEVER_DECODE=True)


def read_heads(client: Any, kind: Kind, keys: Sequence[str]) -> Iterator[tuple[int, list[bytes]]]:
    for start in range(0, len(keys), _KEYS_PER_CALL):
        for length, *head in ask_for_heads(client, kind, keys[start : start + _KEYS_PER_CALL]):
            yield length, head


def field(data: bytes, name: str, *, last: bool = False) -> Any:
    """Return a plain value of a dictionary in JSON or a pickle, which may be cut, or None.

    ``last`` is for a field that comes after the arguments, which may use the same name.
    """
    key, find = name.encode(), data.rfind if last else data.find
    with suppress(ValueError):
        if (at := find(b'"%s":' % key)) >= 0:
            text = data[at + len(key) + 3 :][:FIRST_BYTES].decode(errors="replace")
            return json.JSONDecoder().raw_decode(text.lstrip())[0]
        if (at := find(b"\x8c%c%s\x94" % (len(key), key))) >= 0:
            return next(pickled_values(data[at + len(key) + 3 :]), None)
    return None


def text_field(data: bytes, name: str) -> str | None:
    value = field(data, name)
    return value if isinstance(value, str) and value.strip() else None


def pickled_values(data: bytes) -> Iterator[Any]:
    """Yield the plain values of a pickle as far as it can be read. No object is built."""
    with suppress(ValueError):
        for operation, value, _ in pickletools.genops(data):
            if not operation.stack_before and operation.stack_after:
                yield None if "GET" in operation.name else value


class KeyScan:
    """Finds the keys that begin with a text, a bounded part of the database at each call."""

    def __init__(self) -> None:
        self._cursor = 0

    def advance(self, client: Any, prefix: str, suffix: str = "") -> Iterator[str]:
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*" + suffix
        for _ in range(_SCAN_STEPS):
            self._cursor, keys = client.scan(self._cursor, pattern, _SCAN_STEP_KEYS)
            yield from (key.decode(errors="replace") for key in keys)
            if not self._cursor:
                return


def address_of(client: Any) -> str:
    options = getattr(getattr(client, "connection_pool", None), "connection_kwargs", {})
    return " ".join(str(options.get(name)) for name in ("host", "port", "path", "db"))


def measure_on_own_loop(
    connect: Callable[[], Awaitable[Any]],
    measure: Callable[[Any, str], Awaitable[Waiting | None]],
    queues: list[str],
) -> dict[str, Waiting]:
    """Give ``measure`` a new client and each queue. It returns None for one it cannot tell.

    This reads an asyncio application's Redis from another thread, even while a job blocks its loop.
    """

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
