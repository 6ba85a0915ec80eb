"""Reading the declared schedules. A damaged entry is left out."""

from collections.abc import Mapping
from contextlib import suppress

from histostore.storage.connection import Connection
from histostore.storage.replies import fields_in, numbers_in
from histostore.storage.schema.keys import Keys
from histostore.storage.schema.schedules import StoredSchedule


class ScheduleReader:
    def __init__(self, connection: Connection, namespace: str) -> None:
        self._fetch, self._key = connection.fetch, Keys(namespace).schedules

    def packed(self) -> Mapping[bytes, bytes]:
        """By name. Comparing these tells what has changed, at less cost than unpacking them."""
        return fields_in(*self._fetch([("HGETALL", self._key("declared"))]))

    def declared(self) -> dict[str, StoredSchedule]:
        found = filter(None, map(unpack, self.packed().values()))
        return {each.definition.name: each for each in found}

    def running_until(self) -> dict[str, int]:
        """By scheduler: the time up to which it counts as running."""
        return numbers_in(*self._fetch([("HGETALL", self._key("schedulers"))]))

    def running_schedulers(self, now: float) -> set[str]:
        return {scheduler for scheduler, until in self.running_until().items() if until >= now}


def unpack(packed: bytes | None) -> StoredSchedule | None:
    with suppress(TypeError, ValueError):
        return StoredSchedule.unpack(packed or b"")
    return None
