"""The precision plan: each node's precision, decided once on any machine and then lowered for each backend."""

from dataclasses import dataclass, field

import onnx_ir as ir

from trtserve.core.schemes import INT8, SCHEMES


@dataclass(frozen=True)
class TensorRange:
    """A tensor's quantization range. TensorRT uses the symmetric `scale`, and the CPU `low` to `high`."""

    scale: float
    low: float
    high: float

    @classmethod
    def of_limit(cls, limit: float, *, signed: bool) -> "TensorRange":
        return cls(limit / 127, -limit if signed else 0.0, limit)


@dataclass(frozen=True)
class Int8Weights:
    integers: ir.TensorProtocol  # In the layout of the node's own weights.
    scales: ir.TensorProtocol  # One for each output channel.
    bias: ir.TensorProtocol | None  # Corrected for the mean error of the rounding.


@dataclass(frozen=True)
class RoundedWeights:
    """A layer's weights in FP8 or INT4. FP8 has one scale, and INT4 one for each block of a row."""

    values: ir.TensorProtocol  # FP8: in the layout of the node's own weights. INT4: [outputs, width].
    scales: ir.TensorProtocol
    input_factors: ir.TensorProtocol | None = None  # INT4: the layer multiplies its input's channels by these first.


@dataclass(frozen=True)
class PrecisionPlan:
    """Node and tensor names refer to the result of `float_graph`. Engines store plans, so only ever add fields."""

    nodes: tuple[str, ...]  # Every node's name, to check that a rebuilt graph still matches the plan.
    types: dict[str, str]  # Precision by node name. An absent node keeps the source's precision.
    reasons: dict[str, str] = field(default_factory=dict)  # Why a node has a higher precision than was requested.
    pinned: tuple[str, ...] = ()  # The nodes whose precision the user set with `layer_precision`.
    unmerged: tuple[str, ...] = ()  # Source nodes that a pin prevents from merging into the preceding layer.
    prequantized: bool = False  # The source model is already quantized, and keeps its own scales.
    ranges: dict[str, TensorRange] = field(default_factory=dict)  # By tensor name, after equalization.
    factors: dict[str, ir.TensorProtocol] = field(default_factory=dict)  # Equalization factors, by channel group.
    weights: dict[str, Int8Weights] = field(default_factory=dict)  # By node name.
    cpu_weights: dict[str, Int8Weights] = field(default_factory=dict)  # In 7 bits, if the building CPU lacked VNNI.
    rounded: dict[str, dict[str, RoundedWeights]] = field(default_factory=dict)  # By precision, then by node name.
    computes_in: dict[str, str] = field(default_factory=dict)  # By INT4 node: FP16 or BF16. An absent one uses FP32.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    error_accepted: bool = False  # The user allowed the measured error, with a pin or with `max_error`.
    rewritten: bool = False  # The plan names a float graph that was made with `rewrite`, and that it changed.
    upgraded: bool = False  # The plan names a float graph that has a newer opset than the source.
    for_dla: bool = False  # Not stored. While the plan is made, TensorRT's lowering is simulated with ranges.

    @property
    def schemes(self) -> list[str]:
        """The precisions below FP32 that the plan uses, from the highest down."""
        used = {*self.types.values(), *self.computes_in.values()}
        return [name for name in SCHEMES if name in used]

    @property
    def needs_upgrade(self) -> bool:
        """Whether its float graph must be upgraded. In format version 1, only INT8 nodes say so."""
        return self.upgraded or bool(self.nodes_in(INT8))

    @property
    def format_version(self) -> int:
        """The oldest engine file format whose readers understand this plan."""
        has_new_graph = self.rewritten or (self.upgraded and not self.nodes_in(INT8))
        return max([2 if has_new_graph else 1, *(SCHEMES[name].format_version for name in self.schemes)])

    @property
    def has_only_seven_bits(self) -> bool:
        """Whether an older release made the plan on a CPU without VNNI, and so kept no 8-bit weights."""
        return 0 < max((int(abs(each.integers.numpy()).max()) for each in self.weights.values()), default=0) < 2**6

    def nodes_in(self, *precisions: str) -> list[str]:
        return [name for name, found in self.types.items() if found in precisions]
