"""Moving a batch from its host's clock to Redis's."""

from histostore.storage.schema.job_tables import (
    RANK_BYTES,
    WORKER_NAMES,
    SlowRun,
    pack_instant,
    rank_of,
)
from histostore.storage.schema.lines import FAILED_RUNS
from histostore.storage.schema.live import DEPTH_BITS, LEVELS
from histostore.storage.schema.tables import SLOWEST
from histostore.storage.write.batches import Batch, Row


def shifted(batch: Batch, minutes: int) -> Batch:
    """Whole minutes keep each row in one piece."""
    if not minutes:
        return batch
    seconds = 60 * minutes
    # A name is sent once in each of the host's hours, and such an hour may touch two of Redis's.
    again = [e._replace(at=e.at + 3600) for e in batch.events if e.stream is WORKER_NAMES]
    # Nothing is moved to before 1970, which cannot be stored.
    events = [e._replace(at=max(e.at + seconds, 0)) for e in batch.events + again]
    return Batch([_shifted_row(row, max(seconds, -row.at)) for row in batch.rows], events)


def _shifted_row(row: Row, seconds: int) -> Row:
    table, values, at = row.table, row.values.copy(), row.at + seconds
    for position, field in enumerate(table.fields):
        if field.edge and position in values:
            later = (at % field.span_seconds - row.at % field.span_seconds) * field.units_per_second
            values[position] += later if field.edge == "start" else -later
    for position, attachment in enumerate(table.attachments, len(table.fields)):
        if (text := values.get(position)) is None:
            continue
        if attachment is SLOWEST:
            run = SlowRun.unpack(bytes.fromhex(text), row.at)
            values[position] = run._replace(at=run.at + seconds).pack()
        elif attachment.kept_by != "step":  # its rank is an instant
            instant = rank_of(bytes.fromhex(text)) / 1000 + seconds
            values[position] = pack_instant(instant) + text[2 * RANK_BYTES :]
    if table is FAILED_RUNS:
        values[1] = [[at_ms + 1000 * seconds, *facts] for at_ms, *facts in values[1]]
    if table is LEVELS:
        values[0] = (values[0] + (seconds << DEPTH_BITS)) % (3600 << DEPTH_BITS)
    return Row(table, row.names, at, values)
