"""Where messages go. A URL may hold secrets, so it is named only by its place and scheme."""

from __future__ import annotations

import base64
import http.client
import json
import logging
import re
import sys
import urllib.request
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar
from urllib.parse import unquote, urlsplit

from histostore.alerting.messages import Message, body_of, link_to, plain, title_of
from histostore.errors import QueryError
from histostore.settings import Settings

T = TypeVar("T")

_TIMEOUT_SECONDS = 30
# By Apprise's module: the options that open a page under a key, and those that close it.
_PAGING = {
    "pagerduty": ("action=trigger&dedup={}", "action=resolve&dedup={}"),
    "splunk": ("action=critical&entity_id={}", "action=recovery&entity_id={}"),
    "opsgenie": ("action=new&alias={}", None),
    "jira": ("action=new&alias={}", None),
}
_OLDEST_APPRISE = (2, 4)
_KINDS = {"Recovered": "success", "Closed": "warning"}
# Apprise sends these plain text, which they show as Markdown.
_MARKDOWN_ANYWAY = ("mattermost", "discord", "guilded", "rocketchat", "zulip")


class Target(Protocol):
    url: str
    name: str
    # It gets one message for each incident, under its id.
    takes_one_at_a_time: bool
    # It drops a message that it has had before.
    is_idempotent: bool

    def send(self, messages: Sequence[Message]) -> bool: ...


def split_urls(texts: Sequence[str]) -> list[str]:
    """A comma or a space parts two URLs only before a scheme: one may list its recipients."""
    parted = (re.split(r"[\s,;]+(?=\w+://)", text.strip(" ,;\n")) for text in texts)
    return list(dict.fromkeys(url for urls in parted for url in urls if url))


def targets_for(
    kind: Callable[[str, int, Settings], T], texts: Sequence[str], settings: Settings
) -> list[T]:
    return [kind(url, place, settings) for place, url in enumerate(split_urls(texts), 1)]


class AppriseTarget:
    def __init__(self, url: str, place: int, settings: Settings) -> None:
        try:
            import apprise
        except ImportError:
            raise QueryError("--notify needs Apprise: pip install apprise") from None
        if tuple(map(int, re.findall(r"\d+", apprise.__version__)[:2])) < _OLDEST_APPRISE:
            raise QueryError(
                "--notify needs Apprise 2.4, which can resolve a page: pip install -U apprise"
            )
        for library in ("apprise", "urllib3"):  # Both log URLs.
            logging.getLogger(library).setLevel(logging.CRITICAL + 1)
        self.url, self._settings, self._apprise = url, settings, apprise
        if (service := apprise.Apprise.instantiate(url)) is None:
            raise QueryError(
                f"--notify URL number {place} is not one that Apprise knows. "
                "For a plain URL, use --webhook."
            )
        self.name = f"--notify URL number {place} ({url.partition(':')[0][:20]})"
        self._module = sys.modules[type(service).__module__]
        self._service_name = self._module.__name__.split(".")[2]
        self.takes_one_at_a_time = self.is_idempotent = self._service_name in _PAGING

    def send(self, messages: Sequence[Message]) -> bool:
        url = self.url
        options: str | None = ""
        if self.takes_one_at_a_time:
            [(event, incident, _)] = messages
            options = _PAGING[self._service_name][event == "ended"]
            url += "&?"["?" not in url] + (options or "").format(incident.id)
        service, title, room, escapes = self._open(url, title_of(messages, self._settings))
        body = body_of(messages, self._settings, room, escapes_underscores=escapes)
        if options is None:
            return self._close_by_alias(service, incident.id, body)
        kinds = {_KINDS.get(each.word, "failure") for each in messages}
        kind = min(kinds, key=["failure", "warning", "success"].index)
        return bool(self._apprise.Apprise(service).notify(body, title, kind, body_format="text"))

    def send_lines(self, title: str, lines: Sequence[str], link: str | None) -> bool:
        """Send what is no incident. The lines that do not fit are left out, and never the link."""
        service, title, room, escapes = self._open(self.url, plain(title, 120))
        end = f"\n{link}" if link and len(link) < room / 2 else ""
        body = "\n".join(plain(line, 200) for line in lines)
        body = body.replace("_", "\\_") if escapes else body
        if len(body + end) > room:
            body = body[: room - len(end) - 2].rsplit("\n", 1)[0] + "\n…"
        return bool(self._apprise.Apprise(service).notify(body + end, title, body_format="text"))

    def _open(self, url: str, title: str) -> tuple[Any, str, int, bool]:
        """Return the service, its title, the room for a body, and whether "_" must be escaped."""
        service: Any = self._apprise.Apprise.instantiate(url)
        if "rto=" not in url:  # Apprise's 4 s would take a slow answer for a lost message
            service.socket_read_timeout = _TIMEOUT_SECONDS
        escapes = self._service_name in _MARKDOWN_ANYWAY and service.notify_format == "text"
        title = title.replace("_", "\\_") if escapes else title
        # The title may count towards the limit, and Apprise's own escapes do.
        limit = int(service.body_maxlen * (1 if service.notify_format == "text" else 0.8))
        title = title[: min(service.title_maxlen or limit, limit // 4)].rstrip("\\")
        return service, title, limit - len(title) - 8, escapes

    def _close_by_alias(self, service: Any, alias: str, note: str) -> bool:
        """Apprise closes only what the same object has opened, and otherwise claims success."""
        addresses = getattr(self._module, f"{self._service_name.upper()}_API_LOOKUP")
        url = f"{addresses[service.region_name]}/{alias}/close"
        request = url, {"note": note}, {"identifierType": "alias"}
        return bool(service._fetch(self._module.requests.post, *request)[0])


class Webhook:
    takes_one_at_a_time, is_idempotent = True, False

    def __init__(self, url: str, place: int, settings: Settings) -> None:
        self.name = f"--webhook URL number {place}"
        self.url, self._settings = check_http_url(url, self.name), settings

    def send(self, messages: Sequence[Message]) -> bool:
        [(event, incident, is_reminder)] = messages
        about = {"namespace": self._settings.namespace, "url": link_to(incident, self._settings)}
        document = {"event": event, "is_reminder": is_reminder, **about, **incident.to_dict()}
        return request(self.url, json.dumps(document).encode())


def check_http_url(url: str, name: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]\S*", url.strip(), re.IGNORECASE):
        raise QueryError(f"{name} must start with http:// or https://, and have no spaces.")
    return url.strip()


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and so report a message that was never sent."""

    def redirect_request(self, *_: Any) -> None:
        return None


def request(url: str, body: bytes | None = None) -> bool:
    """Make a GET, or with a body a POST of JSON. Say whether it succeeded."""
    headers = {"Content-Type": "application/json", "User-Agent": "histostore"}
    try:
        parts = urlsplit(url)
        user, _, host = parts.netloc.rpartition("@")
        if user:
            headers["Authorization"] = f"Basic {base64.b64encode(unquote(user).encode()).decode()}"
        asked = urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)
        urllib.request.build_opener(_NoRedirects).open(asked, timeout=_TIMEOUT_SECONDS).close()
    except (OSError, ValueError, http.client.HTTPException):
        return False
    return True
