"""Short forms of long names, which keep the parts that tell them apart."""

import re
from collections import Counter
from collections.abc import Iterable

from histostore.names import printable

# A word with the punctuation after it. A capital starts a word too.
_PART = re.compile(r"[A-Z]*[^A-Z._:/ -]+[._:/ -]*|[A-Z]+[._:/ -]*|[._:/ -]+")


def short_names(names: Iterable[str], length: int) -> dict[str, str]:
    """Shorten each name that is over the length, leaving out its commonest parts first."""
    parts = {name: _PART.findall(printable(name)) for name in names}
    uses = Counter(part for own in parts.values() for part in set(own))
    short = {name: _shorten(own, uses, length) for name, own in parts.items()}
    repeats = Counter(short.values())
    return {name: text if repeats[text] == 1 else printable(name) for name, text in short.items()}


def _shorten(parts: list[str], uses: Counter[str], length: int) -> str:
    kept, text = list(parts), "".join(parts)
    for place in sorted(range(len(parts)), key=lambda each: -uses[parts[each]])[:-1]:
        if len(text) <= length:
            break
        kept[place] = "…"
        text = re.sub(r"\.?…+", "…", "".join(kept))
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
