"""One set of settings for workers, scripts, command line and UI."""

import logging
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import pairwise
from typing import Any

from histostore import urls
from histostore.alerts import Alerts, parse_alerts
from histostore.errors import QueryError
from histostore.names import check_name, is_number

log = logging.getLogger("histostore")

URL_SCHEMES = ("redis", "rediss", "unix", "redis+cluster", "rediss+cluster", "redis+sentinel")

_SECONDS_PER_UNIT = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_DURATION_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *([a-z]*) *", re.ASCII)
_LONGEST_DURATION_TEXT = 40
LONGEST_RETENTION_SECONDS = 90 * 86_400


@dataclass(frozen=True)
class Settings:
    """Checked settings. Durations are seconds."""

    url: str = field(default="redis://localhost:6379/0", repr=False)
    client: Any = field(default=None, repr=False)
    enabled: bool = True
    namespace: str = "histostore"
    insights: bool = False
    live: bool = True
    skip_first_job: bool = True
    heap_sampling: float = 0.005
    profile_rate: float = 5.0
    flush_interval: float = 5.0
    sample_interval: float = 10.0
    retention: float = 8 * 3600.0
    trend_retention: float = 72 * 3600.0
    history_retention: float = 15 * 86_400.0
    max_series: int = 5000
    expected_errors: tuple[str, ...] = ()
    error_messages: bool = False
    job_url: str | None = None
    alerts: Alerts = field(default_factory=Alerts)
    public_url: str | None = None
    release: str | None = None
    auth: str | None = field(default=None, repr=False)
    # The settings that the user set. A reader takes the others from the store, where it has them.
    explicit: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    # What is wrong with each variable that was set and could not be read, by its setting's name.
    mistakes: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    # The arguments that these were loaded with.
    overrides: Mapping[str, object] = field(default_factory=dict, repr=False, compare=False)

    @property
    def address(self) -> str:
        """Where the data goes, without credentials or options."""
        if self.client is not None:
            return f"the given {type(self.client).__name__} client"
        scheme, _, rest = self.url.partition("://")
        # A password may hold a raw "?" or "@", and an option may hold a password.
        rest = re.split(r"[?&]\w*password=", rest)[0]
        return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


def parse_duration(value: Any, name: str) -> float:
    """Read a positive duration such as ``90``, ``90s``, ``8H`` or ``1h 30m``, in seconds."""
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif is_number(value):
        seconds = value if isinstance(value, int) else float(value)
    elif isinstance(value, str) and len(value) <= _LONGEST_DURATION_TEXT:
        if re.fullmatch(r"\s*[1-3] *M\s*", value):
            raise QueryError(f"{name} {_months_or_minutes(value)}")
        text = value.strip().lower()
        parts = _DURATION_PART.findall(text)
        bare_unit = "s" if len(parts) == 1 else ""
        if not _DURATION_PART.sub("", text):
            seconds = sum(
                float(number) * _SECONDS_PER_UNIT.get(unit or bare_unit, math.nan)
                for number, unit in parts
            )
    if not 0 < seconds < sys.float_info.max:
        shown = repr(value)[:_LONGEST_DURATION_TEXT]
        raise QueryError(f"{name} must be a positive duration such as 90s, 30m or 8h, not {shown}")
    return float(seconds)


def _months_or_minutes(text: str) -> str:
    return f"is {text.strip()}, which may mean months or minutes; write d for days, m for minutes"


def _parse_interval(value: object, name: str) -> float:
    seconds = parse_duration(value, name)
    if not 0.01 <= seconds <= 3600:
        raise QueryError(f"{name} must be from 10ms to 1h, not {value!r}")
    return seconds


def _parse_retention(value: object, name: str) -> float:
    seconds = parse_duration(value, name)
    # Text that would expire everything within the hour is taken only with a unit beyond doubt.
    if isinstance(value, str) and seconds < 3600:
        if not (unit := (text := value.strip()).lstrip("0123456789. ")):
            raise QueryError(f"{name} has no unit; write {text}h for hours, or {text}s for seconds")
        if unit == "M":
            raise QueryError(f"{name} {_months_or_minutes(text)}")
    if not 60 <= seconds <= LONGEST_RETENTION_SECONDS:
        raise QueryError(f"{name} must be from 1m to 90d, not {value!r}")
    return seconds


def _parse_patterns(value: object, name: str) -> tuple[str, ...]:
    patterns = re.split(r"[,;\s]+", value) if isinstance(value, str) else value
    if not isinstance(patterns, list | tuple | set | frozenset) or not all(
        isinstance(each, str) and re.fullmatch(r"[\w.*?<>]*", each) for each in patterns
    ):
        raise QueryError(f"{name} must list names of exceptions, such as Timeout, shop.errors.*")
    return tuple(filter(None, patterns))


