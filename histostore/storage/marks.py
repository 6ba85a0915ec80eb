"""Writing deploy marks."""

from histostore.storage.connection import Connection
from histostore.storage.keys import Keys
from histostore.storage.scripts import script

MARK_RETENTION_SECONDS = 90 * 86_400
RELEASE_MEMORY_SECONDS = 600


def add_mark(connection: Connection, keys: Keys, label: str, at: float) -> bool:
    """Mark a deploy. False means that the label already had a mark within a minute."""
    return _run(connection, [keys.deploys], label, at)


def report_release(
    connection: Connection, keys: Keys, label: str, at: float, *, may_mark: bool
) -> bool:
    """Say that a worker runs this release, and mark it if none has said so lately."""
    both = [keys.deploys, keys.release(label)]
    return _run(connection, both, label, at, RELEASE_MEMORY_SECONDS, int(may_mark))


def _run(connection: Connection, keys: list[str], label: str, at: float, *more: int) -> bool:
    arguments = (f"{at:.3f}", label, MARK_RETENTION_SECONDS, *more)
    with connection.explaining_errors():
        return bool(connection.client.eval(script("mark").source, len(keys), *keys, *arguments))
