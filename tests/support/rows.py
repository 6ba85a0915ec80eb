"""The rows that a worker would make of some runs, for those who drive a Writer themselves."""

from histostore.journal import errors, records, rows
from histostore.storage.write.batches import Row


def rows_of(runs, queue="default"):
    """Each run is its class, seconds, outcome and end. It waited a second."""
    numbers, chunk = {}, []
    for name, seconds, outcome, at in runs:
        failure = None if outcome == "success" else errors.describe(None, name)
        details = records.details_of(1.0, "id", error=failure)
        number = numbers.setdefault(name, len(numbers) + 1)
        chunk.append(records.pack(number, outcome, 0, seconds, at, details))
    names = {number: (name, queue, None) for name, number in numbers.items()}
    return [each for each in rows.summarise(chunk, names, "worker") if isinstance(each, Row)]
