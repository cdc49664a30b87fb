"""What an analysis has found. None stands for unknown."""

from dataclasses import dataclass, field

from trtserve.analysis.targets import Target
from trtserve.core.shapes import Shape
from trtserve.core.tensors import TensorSpec


@dataclass(frozen=True, kw_only=True)
class LayerCost:
    name: str
    type: str
    nodes: tuple[str, ...]
    connected_to: tuple[str, ...]  # The layers and the inputs that it reads.
    output_shapes: tuple[Shape | None, ...]  # With -1 where the data decide.
    params: int
    macs: int | None
    macc: int | None
    weight_bytes: int
    live_bytes: int  # Of all activations, while it runs.
    precision: str
    device: str
    reasons: tuple[str, ...]
    estimated_ms: float | None
    bound_by: str | None  # "compute" or "memory".


@dataclass(frozen=True, kw_only=True)
class Totals:
    params: int
    macs: int | None
    macc: int | None
    known_macc: int
    weight_bytes: int
    activation_bytes: int
    overlapped_activation_bytes: int
    input_output_bytes: int
    ram_bytes: int
    is_memory_complete: bool  # False where some tensor's size is unknown, and so left out.
    estimated_ms: float | None


@dataclass(frozen=True)
class Need:
    """Of one kind of memory."""

    memory: str
    parts: dict[str, int]
    available_bytes: int

    @property
    def margin_bytes(self) -> int:
        return self.available_bytes - sum(self.parts.values())


@dataclass(frozen=True, kw_only=True)
class Verdict:
    fits: bool | None = None  # None where nothing was asked, or where unknown sizes leave it open.
    needs: tuple[Need, ...] = ()
    largest_batch: int | None = None
    lacking_operators: dict[str, tuple[str, ...]] = field(default_factory=dict)  # With the nodes of each.
    obstacles: tuple[str, ...] = ()  # Why it cannot be deployed.


@dataclass(frozen=True, kw_only=True)
class Analysis:
    name: str
    source_sha256: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    target: Target | None
    dla_core: int | None
    layers: tuple[LayerCost, ...]
    folded_nodes: tuple[str, ...]  # They compute only on constants, or never run.
    totals: Totals
    verdict: Verdict
    dla_segments: int | None
    dla_crossings: int | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
