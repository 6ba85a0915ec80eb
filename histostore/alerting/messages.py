"""What a message says, within a service's limit."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from histostore.names import printable
from histostore.query import formats
from histostore.query.incidents import Incident
from histostore.settings import Settings

# Chat services read these as mentions, links or markup, whatever format is asked for.
_LOOKALIKES = str.maketrans("@<>&[]`*~|\\", "＠‹›＆［］ˋ∗∼∣∖")
_LONGEST_TEXT = 500
_MOST_LISTED = 10
_ROOM_FOR_REST = len("\n\nAnd 10,000 more.")
_WHY_CLOSED = {
    "replaced": "another incident has taken its place",
    "removed": "it is no longer watched, and may not have recovered",
}


class Message(NamedTuple):
    event: Literal["began", "ended"]
    incident: Incident
    is_reminder: bool = False

    @property
    def word(self) -> str:
        if self.event == "began":
            return "Still a problem" if self.is_reminder else "Problem"
        return "Recovered" if self.incident.ending == "recovered" else "Closed"


def title_of(messages: Sequence[Message], settings: Settings) -> str:
    summary = f"{messages[0].word}, {messages[0].incident.subject}"
    if len(messages) > 1:
        begun = sum(each.event == "began" for each in messages)
        ended = len(messages) - begun
        parts = (begun, formats.counted(begun, "problem")), (ended, f"{ended:,} ended")
        summary = ", ".join(text for count, text in parts if count)
    return plain(f"histostore ({settings.namespace}): {summary}", 120)


def body_of(
    messages: Sequence[Message], settings: Settings, limit: int, *, escapes_underscores: bool
) -> str:
    """List as many as fit, problems first. A link is never cut."""
    messages = sorted(messages, key=lambda each: each.event)
    blocks: list[str] = []
    room = limit - _ROOM_FOR_REST * (len(messages) > 1)
    for each in messages[:_MOST_LISTED]:
        link = link_to(each.incident, settings)
        link = f"\n{link}" if link and len(link) < room / 2 else ""
        text = "\n".join(plain(line, _LONGEST_TEXT) for line in _lines(each))
        text = text.replace("_", "\\_") if escapes_underscores else text
        if len(text + link) > room:
            if blocks:
                break
            text = text[: room - len(link) - 1].rstrip("\\") + "…"
        blocks.append(text + link)
        room -= len(blocks[-1]) + 2
    rest = [f"And {len(messages) - len(blocks):,} more."] * (len(messages) > len(blocks))
    return "\n\n".join(blocks + rest)


def link_to(incident: Incident, settings: Settings) -> str | None:
    return settings.public_url and f"{settings.public_url}/incident?id={incident.id}"


def _lines(message: Message) -> list[str]:
    incident, evidence = message.incident, message.incident.evidence
    if message.event == "ended":
        lasted = formats.between(incident.began_at, incident.ended_at or incident.began_at)
        why = _WHY_CLOSED.get(incident.ending or "")
        what = f"{incident.subject}: {incident.kind.replace('_', ' ')}, for {lasted}"
        return [f"{message.word}: {what}{f'; {why}' if why else ''}"]
    lines = [f"{message.word}: {incident.text}", f"Since {formats.moment(incident.began_at)}"]
    if error := evidence.error:
        place = f" at {formats.location(error.location)}" if error.location else ""
        lines.append(f"Error: {error.error_type}{place}")
    elif evidence.stack:
        lines.append(f"In: {formats.location(evidence.stack[-1])}")
    if evidence.place:
        lines.append(f"What grew: {evidence.place.text}")
    if evidence.deploy:
        lines.append(f"After deploy: {evidence.deploy.label}")
    if evidence.worker:
        lines.append(f"Seen on: {evidence.worker}")
    return lines + [f"Also: {each}" for each in incident.symptoms[:3]]


def plain(text: str, length: int) -> str:
    shown = printable(text).translate(_LOOKALIKES).replace("://", ":∕∕")
    half = (length - 1) // 2
    return shown if len(shown) <= length else f"{shown[:half]}…{shown[-half:]}"
