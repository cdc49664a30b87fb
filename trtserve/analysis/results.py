"""The result of `analyze`. A figure that is None is unknown."""

import json
from dataclasses import dataclass, field
from typing import Any

from trtserve.analysis.targets import Target
from trtserve.core.shapes import Shape
from trtserve.core.tensors import TensorSpec


@dataclass(frozen=True, kw_only=True)
class LayerCost:
    """The cost of one layer: a node, with the nodes that a runtime would fuse into it.

    `macs` counts convolutions and matrix multiplications, and `macc` every operator.

    Example:
        for layer in trtserve.analyze("model.onnx").layers:
            print(layer.name, layer.type, layer.macs, layer.weight_bytes)
    """

    name: str
    type: str
    nodes: tuple[str, ...]
    connected_to: tuple[str, ...]  # The layers and the inputs that it reads.
    input_shapes: tuple[Shape | None, ...]  # Those of the tensors that it reads, without the constants.
    input_sources: tuple[str, ...]  # For each of these tensors, the layer or the input that gives it.
    output_shapes: tuple[Shape | None, ...]  # -1 marks a data-dependent dimension.
    params: int
    macs: int | None
    macc: int | None
    weight_bytes: int
    live_bytes: int  # The size of all the activations that are live while it runs.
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
    known_macs: int  # These two are lower bounds if the cost of a layer is unknown.
    known_macc: int
    weight_bytes: int
    activation_bytes: int
    overlapped_activation_bytes: int
    input_output_bytes: int
    ram_bytes: int
    is_memory_complete: bool  # False if a tensor of unknown size was left out.
    estimated_ms: float | None


@dataclass(frozen=True)
class MemoryRequirement:
    """How much of one memory, "RAM" or "flash", the model needs."""

    memory: str
    parts: dict[str, int]
    available_bytes: int

    @property
    def margin_bytes(self) -> int:
        return self.available_bytes - sum(self.parts.values())


@dataclass(frozen=True, kw_only=True)
class Advice:
    """Options that save memory which the model lacks, and what an analysis with them gives."""

    options: dict[str, object]  # Keywords of `analyze`, to add or to replace. None means to leave one out.
    saved_bytes: dict[str, int]  # By memory, "RAM" or "flash".
    margin_bytes: dict[str, int]
    fits: bool | None  # Whether the memory is then enough. None if a tensor's size is unknown.


@dataclass(frozen=True, kw_only=True)
class Verdict:
    fits: bool | None = None  # None if no memory size was given, or if a tensor's size is unknown.
    scope: str = ""  # The shapes that it is for, such as "at a batch of 8, the largest that the engine takes".
    needs: tuple[MemoryRequirement, ...] = ()
    largest_batch: int | None = None
    lacking_operators: dict[str, tuple[str, ...]] = field(default_factory=dict)  # The nodes, by operator.
    obstacles: tuple[str, ...] = ()  # Why it cannot be deployed, with the advice in words.
    advice: tuple[Advice, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """The result of `analyze`. Its attributes are the keys of `trtserve analyze --json`, at every level.

    Example:
        analysis = trtserve.analyze("model.onnx", ram="512KiB", flash="2MiB")
        print(analysis.totals.macs, analysis.fits, analysis.verdict.largest_batch, analysis.verdict.obstacles)
    """

    name: str
    source_sha256: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    precision: str  # What the figures rest on, such as "fp32, as in the model" or "int8, as built".
    target: Target | None
    dla_core: int | None
    layers: tuple[LayerCost, ...] = field(repr=False)
    folded_nodes: tuple[str, ...]  # The nodes that depend only on constants, or never run.
    totals: Totals
    verdict: Verdict
    dla_segments: int | None
    dla_crossings: int | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    has_made_up_weights: bool = False  # The model file held no weights.

    @property
    def fits(self) -> bool | None:
        """Whether the model can be deployed. None if no device was given, or if a tensor's size is unknown."""
        return self.verdict.fits

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON report, as `trtserve analyze --json` prints it."""
        needs = [vars(need) | {"margin_bytes": need.margin_bytes} for need in self.verdict.needs]
        document = vars(self) | {"fits": self.fits, "verdict": vars(self.verdict) | {"needs": needs}}
        document["target"] = self.target and self.target.model_dump()
        return dict(json.loads(json.dumps(document, default=vars)))
