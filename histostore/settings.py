"""One set of settings for workers, scripts, command line and UI."""

import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from histostore import urls
from histostore.alerts import Alerts, parse_alerts
from histostore.names import check_name, is_number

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
    heap_sampling: float = 0.01
    flush_interval: float = 5.0
    sample_interval: float = 10.0
    retention: float = 8 * 3600.0
    trend_retention: float = 72 * 3600.0
    max_series: int = 5000
    error_messages: bool = False
    job_url: str | None = None
    alerts: Alerts = field(default_factory=Alerts)
    public_url: str | None = None
    release: str | None = None
    auth: str | None = field(default=None, repr=False)
    # The settings that the user set. A reader takes the others from the store, where it has them.
    explicit: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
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
        raise ValueError(f"{name} must be a positive duration such as 90s, 30m or 8h, not {shown}")
    return float(seconds)


def _duration_between(shortest: float, longest: float, limits: str) -> Callable[[Any, str], float]:
    def parse(value: object, name: str) -> float:
        seconds = parse_duration(value, name)
        if not shortest <= seconds <= longest:
            raise ValueError(f"{name} must be from {limits}, not {value!r}")
        return seconds

    return parse


def _parse_boolean(value: object, name: str) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "1", "yes", "on"):
        return True
    if text in ("false", "0", "no", "off"):
        return False
    raise ValueError(f"{name} must be true or false (or 1/0, yes/no, on/off), not {value!r}")


def _parse_share(value: object, name: str) -> float:
    text = str(value).strip().lower()
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = 0.0 if text in ("false", "no", "off") else math.nan
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must be a share from 0 to 1, such as 0.01 or 1%, not {value!r}")
    return share


def _parse_url(value: object, name: str) -> str:
    scheme, separator, rest = str(value).strip().partition("://")
    if not separator or scheme.lower() not in URL_SCHEMES:
        # The value is not shown: it may hold a password.
        schemes = ", ".join(f"{known}://" for known in URL_SCHEMES)
        raise ValueError(f"{name} must start with one of {schemes}")
    url = f"{scheme.lower()}://{rest}"
    try:
        urls.read_url(url)
    except urls.GarbledURL:
        pass  # explained at the first connection, without quoting it
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    return url


def _parse_client(value: Any, name: str) -> Any:
    if not hasattr(value, "pipeline") or type(value).__module__.startswith("redis.asyncio"):
        raise TypeError(f"{name} must be a synchronous redis-py client, not {type(value)}")
    if value.get_encoder().decode_responses:
        raise ValueError(
            f"{name} has decode_responses=True, but histograms are bytes; "
            "pass a client without that option, or pass url= instead"
        )
    return value


def _parse_namespace(value: object, name: str) -> str:
    text = check_name(value, name).strip()
    if len(text) > 100 or not text.isprintable() or re.search(r"[{} ]", text):
        raise ValueError(f"{name} must have at most 100 characters, and no spaces or braces")
    return text


def _parse_max_series(value: object, name: str) -> int:
    text = re.sub("[,_]", "", str(value).strip())
    if not re.fullmatch(r"\d{1,7}", text, re.ASCII) or not 16 <= int(text) <= 1_000_000:
        raise ValueError(f"{name} must be a whole number from 16 to 1,000,000, not {value!r:.40}")
    return int(text)


def _parse_job_url(value: object, name: str) -> str:
    text = re.sub("(?i)%7Bjob_id%7D", "{job_id}", str(value).strip())
    if not re.match("(?i)https?://|/", text) or "{job_id}" not in text:
        raise ValueError(
            f"{name} must be a URL with {{job_id}} in it, such as https://logs.example.org/?q={{job_id}}"
        )
    return text


def _parse_public_url(value: object, name: str) -> str:
    text = str(value).strip().rstrip("/")
    if not re.fullmatch(r"https?://[^\s@?#<>]+", text, re.IGNORECASE):
        # The value is not shown: it may hold a password.
        raise ValueError(f"{name} must be an http(s) URL with no user, query or fragment")
    return text


def _parse_auth(value: object, name: str) -> str:
    user, _, password = str(value).partition(":")
    if not user or not password:
        raise ValueError(f"{name} must be user:password")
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
    "flush_interval": _duration_between(0.01, 3600, "10ms to 1h"),
    "sample_interval": _duration_between(0.01, 3600, "10ms to 1h"),
    "retention": _duration_between(60, LONGEST_RETENTION_SECONDS, "1m to 90d"),
    "trend_retention": _duration_between(60, LONGEST_RETENTION_SECONDS, "1m to 90d"),
    "max_series": _parse_max_series,
    "error_messages": _parse_boolean,
    "job_url": _parse_job_url,
    "alerts": lambda value, name: parse_alerts(value, name, parse_duration),
    "public_url": _parse_public_url,
    "release": lambda value, name: check_name(value, name).strip(),
    "auth": _parse_auth,
}

VARIABLES = {name: f"HISTOSTORE_{name.upper()}" for name in _PARSERS if name != "client"}

_configured: Settings | None = None
# What a Django project's settings say. It stands between the arguments and the environment.
_project: dict[str, Any] = {}


def load(**overrides: object) -> Settings:
    """Read the project's settings, then the environment. An override that is not None wins."""
    for name in overrides.keys() - _PARSERS.keys():
        raise TypeError(f"unknown setting {name!r}; the settings are {', '.join(_PARSERS)}")
    values = _project | _parse_given(overrides)
    for name, own_variable in VARIABLES.items():
        if name in values or (name == "url" and "client" in values):
            continue
        for variable in (own_variable, *(["REDIS_URL"] if name == "url" else [])):
            if text := os.environ.get(variable, "").strip():
                values[name] = _PARSERS[name](text, variable)
                break
    values["explicit"] = frozenset(values)
    # A long retention carries the trend tier with it, unless that is set too.
    values.setdefault("trend_retention", max(Settings.trend_retention, values.get("retention", 0)))
    values.setdefault("retention", min(Settings.retention, values["trend_retention"]))
    if values["trend_retention"] < values["retention"]:
        raise ValueError("trend_retention must not be shorter than retention")
    return Settings(**values, overrides=overrides)


def set_project(variables: Mapping[str, object]) -> bool:
    """Take a project's settings, by variable name. Return whether they differ from the last."""
    global _project
    given = {name: variables.get(variable) for name, variable in VARIABLES.items()}
    earlier, _project = (
        _project,
        {
            name: _PARSERS[name](value, VARIABLES[name])
            for name, value in given.items()
            if value is not None and str(value).strip()
        },
    )
    if _configured is not None and _project != earlier:
        set_current(load(**_configured.overrides))
    return _project != earlier


def _parse_given(given: dict[str, object]) -> dict[str, Any]:
    if given.get("url") is not None and given.get("client") is not None:
        raise ValueError("pass url or client, not both")
    return {name: _PARSERS[name](value, name) for name, value in given.items() if value is not None}


def current() -> Settings:
    """Return what ``configure()`` set, or else what the environment says."""
    return _configured or load()


def set_current(settings: Settings | None) -> None:
    global _configured
    _configured = settings


def with_connection(
    url: str | None = None, client: Any = None, namespace: str | None = None
) -> Settings:
    """Return the current settings, pointed at another server or namespace."""
    if _configured is None:
        return load(url=url, client=client, namespace=namespace)
    changes = _parse_given({"url": url, "client": client, "namespace": namespace})
    if url is not None:
        changes["client"] = None
    return replace(_configured, **changes)
