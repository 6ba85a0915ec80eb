"""Where a class's time goes, and its latest failures."""

import json
import zlib
from typing import Any, NamedTuple

from histostore.settings import Settings
from histostore.storage.schema.job_tables import RANK_BYTES
from histostore.storage.schema.tables import JOBS, Attachment, SparseRow
from histostore.storage.schema.tallies import MergedTable, TallyTable

MAX_FAILED_RUNS = 100

# By the name of a SampledPlace: samples, and the milliseconds that they stand for.
PLACES = TallyTable("jp", "places", amounts=2, ranked=1, step_seconds=600)


class SampledPlace(NamedTuple):
    """What is unknown is "". `checksum` is of the text of both lines, wherever they move."""

    file: str = ""
    line: str = ""
    function: str = ""
    via_file: str = ""
    via_line: str = ""
    via_function: str = ""
    inside: str = ""
    checksum: str = ""

    @property
    def name(self) -> str:
        return "\n".join(each.replace("\n", " ") for each in self)

    @classmethod
    def parse(cls, name: str) -> "SampledPlace | None":
        parts = name.split("\n")
        return cls(*parts) if len(parts) == len(cls._fields) else None


class FailedRun(NamedTuple):
    """A failure or a retry. What is unknown is ""."""

    at_ms: int
    microseconds: int
    outcome: str
    job_id: str
    worker: str
    error_type: str
    tenant: str


_TYPES = [*FailedRun.__annotations__.values()]


class _FailedRuns(MergedTable):
    """A row's last value, and the stored one, are lists of FailedRun's fields, oldest first."""

    def merge(self, row: SparseRow, more: SparseRow) -> None:
        row[1] = sorted(row[1] + more[1])[-MAX_FAILED_RUNS:]

    def is_addition(self, value: object) -> bool:
        return type(value) is list and all([*map(type, run)] == _TYPES for run in value)

    def successors(
        self, held: list[object], additions: list[tuple[int, Any]], now: float, settings: Settings
    ) -> dict[int, object]:
        runs = [*(self.unpack(held[0]) or ()), *(run for _, own in additions for run in own)]
        return {0: sorted(runs)[-MAX_FAILED_RUNS:]}

    def unpack(self, value: Any, holding: str = "") -> list[list[Any]] | None:
        """Return None for a value that is lost or damaged, and no runs if none has that text."""
        try:
            text = zlib.decompress(value[RANK_BYTES:]).decode()
            runs = json.loads(text) if json.dumps(holding)[1:-1] in text else []
            return runs if self.is_addition(runs) else None
        except (zlib.error, TypeError, ValueError):
            return None


FAILED_RUNS = _FailedRuns(
    "jr", JOBS.names, (), (), attachments=(Attachment("runs", "failed", "series"),), parent=JOBS
)