def _parse_boolean(value: object, name: str) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "1", "yes", "on"):
        return True
    if text in ("false", "0", "no", "off"):
        return False
    raise QueryError(f"{name} must be true or false (or 1/0, yes/no, on/off), not {value!r}")


def _number_or_off(value: object) -> float:
    text = str(value).strip().lower()
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return 0.0 if text in ("false", "no", "off") else math.nan


def _parse_share(value: object, name: str) -> float:
    if not 0 <= (share := _number_or_off(value)) <= 1:
        raise QueryError(f"{name} must be a share from 0 to 1, such as 0.01 or 1%, not {value!r}")
    return share


def _parse_rate(value: object, name: str) -> float:
    if "%" in str(value) or not ((rate := _number_or_off(value)) == 0 or 0.01 <= rate <= 200):
        raise QueryError(f"{name} must be 0, or 0.01 to 200 samples a second, not {value!r:.40}")
    return rate


def _parse_url(value: object, name: str) -> str:
    scheme, separator, rest = str(value).strip().partition("://")
    if not separator or scheme.lower() not in URL_SCHEMES:
        # The value is not shown: it may hold a password.
        schemes = ", ".join(f"{known}://" for known in URL_SCHEMES)
        raise QueryError(f"{name} must start with one of {schemes}")
    url = f"{scheme.lower()}://{rest}"
    try:
        urls.read_url(url)
    except urls.GarbledURL:
        pass  # explained at the first connection, without quoting it
    except ValueError as error:
        raise QueryError(f"{name} {error}") from None
    return url


def _parse_client(value: Any, name: str) -> Any:
    if not hasattr(value, "pipeline") or type(value).__module__.startswith("redis.asyncio"):
        raise TypeError(f"{name} must be a synchronous redis-py client, not {type(value)}")
    if value.get_encoder().decode_responses:
        raise QueryError(
            f"{name} has decode_responses=True, but histograms are bytes; "
            "pass a client without that option, or pass url= instead"
        )
    return value


def _parse_namespace(value: object, name: str) -> str:
    text = check_name(value, name).strip()
    if len(text) > 100 or not text.isprintable() or re.search(r"[{} ]", text):
        raise QueryError(f"{name} must have at most 100 characters, and no spaces or braces")
    return text


def _parse_max_series(value: object, name: str) -> int:
    text = re.sub("[,_]", "", str(value).strip())
    if not re.fullmatch(r"\d{1,7}", text, re.ASCII) or not 16 <= int(text) <= 1_000_000:
        raise QueryError(f"{name} must be a whole number from 16 to 1,000,000, not {value!r:.40}")
    return int(text)


def _parse_job_url(value: object, name: str) -> str:
    text = re.sub("(?i)%7Bjob_id%7D", "{job_id}", str(value).strip())
    if not re.match("(?i)https?://|/", text) or "{job_id}" not in text:
        raise QueryError(
            f"{name} must be a URL with {{job_id}} in it, such as https://logs.example.org/?q={{job_id}}"
        )
    return text


def _parse_public_url(value: object, name: str) -> str:
    text = str(value).strip().rstrip("/")
    if not re.fullmatch(r"https?://[^\s@?#<>]+", text, re.IGNORECASE):
        # The value is not shown: it may hold a password.
        raise QueryError(f"{name} must be an http(s) URL with no user, query or fragment")
    return text


def _parse_auth(value: object, name: str) -> str:
    user, _, password = str(value).partition(":")
    if not user or not password:
        raise QueryError(f"{name} must be user:password")
    return str(value)


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "url": _parse_url,
    "client": _parse_client,
    "enabled": _parse_boolean,
    "namespace": _parse_namespace,
    "insights": _parse_boolean,
    "live": _parse_boolean,
    "skip_first_job": _parse_boolean,
    "heap_sampling": _parse_share,
    "profile_rate": _parse_rate,
    "flush_interval": _parse_interval,
    "sample_interval": _parse_interval,
    "retention": _parse_retention,
    "trend_retention": _parse_retention,
    "history_retention": _parse_retention,
    "max_series": _parse_max_series,
    "expected_errors": _parse_patterns,
    "error_messages": _parse_boolean,
    "job_url": _parse_job_url,
    "alerts": lambda value, name: parse_alerts(value, name, parse_duration),
    "public_url": _parse_public_url,
    "release": lambda value, name: check_name(value, name).strip(),
    "auth": _parse_auth,
}

VARIABLES = {name: f"HISTOSTORE_{name.upper()}" for name in _PARSERS if name != "client"}

# Each is at least as long as the one before it.
_RETENTIONS = ("retention", "trend_retention", "history_retention")
_READERS_ONLY = {"job_url", "alerts", "public_url", "auth"}
# With a mistake in one of these, the default would send runs to the wrong place.
_DESTINATION = ("url", "namespace")

