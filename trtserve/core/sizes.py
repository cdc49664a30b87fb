"""Parse and format byte counts, and limit the size of images."""

import re

from trtserve.core.errors import InputError

MAX_PIXELS = 64_000_000
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(text: str) -> int:
    """Parse a byte count: `6MiB` counts in 1024s, `512KB` in 1000s, and a bare number is bytes."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:b?|([kmgt])(i?)b)\s*", text.lower(), re.ASCII)
    if not match:
        raise InputError(f"{text!r} is not a size: write it as 256MiB, 512KB or a number of bytes")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** _POWERS[prefix or ""])


def format_size(count: int) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} bytes"
