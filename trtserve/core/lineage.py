"""The compiled graph's topology, to map profiled layers to nodes. Engines store it: never rename or remove a field."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CompiledNode:
    name: str
    op: str
    origin: str  # The source node that this one came from; empty for a conversion that lowering added.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    foldable: bool  # It reads only constants and shapes, so a backend may compute it once.
    absorbed: tuple[str, ...] = ()  # Other source nodes that lowering merged into this one.

    @property
    def passes_through(self) -> bool:
        return self.op in ("Identity", "Dropout") and bool(self.inputs)


@dataclass(frozen=True)
class Lineage:
    nodes: tuple[str, ...]  # The source model's top-level nodes, in order.
    steps: tuple[CompiledNode, ...]
    same_as: dict[str, str]  # Maps a tensor to the first tensor with the same values.
