"""Convert int8 operands to uint8, whose kernels never saturate, by adding 128 to the operand and its zero point.

ONNX Runtime's `x64quantprecision` setting is not enough for pre-quantized models. It misses weights that a subgraph
reads from an outer scope, and fails on signed activations and where two nodes share a weight or a zero point.
"""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from trtserve.backends.cpu.saturation import SAFE_WEIGHT, WEIGHT_SLOTS
from trtserve.backends.cpu.values import OrtValue, from_value, to_value
from trtserve.core import dtypes
from trtserve.core.tensors import Array
from trtserve.graph.edit import Editor, constant_of, input_of
from trtserve.graph.passes.prepare import remove_dead_nodes
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.graph.weights import large_weights, without_weights

_SHIFT = 128
_NO_INTEGER_ACTIVATIONS = ("DequantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul")


def with_unsigned_operands(content: bytes, weights: Mapping[str, OrtValue]) -> tuple[bytes, dict[str, OrtValue]]:
    """Apply `make_operands_unsigned` to a serialized model, and return the new model and its large weights."""
    model = ir.serde.deserialize_model(onnx.ModelProto.FromString(content))
    make_operands_unsigned(model, weights)
    uint8 = dtypes.BY_ONNX[ir.DataType.UINT8]
    kept = {
        name: weights[name] if name in weights else to_value(tensor.numpy(), uint8)
        for name, tensor in large_weights(model).items()
    }
    return without_weights(model).SerializeToString(), kept


def make_operands_unsigned(model: ir.Model, weights: Mapping[str, OrtValue]) -> None:
    """Convert the model in place. `weights` holds the contents of its external tensors."""
    if not any(node.op_type in WEIGHT_SLOTS for node in model.graph.all_nodes()):
        return
    converter = _UnsignedConverter(model, weights)
    for node in list(model.graph.all_nodes()):
        if operator_of(node) == "QuantizeLinear":
            converter.shift_quantizer(node)
        elif node.op_type in WEIGHT_SLOTS:
            converter.shift_operands(node)
    remove_dead_nodes(model.graph)


class _UnsignedConverter:
    def __init__(self, model: ir.Model, weights: Mapping[str, OrtValue]) -> None:
        self._editor, self._weights = Editor(model), weights
        self._shifted: dict[ir.Value, ir.Value] = {}
        facts = infer_with_subgraphs(model)
        read = {value for node in model.graph.all_nodes() for value in node.inputs if value is not None}
        self._signed = {value for value in read if facts[value].dtype == ir.DataType.INT8}

    def shift_quantizer(self, node: ir.Node) -> None:
        """Convert a QuantizeLinear together with its DequantizeLinear readers, so that the pairs still fuse."""
        result = node.outputs[0]
        readers = result.consumers()
        if not self._any_signed(node, 2) or result.is_graph_output():
            return
        if all(operator_of(reader) == "DequantizeLinear" for reader in readers):
            node.attributes.pop("output_dtype", None)
            result.dtype = ir.DataType.UINT8
            self._signed.discard(result)
            for each in (node, *readers):
                self._shift_zero_point(each, 2)

    def shift_operands(self, node: ir.Node) -> None:
        slots = WEIGHT_SLOTS[node.op_type]
        if not self._any_signed(node, *slots[0]):
            return
        # Kernels for signed activations are exact, and need signed weights. Input 2 is the activations' zero point.
        if node.op_type not in _NO_INTEGER_ACTIVATIONS and self._any_signed(node, 0, 2):
            return
        if all(_is_safe(self._content(input_of(node, slot))) for slot, _ in slots):
            return
        for slot, zero in slots:
            self._shift(node, slot)
            self._shift_zero_point(node, zero)

    def _any_signed(self, node: ir.Node, *slots: int) -> bool:
        return any(input_of(node, slot) in self._signed for slot in slots)

    def _shift_zero_point(self, node: ir.Node, slot: int) -> None:
        if input_of(node, slot) is not None:
            self._shift(node, slot)
            return
        name = f"{node.name}/zero"
        if node.op_type == "DequantizeLinear":  # It needs one zero point for each scale.
            shape = self._editor.add(node, "Shape", [node.inputs[1]], name)
            fill = ir.Tensor(np.array([_SHIFT], np.uint8))
            zero = self._editor.add(node, "ConstantOfShape", [shape], name, value=fill)
        else:
            zero = self._editor.constant(name, np.uint8(_SHIFT))
        self._editor.set_input(node, slot, zero)

    def _shift(self, node: ir.Node, slot: int) -> None:
        editor, value = self._editor, node.inputs[slot]
        assert value is not None
        name = f"{value.name}/unsigned"
        if value not in self._shifted and (content := self._content(value)) is not None:
            self._shifted[value] = editor.constant(name, content.view(np.uint8) ^ np.uint8(_SHIFT))
        if (shifted := self._shifted.get(value)) is None:
            wide = editor.add(node, "Cast", [value], name, to=ir.DataType.INT32)
            raised = editor.add(node, "Add", [wide, editor.constant(name, np.int32(_SHIFT))], name)
            shifted = editor.add(node, "Cast", [raised], name, to=ir.DataType.UINT8)
        node.replace_input_with(slot, shifted)

    def _content(self, value: ir.Value | None) -> Array | None:
        while value is not None and (node := value.producer()) is not None and operator_of(node) == "Identity":
            value = node.inputs[0]
        if value is not None and value.name in self._weights:
            return from_value(self._weights[str(value.name)])
        return constant_of(value)


def _is_safe(content: Array | None) -> bool:
    return content is not None and content.min(initial=0) >= -SAFE_WEIGHT and content.max(initial=0) <= SAFE_WEIGHT
