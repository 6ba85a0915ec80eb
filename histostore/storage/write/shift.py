"""Moving a batch from its host's clock to Redis's."""

from histostore.storage.schema.job_tables import RANK_BYTES, SlowRun, pack_instant, rank_of
from histostore.storage.schema.lines import FAILED_RUNS
from histostore.storage.schema.tables import SLOWEST
from histostore.storage.write.batches import Batch, Row


def shifted(batch: Batch, minutes: int) -> Batch:
    """Whole minutes keep each row in one piece."""
    if not minutes:
        return batch
    events = [event._replace(at=event.at + 60 * minutes) for event in batch.events]
    return Batch([_shifted_row(row, 60 * minutes) for row in batch.rows], events)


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
    return Row(table, row.names, at, values)
