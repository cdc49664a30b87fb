"""Give nodes unique, stable names, by which every report refers to them."""

from collections.abc import Sequence
from typing import Protocol

from trtserve.core.text import unique_name


class _Named(Protocol):
    name: str | None

    @property
    def op_type(self) -> str: ...


def name_nodes(nodes: Sequence[_Named]) -> int:
    """Name unnamed nodes after their operator and position, and rename duplicates. Return how many changed.

    The first node with a name keeps it, and a generated name never collides with a later node's.
    """
    taken = {node.name for node in nodes if node.name}
    kept: set[str] = set()
    for position, node in enumerate(nodes):
        if node.name and node.name not in kept:
            kept.add(node.name)
        else:
            node.name = unique_name(f"{node.name or node.op_type}_{position}", taken)
    return len(nodes) - len(kept)
