"""The shape of the graph that was compiled, without its weights. Engines store it, so fields are only ever added."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    name: str
    op: str
    origin: str  # The user's node that this one stands for; empty for a conversion that a lowering added.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    foldable: bool  # It reads only constants and shapes, so a backend may compute it once.
    absorbed: tuple[str, ...] = ()  # More of the user's nodes, which a lowering merged into this one.

    @property
    def passes_through(self) -> bool:
        return self.op in ("Identity", "Dropout") and bool(self.inputs)


@dataclass(frozen=True)
class Lineage:
    nodes: tuple[str, ...]  # The user's top-level nodes, in order.
    steps: tuple[Step, ...]
    same_as: dict[str, str]  # From a tensor to the first one that holds the same values.
