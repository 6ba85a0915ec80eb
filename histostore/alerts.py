"""The `alerts` setting, which changes the limits of problems and mutes them."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, get_args

from histostore.errors import QueryError
from histostore.names import check_name

# Worst first.
Kind = Literal[
    "store",
    "broker",
    "no_workers",
    "crashing",
    "stuck",
    "worker",
    "backlog",
    "failing",
    "missed",
    "stopped",
    "slow",
]
KINDS: tuple[Kind, ...] = get_args(Kind)

ParseDuration = Callable[[object, str], float]


def matches(pattern: str, name: str) -> bool:
    """Only ``*`` and ``?`` are special, since brackets are common in names."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def matches_pattern(pattern: str, kind: str, subject: str) -> bool:
    of_kind, _, of_subject = pattern.partition(":")
    return of_kind in ("*", kind) and matches(of_subject or "*", subject)


def parse_pattern(text: object) -> str:
    """Read a mute's ``KIND:SUBJECT``, ``KIND`` or ``*``, and spell it in one way."""
    kind, _, subject = (part.strip() for part in check_name(text, "the pattern").partition(":"))
    kind = kind if kind == "*" else _parse_kind(kind, f"the pattern {text!r}")
    return kind if subject in ("", "*") else f"{kind}:{subject}"


def _parse_kind(text: str, where: str) -> str:
    if (kind := text.lower().replace("-", "_")) not in KINDS:
        near = difflib.get_close_matches(kind, KINDS, 1)
        hint = f"did you mean {near[0]}?" if near else f"the kinds are {', '.join(KINDS)}"
        raise QueryError(f"{where} names no kind of problem; {hint}")
    return kind


class Rule(NamedTuple):
    """`limit` is seconds, a share for ``failing``, a count for ``crashing``, or infinite: off."""

    kind: str
    subject: str | None
    limit: float

    def matches(self, subject: str) -> bool:
        return self.subject is None or matches(self.subject, subject)


class Limit(NamedTuple):
    """One that was given for the subject `stands_alone`, without its kind's other conditions."""

    value: float
    stands_alone: bool = False


@dataclass(frozen=True)
class Alerts:
    rules: tuple[Rule, ...] = ()

    def limit(self, kind: Kind, subject: str, default: float = 0) -> Limit:
        """An exact name beats a pattern, a longer pattern a shorter, and any the whole kind."""
        found, best_rank = Limit(default), 0.0
        for rule in self.rules:
            is_exact = rule.subject == subject
            if rule.kind == kind and (is_exact or rule.matches(subject)):
                rank = math.inf if is_exact else len(rule.subject or "")
                if rank >= best_rank:
                    found, best_rank = Limit(rule.limit, rule.subject is not None), rank
        return found

    def unmatched(self, kinds: Collection[Kind], subjects: Collection[str]) -> Iterator[str]:
        """Describe each limit that watches nothing, as after a slip in a name."""
        for rule in self.rules:
            is_limit = rule.kind in kinds and rule.limit < math.inf
            if is_limit and rule.subject and not any(map(rule.matches, subjects)):
                near = difflib.get_close_matches(rule.subject, subjects, 1)
                hint = f"; did you mean {near[0]}?" if near else "."
                yield f"The alert {rule.kind}:{rule.subject} matches nothing that is recorded{hint}"


def parse_alerts(value: object, name: str, parse_duration: ParseDuration) -> Alerts:
    """Read ``stuck=10m, slow:reports.*=off``, or a mapping with the same keys."""
    if isinstance(value, Mapping):
        entries = [(str(key), limit) for key, limit in value.items()]
    elif value == "default":  # in place of those that a checker has left in the store
        entries = []
    elif isinstance(value, str):
        texts = filter(str.strip, re.split(r"[,;\n]", value))
        entries = [text.rpartition("=")[::2] if "=" in text else (text, "") for text in texts]
    else:
        raise TypeError(f"{name} must be text or a mapping, not {type(value).__name__}")
    return Alerts(tuple(_parse_rule(key, limit, name, parse_duration) for key, limit in entries))


def _parse_rule(key: str, limit: object, name: str, parse_duration: ParseDuration) -> Rule:
    where = f"{name} entry {f'{key.strip()}={limit}'.removesuffix('=')[:120]!r}"
    kind, colon, subject = (part.strip() for part in key.partition(":"))
    kind = _parse_kind(kind, where)
    text = str(limit).strip().lower()
    if not text or (colon and not subject) or re.search(r"=\S+\s", key):
        raise QueryError(f"{where} must be KIND=LIMIT or KIND:SUBJECT=LIMIT, with commas between")
    if text in ("off", "false", "no", "none"):
        number = math.inf
    elif kind == "crashing":
        if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
            raise QueryError(f"{where} must be a number of workers, such as 5, or off")
        number = int(text)
    elif kind == "failing":
        share = re.fullmatch(r"([0-9]*\.?[0-9]+) *(%?)", text)
        number = float(share[1]) / (100 if share[2] else 1) if share else math.nan
        if not 0 < number <= 1:
            raise QueryError(f"{where} must be a share of runs, such as 20%, or off")
    elif re.fullmatch(r"[0-9.]+", text):
        # People mean a number of jobs or a factor by it as often as seconds.
        raise QueryError(f"{where} has no unit; it takes a duration, such as {text}s or {text}m")
    else:
        number = parse_duration(limit, where)
    return Rule(kind, subject or None, number)
