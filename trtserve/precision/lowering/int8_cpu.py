"""Lower INT8 nodes to ONNX Runtime's integer kernels, with uint8 activations between them.

The kernels are named explicitly. Given a Q/DQ graph instead, ONNX Runtime runs some INT8 nodes in float, and quantizes
FP32 nodes that lie between two INT8 ones.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtserve.core.schemes import INT8
from trtserve.graph.edit import Editor, only_consumer
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.graph.walk import nodes_with_branches
from trtserve.precision.int8_placement import float_operands, last_layers, rectifier_after, rectifier_limit
from trtserve.precision.layers import WeightedLayer
from trtserve.precision.plan import PrecisionPlan, TensorRange

_MAX_BIAS = 2**30  # Leaves room in the accumulator for the products.


@dataclass(frozen=True)
class _Uint8Params:
    step: float
    scale: ir.Value
    zero: ir.Value


@dataclass(frozen=True)
class _QuantizedTensor:
    value: ir.Value
    params: _Uint8Params

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return self.value, self.params.scale, self.params.zero


def lower_int8_cpu(graph: PreparedGraph, plan: PrecisionPlan, facts: ShapeInference) -> None:
    """Change `graph` in place. A tensor that is not fused away keeps its name and stays float, but may be unread."""
    graph.literal_qdq = True
    lowering = _CpuLowering(graph, plan, facts)
    for node, operands in lowering.pending:
        if node.graph is not None:  # Otherwise it was fused into an earlier kernel.
            lowering.lower(node, operands)


class _CpuLowering:
    def __init__(self, graph: PreparedGraph, plan: PrecisionPlan, facts: ShapeInference) -> None:
        self._graph, self._plan, self._editor = graph, plan, Editor(graph.model)
        self._last = last_layers(graph.model.graph, set(plan.nodes_in(INT8)))
        self._weights = plan.weights | plan.cpu_weights
        self._integers: dict[tuple[str, ir.Graph | None], _QuantizedTensor] = {}  # One branch cannot read another's.
        nodes = filter(self._is_int8, nodes_with_branches(graph.model.graph))
        self.pending = [(node, float_operands(node, facts, plan.weights)) for node in nodes]

    def _is_int8(self, node: ir.Node) -> bool:
        return self._plan.types.get(node.name or "") == INT8

    def lower(self, node: ir.Node, operands: list[int]) -> None:
        producer = None if node.inputs[0] is None else node.inputs[0].producer()
        if producer is not None and self._is_int8(producer) and rectifier_after(producer) is node:
            return  # A Relu or Clip whose producer had no integer kernel.
        inputs = [self._quantized(node.inputs[index], node) for index in operands]
        operator, layer = operator_of(node), WeightedLayer.of(node) if node.name in self._weights else None
        whole = len(operands) == len(node.inputs) and len(node.outputs) == 1
        flat = [each for integers in inputs for each in integers.operands]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        if layer is not None:
            if self._lower_layer(layer, inputs[0]):
                return
        elif operator == "MaxPool" and whole:
            self._replace(node, node, "MaxPool", [inputs[0].value], inputs[0].params, attributes)
            return
        elif operator in ("Add", "Concat") and whole and (result := self._result(node)):
            last, params = result
            ending = [params.scale, params.zero]
            arguments = [*flat, *ending] if operator == "Add" else [*ending, *flat]
            self._replace(node, last, f"com.microsoft.QLinear{operator}", arguments, params, attributes)
            return
        # No integer kernel fits, so run the float kernel on the dequantized values.
        for index, integers in zip(operands, inputs, strict=True):
            name = f"{integers.value.name}/float"
            node.replace_input_with(index, self._editor.add(node, "DequantizeLinear", integers.operands, name))
        if layer is not None:
            self._dequantize_weights(layer)

    def _lower_layer(self, layer: WeightedLayer, source: _QuantizedTensor) -> bool:
        node, editor, stored = layer.node, self._editor, self._weights[layer.name]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        result = self._result(node) if node.op_type == "Conv" and layer.name not in self._last else None
        if result is None and node.op_type.startswith("Conv"):
            return False
        arguments: list[ir.Value | None] = [*source.operands, editor.constant(f"{layer.name}/int8", stored.integers)]
        # The kernel takes a row of scales for each stacked matrix.
        shape = (*layer.weights.shape[:-2], 1, layer.outputs) if layer.is_stacked else (layer.outputs,)
        scales = editor.constant(
            f"{layer.name}/scales", np.broadcast_to(stored.scales.numpy(), shape) if layer.is_stacked else stored.scales
        )
        zeros = editor.constant(f"{layer.name}/zeros", np.zeros(shape, np.int8))
        if stored.bias is None:
            order = [source.value, arguments[3], source.params.scale, scales, source.params.zero, zeros]
            self._replace(node, node, "com.microsoft.MatMulIntegerToFloat", order, None, {})
            return True
        steps = np.rint(stored.bias.numpy() / (stored.scales.numpy().astype(np.float64) * source.params.step))
        if not np.abs(steps).max() < _MAX_BIAS:
            return False
        bias = editor.constant(f"{layer.name}/int32", steps.astype(np.int32))
        if result is None:
            transposed = {"transB": attributes.get("transB", 0)}
            self._replace(node, node, "com.microsoft.QGemm", [*arguments, scales, zeros, bias], None, transposed)
        else:
            last, params = result
            arguments += [scales, zeros, params.scale, params.zero, bias]
            self._replace(node, last, "QLinearConv", arguments, params, attributes)
        return True

    def _dequantize_weights(self, layer: WeightedLayer) -> None:
        """Dequantize weights with a Cast and a Mul. ONNX Runtime folds those at load, but not a DequantizeLinear."""
        node, editor, stored = layer.node, self._editor, self._weights[layer.name]
        scales = editor.constant(f"{layer.name}/scales", layer.along_outputs(stored.scales.numpy()))
        integers = editor.constant(f"{layer.name}/int8", stored.integers)
        whole = editor.add(node, "Cast", [integers], f"{layer.name}/whole", to=int(ir.DataType.FLOAT))
        node.replace_input_with(1, editor.add(node, "Mul", [whole, scales], f"{layer.name}/rounded"))
        if stored.bias is not None:
            editor.set_input(node, 2, editor.constant(f"{layer.name}/corrected", stored.bias))

    def _result(self, node: ir.Node) -> tuple[ir.Node, _Uint8Params] | None:
        """Return the kernel's last fused node and its output's quantization. Saturation replaces a fused Relu."""
        after = rectifier_after(node)
        last = after if after is not None and self._is_int8(after) else node
        name = last.outputs[0].name or ""
        if (limits := self._plan.ranges.get(name)) is None:
            return None
        if last is not node:
            limits = TensorRange(limits.scale, 0.0, min(limits.high, rectifier_limit(last) or limits.high))
        elif (floor := self._floor_before_residual(node)) is not None:
            limits = TensorRange(limits.scale, max(limits.low, floor), max(limits.high, -floor / 255))
        return last, self._params(name, limits)

    def _floor_before_residual(self, node: ir.Node) -> float | None:
        """Return the value below which the residual Add is negative anyway, so that the Relu after it gives 0."""
        add = only_consumer(node.outputs[0])
        if add is None or add.op_type != "Add" or not self._is_int8(add) or rectifier_after(add) is None:
            return None
        (other,) = (value for value in add.inputs if value is not node.outputs[0])
        limits = None if other is None else self._plan.ranges.get(other.name or "")
        return None if limits is None or limits.high <= 0 else -limits.high

    def _replace(
        self,
        node: ir.Node,
        last: ir.Node,
        operator: str,
        inputs: list[ir.Value | None] | list[ir.Value],
        params: _Uint8Params | None,
        attributes: dict[str, object],
    ) -> None:
        editor, old, name = self._editor, last.outputs[0], node.name or ""
        result = editor.add(node, operator, inputs, f"{old.name}/uint8", **attributes)
        kernel = result.producer()
        assert kernel is not None
        if params is not None:
            integers = self._integers[old.name or "", node.graph] = _QuantizedTensor(result, params)
            result = editor.add(node, "DequantizeLinear", integers.operands, f"{old.name}/float")
        editor.take_over(old, result)
        stands_for = self._graph.stands_for
        stands_for[name] = tuple(dict.fromkeys(stands_for[name] + stands_for[last.name or ""]))
        assert node.graph is not None
        node.graph.remove({node, last}, safe=True)
        kernel.name = name

    def _quantized(self, value: ir.Value | None, reader: ir.Node) -> _QuantizedTensor:
        assert value is not None
        if (name := value.name or "", reader.graph) not in self._integers:
            params = self._params(name, self._plan.ranges[name])
            result = self._editor.add(reader, "QuantizeLinear", [value, params.scale, params.zero], f"{name}/uint8")
            self._integers[name, reader.graph] = _QuantizedTensor(result, params)
        return self._integers[name, reader.graph]

    def _params(self, name: str, limits: TensorRange) -> _Uint8Params:
        step = np.float32((limits.high - limits.low) / 255)
        zero = np.uint8(np.clip(np.rint(-limits.low / step), 0, 255))
        constant = self._editor.constant
        return _Uint8Params(float(step), constant(f"{name}/scale", step), constant(f"{name}/zero", zero))
