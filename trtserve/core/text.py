"""Decode text, format it for messages, and make names unique."""

from collections.abc import Collection, Iterable
from itertools import islice


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot control a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def decoded(content: bytes) -> str:
    """Decode a text file, detecting its encoding."""
    import chardet  # Imported here, since it takes 50 ms.

    # Leave out DOS and classic Mac code pages, which chardet confuses with common encodings.
    found = chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content) + 1)
    return content.decode(found["encoding"] or "utf-8", errors="replace")


def quoted(names: Collection[object], limit: int = 12) -> str:
    shown = ", ".join(repr(name) for name in islice(names, limit)) or "none"
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def unique_name(wanted: str, taken: set[str]) -> str:
    """Return `wanted`, or the first free `wanted_N`, and add it to `taken`."""
    name, number = wanted, 0
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name


def dotted(parts: Iterable[int | str]) -> str:
    return ".".join(map(str, parts))


def listed(lines: Iterable[str]) -> str:
    return "".join(f"\n  - {line}" for line in lines)