_configured: Settings | None = None
# What a Django project's settings say. It stands between the arguments and the environment.
_project: dict[str, object] = {}


def load(**overrides: object) -> Settings:
    """Read the project's settings, then the environment. An override that is not None wins.

    A bad override raises. A bad variable is left among the `mistakes`, since whether it matters
    depends on who asks: see `for_worker` and `for_reader`.
    """
    for name in overrides.keys() - _PARSERS.keys():
        raise TypeError(f"unknown setting {name!r:.60}; the settings are {', '.join(_PARSERS)}")
    values, mistakes = _parse_given(overrides), {}
    for name in VARIABLES:
        is_given = name in values or (name == "url" and "client" in values)
        if not is_given and (found := _variable(name)):
            try:
                values[name] = _parse(name, *found)
            except (QueryError, TypeError) as error:
                mistakes[name] = str(error)
    stated = [name for name in _RETENTIONS if name in values]
    for shorter, longer in pairwise(stated):
        if values[longer] < values[shorter]:
            message = f"{longer} must not be shorter than {shorter}"
            if all(overrides.get(name) is not None for name in (shorter, longer)):
                raise QueryError(message)
            mistakes[longer], values[longer] = message, values[shorter]
    explicit = frozenset(values)
    _complete_retentions(values)
    return Settings(**values, explicit=explicit, mistakes=mistakes, overrides=overrides)


def _variable(name: str) -> tuple[object, str] | None:
    """Return the value that the project or the environment has for a setting, and its variable."""
    own = VARIABLES[name]
    found = [(_project.get(own), own), (os.environ.get(own), own)]
    if name == "url":
        found.append((os.environ.get("REDIS_URL"), "REDIS_URL"))
    for value, variable in found:
        if value is not None and (text := str(value).strip()):
            return text if isinstance(value, str) or is_number(value) else value, variable
    return None


def _parse(name: str, value: object, label: str) -> Any:
    is_quoted = isinstance(value, str) and re.fullmatch(r"""\s*(["']).*\1\s*""", value)
    if is_quoted and name != "release":
        raise QueryError(f"{label} is wrapped in quotes, as some env files leave them; remove them")
    return _PARSERS[name](value, label)


def _parse_given(given: Mapping[str, object]) -> dict[str, Any]:
    if given.get("url") is not None and given.get("client") is not None:
        raise QueryError("pass url or client, not both")
    return {name: _parse(name, value, name) for name, value in given.items() if value is not None}


def _complete_retentions(values: dict[str, Any]) -> None:
    """Move the retentions that are not set as far as those that are set require."""
    if "trend_retention" in values:
        values.setdefault("history_retention", values["trend_retention"])
    shortest = values.get("retention", 0)
    history = values.setdefault("history_retention", max(Settings.history_retention, shortest))
    trend = values.setdefault(
        "trend_retention", min(max(Settings.trend_retention, shortest), history)
    )
    values.setdefault("retention", min(Settings.retention, trend))


def set_project(variables: Mapping[str, object]) -> bool:
    """Take a project's settings, by variable name. Return whether they differ from the last."""
    global _project
    earlier = _project
    _project = {name: each for name, each in variables.items() if each is not None}
    if _configured is not None and _project != earlier:
        set_current(load(**_configured.overrides))
    return _project != earlier


def current() -> Settings:
    """Return what ``configure()`` set, or else what the environment says."""
    return _configured or load()


def set_current(settings: Settings | None) -> None:
    global _configured
    _configured = settings


def for_worker() -> Settings:
    """Return the settings to record with. A mistake is logged, since it must not fail a job."""
    own = current()
    for name, mistake in own.mistakes.items():
        if name in _DESTINATION:
            log.error("histostore records nothing: %s", mistake)
        elif name not in _READERS_ONLY:
            log.error("histostore ignores a setting: %s", mistake)
    is_lost = any(name in own.mistakes for name in _DESTINATION)
    return replace(own, enabled=own.enabled and not is_lost, mistakes={})


def for_writer(url: str | None = None, namespace: str | None = None) -> Settings:
    """Return the settings of a call or command that writes. It refuses a bad URL or namespace."""
    return _checked(_DESTINATION, url=url, namespace=namespace)


def for_reader(
    url: str | None = None, client: Any = None, namespace: str | None = None
) -> Settings:
    """Return the current settings, pointed at another server or namespace. Any mistake raises."""
    return _checked(VARIABLES, url=url, client=client, namespace=namespace)


def _checked(names: Collection[str], **destination: object) -> Settings:
    changes = _parse_given(destination)
    if "url" in changes:
        changes["client"] = None
    own = current()
    replaced = {"url" if name == "client" else name for name in changes}
    mistakes = {name: text for name, text in own.mistakes.items() if name not in replaced}
    for name in mistakes.keys() & names:
        raise QueryError(mistakes[name])
    return replace(own, **changes, mistakes=mistakes)
