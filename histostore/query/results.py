"""What queries return: frozen dataclasses whose attributes are the keys of the JSON documents."""

from dataclasses import InitVar, dataclass, fields, is_dataclass
from datetime import datetime, timezone
from functools import cache
from typing import Any, TypeVar

D = TypeVar("D", bound="Document")

COST_FIGURES = ("mean_cpu_seconds", "cpu_share", "peak_memory_bytes", "heap_growth_bytes")


def instant(epoch_seconds: float) -> datetime:
    return datetime.fromtimestamp(epoch_seconds, timezone.utc)


def optional_instant(epoch_seconds: float | None) -> datetime | None:
    return None if epoch_seconds is None else instant(epoch_seconds)


def iso(moment: datetime) -> str:
    # "Z" survives being pasted into a query string, where "+00:00" turns into a space.
    return moment.astimezone(timezone.utc).isoformat().replace("+00:00", "Z")


@dataclass(frozen=True, kw_only=True)
class Document:
    """A result, or a part of one. Its JSON has the public attributes that the instance holds.

    orjson and cattrs are imported late, since a worker's image does without them.
    """

    def to_json(self) -> bytes:
        import orjson

        options = orjson.OPT_UTC_Z | orjson.OPT_SERIALIZE_NUMPY
        try:
            return orjson.dumps(self, float, options)
        except orjson.JSONEncodeError:
            return orjson.dumps(_in_unicode(self), float, options)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON document: dicts, lists, numbers, and instants as ISO 8601 in UTC."""
        import orjson

        return dict(orjson.loads(self.to_json()))

    def _leave_out(self, *names: str) -> None:
        """Keep those that are None out of the JSON. The attributes still give their default."""
        for name in names:
            if getattr(self, name) is None:
                vars(self).pop(name, None)


def _in_unicode(value: Any) -> Any:
    """Replace the lone surrogates by which Python spells a path or host that is not UTF-8."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if is_dataclass(value):
        value = {name: each for name, each in vars(value).items() if not name.startswith("_")}
    if isinstance(value, dict):
        return {_in_unicode(name): _in_unicode(each) for name, each in value.items()}
    return [*map(_in_unicode, value)] if isinstance(value, tuple | list) else value


def from_dict(kind: type[D], document: object) -> D:
    """Undo `to_dict`. Raise ValueError for what that did not make."""
    try:
        made: D = _converter().structure(document, kind)
    except Exception as error:  # cattrs raises groups, which Python 3.10 has no name for
        raise ValueError(f"not a {kind.__name__}") from error
    return made


@cache
def _converter() -> Any:
    import cattrs

    def summary(document: dict[str, Any], _: type) -> Summary:
        names = {each.name for each in fields(Summary)}
        figures = {name: document[name] for name in document.keys() & names}
        return Summary(**figures, _insights="cpu_share" in document)

    converter = cattrs.Converter()
    converter.register_structure_hook(Summary, summary)
    converter.register_structure_hook(
        datetime, lambda text, _: datetime.fromisoformat(text.replace("Z", "+00:00"))
    )
    return converter


def make(kind: type[D], values: dict[str, Any], **more: Any) -> D:
    """For reports of many rows: a frozen class's own constructor takes four times as long."""
    document = object.__new__(kind)
    object.__setattr__(document, "__dict__", more | values if more else values)
    return document


@dataclass(frozen=True, kw_only=True)
class Report(Document):
    """A query's result: the window that it covers, and whatever makes it incomplete.

    `notes` say how the window differs from the period that was asked for. `kept_since` is set if
    the store has no whole record of the time before it.
    """

    start: datetime
    end: datetime
    step_seconds: int
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    kept_since: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class Summary(Document):
    """The figures of a set of runs. One that was not measured is None."""

    executions: int = 0
    successes: int = 0
    failures: int = 0
    retries: int = 0
    expected_failures: int = 0
    expected_retries: int = 0
    logged_errors: int = 0
    skipped: int | None = None
    busy_seconds: float = 0.0
    total_seconds: float = 0.0
    failed_seconds: float | None = 0.0
    nested_seconds: float = 0.0
    mean_seconds: float | None = None
    max_seconds: float | None = None
    p50_seconds: float | None = None
    p95_seconds: float | None = None
    p99_seconds: float | None = None
    mean_wait_seconds: float | None = None
    mean_cpu_seconds: float | None = None
    cpu_share: float | None = None
    peak_memory_bytes: int | None = None
    heap_growth_bytes: int | None = None
    failure_rate: float | None = None  # failures and retries as a share of executions
    # No field, so that it is no column of a data frame.
    _insights: InitVar[bool] = False

    def __post_init__(self, _insights: bool) -> None:
        rate = (self.failures + self.retries) / self.executions if self.executions else None
        vars(self).update(failure_rate=rate, _insights=_insights)
        self._leave_out(*COST_FIGURES * (not _insights))


@dataclass(frozen=True, kw_only=True)
class JobSummary(Summary):
    job_class: str


@dataclass(frozen=True, kw_only=True)
class QueueSummary(Summary):
    queue: str
    p50_wait_seconds: float | None = None
    p95_wait_seconds: float | None = None
    max_wait_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Step(Summary):
    at: datetime


@dataclass(frozen=True, kw_only=True)
class JobStep(Step):
    histogram: tuple[int, ...]
    fine_histogram: tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Run(Document):
    """One run. Of a success without an id, only the time and the step are known."""

    job_id: str | None
    seconds: float
    outcome: str
    at: datetime
    worker: str | None
    tenant: str | None = None


@dataclass(frozen=True, kw_only=True)
class Deploy(Document):
    at: datetime
    label: str


@dataclass(frozen=True, kw_only=True)
class JobsReport(Report):
    jobs: tuple[JobSummary, ...]


@dataclass(frozen=True, kw_only=True)
class QueuesReport(Report):
    queues: tuple[QueueSummary, ...]


@dataclass(frozen=True, kw_only=True)
class JobReport(JobSummary, Report):
    queue: str | None
    queues: tuple[str, ...]
    bucket_edges_seconds: tuple[float, ...]
    histogram: tuple[int, ...]
    fine_bucket_edges_seconds: tuple[float, ...]
    fine_histogram: tuple[int, ...] | None
    series: tuple[JobStep, ...]
    slowest: tuple[Run, ...]
    last_success_at: datetime | None
    last_failure_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class SeriesReport(Report):
    series: tuple[Step, ...]


@dataclass(frozen=True, kw_only=True)
class DeploysReport(Report):
    deploys: tuple[Deploy, ...]


@dataclass(frozen=True, kw_only=True)
class ContentsReport(Report):
    """What the store holds. The instants are those of the latest writes, whatever the window."""

    insights: bool
    retention_seconds: float
    trend_retention_seconds: float
    history_retention_seconds: float
    queues: tuple[str, ...]
    last_run_at: datetime | None
    last_sample_at: datetime | None
