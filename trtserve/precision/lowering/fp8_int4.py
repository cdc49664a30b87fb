"""Lower FP8 nodes to Q/DQ pairs, and INT4 nodes to dequantized blocks or to ONNX Runtime's 4-bit kernel."""

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from trtserve.core.schemes import FP8, INT4
from trtserve.graph.edit import Editor, input_of
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.precision.calibration.fp8_int4 import FP8_LIMIT, INT4_BLOCK, in_blocks
from trtserve.precision.lowering.fp16 import HALF_TYPES
from trtserve.precision.plan import PrecisionPlan, RoundedWeights

_FP8 = ir.DataType.FLOAT8E4M3FN
_HEADROOM = 2  # Room for values beyond the calibrated range. Unlike in INT8, it costs no precision.
_SMALLEST_HALF = 2.0**-24  # A smaller scale would become 0 in FP16, which TensorRT refuses.
_ZERO_POINT = 8  # MatMulNBits takes unsigned integers.


def lower_fp8(graph: PreparedGraph, plan: PrecisionPlan, *, emulate: bool) -> None:
    """Change `graph` in place. The CPU has no FP8 kernel, so it runs the pairs as written, around FP32 nodes."""
    editor = Editor(graph.model)
    pairs: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def parameters(name: str | None, scale: float) -> list[ir.Value]:
        zero = np.zeros((), _FP8.numpy())
        return [editor.constant(f"{name}/scale", np.float32(scale)), editor.constant(f"{name}/zero", zero)]

    def pair(reader: ir.Node, value: ir.Value, scale: float) -> ir.Value:
        shared, name = parameters(value.name, scale), f"{value.name}/fp8"
        # With a zero point, ONNX Runtime would take FP8 for an unsigned type, and drop a Relu before it.
        narrow = editor.add(reader, "QuantizeLinear", [value, shared[0]], name, output_dtype=int(_FP8))
        return editor.add(reader, "DequantizeLinear", [narrow, *shared], f"{value.name}/dequantized")

    for node, stored in _layers_in(FP8, graph, plan):
        graph.literal_qdq = True
        value, name, scale = node.inputs[0], f"{node.name}/weights", float(stored.scales.numpy())
        assert value is not None
        if (value, node.graph) not in pairs:
            limit = _HEADROOM * 127 * plan.ranges[value.name or ""].scale
            pairs[value, node.graph] = pair(node, value, limit / FP8_LIMIT)
        node.replace_input_with(0, pairs[value, node.graph])
        if emulate:
            operands = [editor.constant(name, stored.values), *parameters(name, scale)]
            node.replace_input_with(1, editor.add(node, "DequantizeLinear", operands, f"{name}/dequantized"))
        else:  # NVIDIA's own exporter writes floating-point weights and a pair, so every release takes that.
            weights = editor.constant(name, stored.values.numpy().astype(np.float32) * np.float32(scale))
            node.replace_input_with(1, pair(node, weights, scale))


def lower_int4_tensorrt(graph: PreparedGraph, plan: PrecisionPlan, *, emulate: bool) -> None:
    """Change `graph` in place, after its FP16 and BF16 nodes."""
    editor = Editor(graph.model)
    for node, stored in _layers_in(INT4, graph, plan):
        rows, scales, name = stored.values.numpy(), stored.scales.numpy(), f"{node.name}/weights"
        if not emulate and (half := plan.computes_in.get(node.name or "")):
            scales = scales.clip(_SMALLEST_HALF).astype(HALF_TYPES[half].dtype.numpy())
        _scale_input(node, stored, scales.dtype, editor)
        if padding := -rows.shape[1] % INT4_BLOCK:  # TensorRT takes only whole blocks.
            rows = in_blocks(rows).reshape(len(rows), -1)
            pads, axes = (editor.constant(f"{node.name}/pads", np.array(each)) for each in ([0, padding], [-1]))
            operands = [node.inputs[0], pads, None, axes]
            node.replace_input_with(0, editor.add(node, "Pad", operands, f"{node.name}/padded"))
        if len(rows) % 2:  # TensorRT packs the outputs in pairs.
            _drop_last_output(node, editor)
            rows, scales = (np.concatenate([each, each[-1:]]) for each in (rows, scales))
        axis = 1 if node.attributes.get_int("transB", 0) else 0
        operands = [editor.constant(name, each if axis else each.T) for each in (rows, scales)]
        blocks = {"axis": axis, "block_size": INT4_BLOCK}
        node.replace_input_with(1, editor.add(node, "DequantizeLinear", operands, f"{name}/dequantized", **blocks))


def _scale_input(node: ir.Node, stored: RoundedWeights, dtype: DTypeLike, editor: Editor) -> None:
    if stored.input_factors is not None:
        factors = editor.constant(f"{node.name}/factors", stored.input_factors.numpy().astype(dtype))
        node.replace_input_with(0, editor.add(node, "Mul", [node.inputs[0], factors], f"{node.name}/equalized"))


def _drop_last_output(node: ir.Node, editor: Editor) -> None:
    _move_bias_out(node, editor)
    start, end_and_axis = (editor.constant(f"{node.name}/slice", np.array([each])) for each in (0, -1))
    editor.follow(node.outputs[0], "padded", "Slice", start, end_and_axis, end_and_axis)


def _move_bias_out(node: ir.Node, editor: Editor) -> None:
    if (bias := input_of(node, 2)) is not None:
        node.resize_inputs(2)
        editor.follow(node.outputs[0], "unbiased", "Add", bias)


def lower_int4_cpu(graph: PreparedGraph, plan: PrecisionPlan) -> None:
    """Change `graph` in place. The kernel keeps the activations in FP32, so it computes what TensorRT does."""
    editor = Editor(graph.model)
    editor.model.opset_imports.setdefault("com.microsoft", 1)
    for node, stored in _layers_in(INT4, graph, plan):
        (outputs, width), name = stored.values.shape.numpy(), f"{node.name}/weights"
        _scale_input(node, stored, np.float32, editor)
        _move_bias_out(node, editor)
        blocks = (in_blocks(stored.values.numpy().astype(np.int8)) + _ZERO_POINT).view(np.uint8)
        node.domain, node.op_type = "com.microsoft", "MatMulNBits"
        node.attributes.clear()
        for key, number in {"K": width, "N": outputs, "bits": 4, "block_size": INT4_BLOCK}.items():
            node.attributes.add(ir.AttrInt64(key, number))
        editor.set_input(node, 1, editor.constant(name, blocks[..., 0::2] | blocks[..., 1::2] << 4))
        editor.set_input(node, 2, editor.constant(f"{name}/scales", stored.scales))


def _layers_in(precision: str, graph: PreparedGraph, plan: PrecisionPlan) -> list[tuple[ir.Node, RoundedWeights]]:
    nodes = (node for node in graph.model.graph.all_nodes() if plan.types.get(node.name or "") == precision)
    return [(node, plan.rounded[precision][node.name or ""]) for node in nodes]
