"""What a check returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal
from urllib.parse import urlencode

from histostore.alerts import Kind
from histostore.query.formats import between, counted
from histostore.query.incidents import Ending, Evidence
from histostore.query.results import Document, instant

# The subject of one problem that stands for most classes.
MANY = "(many)"

CLASS_KINDS = ("stuck", "failing", "stopped", "slow", "expected", "duplicate")
_LIVE_KINDS = ("store", "broker", "no_workers", "backlog", "stuck", "worker")

NoticeKind = Literal["expected", "renamed", "duplicate"]


@dataclass(frozen=True, kw_only=True)
class Problem(Document):
    """A notice has the same fields, and may also be of a kind that is never a problem."""

    kind: Kind | NoticeKind
    subject: str
    since: datetime
    text: str
    queues: tuple[str, ...] = ()
    evidence: Evidence = field(default_factory=Evidence)
    muted_until: datetime | None = None
    # The problems that also hold, and are not listed because this one is their cause.
    _explains: tuple["Problem", ...] = field(default=(), repr=False)

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.subject}"

    @property
    def path(self) -> str:
        """The page that explains it, relative to the UI's root."""
        if self.kind == "missed":
            return "schedules"
        if self.kind == "crashing":
            return "fleet"
        if self.kind in _LIVE_KINDS or self.subject == MANY:
            return "now"
        return "job?" + urlencode({"job_class": self.subject})


def problem(kind: Kind | NoticeKind, subject: str, since: float, text: str, **more: Any) -> Problem:
    text = f"{subject}: {text}"
    return Problem(kind=kind, subject=subject, since=instant(int(since)), text=text, **more)


@dataclass(frozen=True, kw_only=True)
class Mute(Document):
    pattern: str
    until: datetime
    reason: str | None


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
    checked: Checked = Checked(classes=0, queues=0, workers=0)
    has_recent_data: bool = False
    last_run_at: datetime | None = None
    notices: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()
    mutes: tuple[Mute, ...] = ()
    # The keys of problems that are not over: they are notices now, or their classes went quiet.
    _unsure: frozenset[str] = field(default=frozenset(), repr=False)
    # Endings.of, or None where nothing can be told.
    _ending: Callable[..., Ending | None] | None = field(default=None, repr=False, compare=False)
    _blind_because: str | None = field(default=None, repr=False)

    @property
    def text(self) -> str:
        """One sentence for a report with no problem."""
        if not self.has_recent_data:
            if self._blind_because:
                return self._blind_because
            ago = self.last_run_at and between(self.last_run_at, self.at)
            runs = f"the last run ended {ago} ago" if ago else "no run is recorded"
            return f"No recent data: no worker is reporting, and {runs}."
        classes = counted(self.checked.classes, "class", "classes")
        workers = counted(self.checked.workers, "live worker")
        return f"No problems in {classes}, {counted(self.checked.queues, 'queue')} and {workers}."
