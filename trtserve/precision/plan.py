"""The precision plan: decided once, on any machine, and then lowered for each backend."""

from dataclasses import dataclass, field

import onnx_ir as ir

FP32, FP16, INT8 = "fp32", "fp16", "int8"


@dataclass(frozen=True)
class Range:
    """How a tensor is quantized: symmetrically by `scale` on TensorRT, and from `low` to `high` on a CPU."""

    scale: float
    low: float
    high: float

    @classmethod
    def of_limit(cls, limit: float, *, signed: bool) -> "Range":
        return cls(limit / 127, -limit if signed else 0.0, limit)


@dataclass(frozen=True)
class Int8Weights:
    integers: ir.TensorProtocol  # In the layout of the node's own weights.
    scales: ir.TensorProtocol  # One for each output channel.
    bias: ir.TensorProtocol | None  # Corrected for the mean error of the rounding.


@dataclass(frozen=True)
class PrecisionPlan:
    """Names are those of the float graph. Engines store a plan, so fields are only ever added."""

    nodes: tuple[str, ...]  # All of them, to tell whether a graph is the one that was planned for.
    types: dict[str, str]  # By node. One that is absent stays as the source has it.
    reasons: dict[str, str] = field(default_factory=dict)  # Why a node has more precision than was asked for.
    pinned: tuple[str, ...] = ()
    unmerged: tuple[str, ...] = ()  # The user's nodes that a pin keeps apart from the layer before them.
    prequantized: bool = False  # The model arrived with its own scales.
    ranges: dict[str, Range] = field(default_factory=dict)  # By tensor, after `factors` are applied.
    factors: dict[str, ir.TensorProtocol] = field(default_factory=dict)  # For the channels of each channel group.
    weights: dict[str, Int8Weights] = field(default_factory=dict)  # By node.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] | None = None  # None in the first release's engines, whose warnings are all the plan's.
    error_accepted: bool = False  # A pin or an error budget asked for the measured error, however large.

    def nodes_in(self, precision: str) -> list[str]:
        return [name for name, found in self.types.items() if found == precision]
