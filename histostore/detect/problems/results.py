"""What a check returns."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal
from urllib.parse import urlencode

from histostore.alerts import Kind
from histostore.query.formats import span
from histostore.query.results import Document, instant

# The subject of one problem that stands for most classes.
MANY = "(many)"

NoticeKind = Literal["expected", "renamed"]


@dataclass(frozen=True, kw_only=True)
class Problem(Document):
    """A notice has the same fields, and may also be of a kind that is never a problem."""

    kind: Kind | NoticeKind
    subject: str
    since: datetime
    text: str

    @property
    def path(self) -> str:
        """The page that explains it, relative to the UI's root."""
        if self.kind == "missed":
            return "schedules"
        if self.kind == "crashing":
            return "fleet"
        if self.kind in ("no_workers", "backlog", "stuck") or self.subject == MANY:
            return "now"
        return "job?" + urlencode({"job_class": self.subject})


def problem(kind: Kind | NoticeKind, subject: str, since: float, text: str) -> Problem:
    return Problem(kind=kind, subject=subject, since=instant(int(since)), text=f"{subject}: {text}")


@dataclass(frozen=True, kw_only=True)
class Checked(Document):
    """How many classes, queues and live workers were looked at."""

    classes: int
    queues: int
    workers: int


@dataclass(frozen=True, kw_only=True)
class ProblemsReport(Document):
    """Worst first. Without `has_recent_data`, an empty list does not mean that all is well."""

    at: datetime
    problems: tuple[Problem, ...]
    checked: Checked
    has_recent_data: bool
    last_run_at: datetime | None
    notices: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()
    # The kind and subject of problems that still hold, but that a listed one explains.
    _explained: frozenset[tuple[str, str]] = field(default=frozenset(), repr=False)
    # Those that held when their classes last ran, too long ago to say that they still do.
    _unsure: frozenset[tuple[str, str]] = field(default=frozenset(), repr=False)

    @property
    def text(self) -> str:
        """One sentence for a report with no problem."""
        if not self.has_recent_data:
            last = self.last_run_at and (self.at - self.last_run_at).total_seconds()
            runs = f"the last run ended {span(last)} ago" if last else "no run is recorded"
            return f"No recent data: no worker is reporting, and {runs}."
        parts = (
            counted(self.checked.classes, "class", "classes"),
            counted(self.checked.queues, "queue"),
            counted(self.checked.workers, "live worker"),
        )
        return f"No problems in {parts[0]}, {parts[1]} and {parts[2]}."


def counted(number: int, singular: str, many: str | None = None) -> str:
    return f"{number:,} {singular if number == 1 else many or singular + 's'}"
