"""Record the graph that a backend compiles, so that its kernels can be traced back to the source nodes."""

from collections.abc import Hashable

import onnx_ir as ir

from trtserve.core.lineage import CompiledNode, Lineage
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.facts import MAX_TRACKED_ELEMENTS, operator_of
from trtserve.graph.walk import values_read_by


def record(prepared: PreparedGraph) -> Lineage:
    graph, origins = prepared.model.graph, prepared.origins()
    same_as: dict[str, str] = {}  # Tensors that are computed identically, of which a backend may keep only one.
    by_key: dict[Hashable, str] = {}

    def register(name: str, key: Hashable) -> None:
        if name and (first := by_key.setdefault(key, name)) != name:
            same_as[name] = first

    for name, value in graph.initializers.items():
        register(name, _tensor_key(value.const_value))
    constant, steps = set(graph.initializers), []
    for node in graph:
        inputs = tuple(value.name or "" for value in values_read_by(node))
        outputs = tuple(value.name or "" for value in node.outputs)
        foldable = node.op_type in ("Shape", "Size") or constant.issuperset(inputs)
        if foldable:
            constant.update(outputs)
        absorbed = prepared.stands_for.get(node.name or "", ())[1:]
        step = CompiledNode(node.name or "", node.op_type, origins[node], inputs, outputs, foldable, absorbed)
        steps.append(step)
        if step.passes_through:
            same_as[outputs[0]] = same_as.get(inputs[0], inputs[0])
            continue
        attributes = tuple(sorted((name, _attribute_key(each)) for name, each in node.attributes.items()))
        for index, output in enumerate(outputs):
            key = (operator_of(node), attributes, tuple(same_as.get(name, name) for name in inputs), index)
            register(output, attributes[0][1] if node.op_type == "Constant" and attributes else key)
    return Lineage(tuple(node.name or "" for node in prepared.source), tuple(steps), same_as)


def _tensor_key(tensor: ir.TensorProtocol | None) -> Hashable:
    if tensor is None or tensor.size > MAX_TRACKED_ELEMENTS or tensor.dtype == ir.DataType.STRING:
        return id(tensor)
    return tensor.dtype, tuple(tensor.shape.numpy()), tensor.tobytes()


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return _tensor_key(attribute.as_tensor())
    if attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
        return id(attribute)
    return repr(attribute.value)
