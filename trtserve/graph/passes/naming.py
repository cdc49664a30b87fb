"""Unique, stable node names: the thread from the user's model through every report."""

from collections.abc import Sequence
from typing import Protocol

from trtserve.core.text import unique_name


class _Named(Protocol):
    name: str | None

    @property
    def op_type(self) -> str: ...


def name_nodes(nodes: Sequence[_Named]) -> int:
    """Name the unnamed after their operator and position, and number repeats. Return how many were named.

    The first holder of a name keeps it, and no new name takes one that a later node already has.
    """
    taken = {node.name for node in nodes if node.name}
    kept: set[str] = set()
    for position, node in enumerate(nodes):
        if node.name and node.name not in kept:
            kept.add(node.name)
        else:
            node.name = unique_name(f"{node.name or node.op_type}_{position}", taken)
    return len(nodes) - len(kept)
