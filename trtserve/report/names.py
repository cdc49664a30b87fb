"""Shorten names to a width, and keep the parts that tell them apart."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

# A word, with the separators before it and any index after it, as in "/layer.0".
_PART = re.compile(r"[-/._: +]*[^-/._: +]+(?:[._]\d+\b)*|[-/._: +]+")
_SHORTEST_PART = 2


def abbreviate(names: Sequence[str], width: int, gap: str = "…") -> list[str]:
    """Return each name in at most `width` characters, with `gap` where some were left out."""
    parts = {name: _PART.findall(name) for name in names}
    distinct = _distinct_parts(parts)
    return [name if len(name) <= width else _shorten(parts[name], distinct[name], width, gap) for name in names]


def _distinct_parts(parts: Mapping[str, list[str]]) -> dict[str, set[int]]:
    """Compare the names from their ends. Return the positions at which each differs from those that matched so far."""
    distinct: dict[str, set[int]] = {name: set() for name in parts}
    pending = [(1, list(parts))]
    while pending:
        depth, names = pending.pop()
        groups = defaultdict(list)
        for name in names:
            groups[parts[name][-depth] if depth <= len(parts[name]) else ""].append(name)
        for part, group in groups.items():
            for name in group if part and len(groups) > 1 else ():
                distinct[name].add(len(parts[name]) - depth)
            pending += [(depth + 1, group)] if part and len(group) > 1 else []
    return distinct


def _shorten(parts: list[str], distinct: set[int], width: int, gap: str) -> str:
    kept = {index: len(parts[index]) for index in distinct or [len(parts) - 1]}  # The characters to keep of each.

    def text(lengths: Mapping[int, int]) -> str:
        pieces, previous = [], -1
        for index, length in sorted(lengths.items()):
            is_whole = index == previous + 1 and length == len(parts[index])
            pieces.append(parts[index] if is_whole else gap + parts[index][-length:].lstrip("-/._: +"))
            previous = index
        return "".join(pieces) + (gap if previous < len(parts) - 1 else "")

    while len(text(kept)) > width and kept[longest := max(kept, key=kept.__getitem__)] > _SHORTEST_PART:
        kept[longest] = min(kept[longest] - 1, width)
    if len(text(kept)) > width:
        return gap + text(kept)[len(gap) - width :]
    for index in reversed(range(len(parts))):
        if index not in kept:
            if len(text(more := kept | {index: len(parts[index])})) > width:
                break
            kept = more
    return text(kept)
