"""Say why a heavy layer has no INT8 form, and give each source node the reasons of the nodes that came from it."""

from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir

from trtserve.backends.cpu.operators import unsupported_nodes
from trtserve.core.schemes import QUANTIZED
from trtserve.core.text import quoted
from trtserve.graph.edit import input_of
from trtserve.graph.operators import HEAVY, WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.facts import describe, operator_of
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.graph.walk import constant_values, nodes_with_branches
from trtserve.precision.layer_forms import FLOATS
from trtserve.precision.layers import WeightedLayer
from trtserve.precision.plan import PrecisionPlan
from trtserve.precision.probe import unrunnable_nodes


def unquantizable_layers(graph: ir.Graph, facts: ShapeInference) -> dict[str, str]:
    """Return a reason for each heavy node that no calibration data could make a quantized layer."""
    reachable, constants, unrunnable = set(nodes_with_branches(graph)), constant_values(graph), unrunnable_nodes(graph)
    lacking = dict.fromkeys(operator for each in unsupported_nodes(graph).values() for operator in each)
    reasons = {}
    for node in graph.all_nodes():
        if operator_of(node) not in HEAVY:
            continue
        if node not in reachable:
            reasons[node.name or ""] = "it is inside a Loop or a Scan, where tensors cannot be calibrated"
        elif WeightedLayer.of(node) is None:
            reasons[node.name or ""] = _why_not_a_layer(node, constants, facts)
        elif node in unrunnable:
            reasons[node.name or ""] = f"calibration cannot reach it, because ONNX Runtime lacks {quoted(lacking, 3)}"
    return reasons


def _why_not_a_layer(node: ir.Node, constants: Collection[ir.Value], facts: ShapeInference) -> str:
    if node.op_type not in WEIGHTED:
        return f"trtserve has no quantized form of {node.op_type}"
    operands = [value for value in node.inputs[:2] if value is not None]
    if types := [ir.DataType(code) for value in operands if (code := facts[value].dtype) and code not in FLOATS]:
        return f"it computes in {types[0].numpy().name}, and only FP32 and FP16 are quantized"
    fixed, is_conv = [value for value in operands if value in constants], node.op_type.startswith("Conv")
    if len(fixed) == len(operands):
        return "both of its operands are constants"
    if is_conv and operands[-1] not in constants:
        return "its weights are computed from the model's inputs"
    if not fixed:
        return "it multiplies two activations, and has no weights"
    if (tensor := fixed[0].const_value) is None:
        producer = fixed[0].producer()
        assert producer is not None
        return f"its weights come from {describe(producer)}, which the build does not fold into a constant"
    if not tensor.size:
        return "its weights are empty"
    if fixed[0] is operands[0]:
        return f"its weights are on the left, and moving them needs the rank of {operands[-1].name!r}, which is unknown"
    if (bias := input_of(node, 2)) is not None and bias.const_value is None:
        return "its bias is not a stored constant"
    return f"its weights, of shape {list(tensor.shape.numpy())}, do not suit {node.op_type}"


def reasons_by_source_node(graph: PreparedGraph, plan: PrecisionPlan) -> dict[str, str]:
    """Return the plan's reasons by the names that the user knows. An If or a Loop gets all those of its bodies."""
    top = {node.name: node for node in graph.model.graph}
    quantized = {origin for name in plan.nodes_in(*QUANTIZED) for origin in graph.stands_for[name]}
    found: dict[str, str] = {}
    nested: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, why in plan.reasons.items():
        for origin in graph.stands_for[name]:
            if name not in top and name not in plan.pinned:
                nested[origin][why].append(name)
            # A Transpose or a Cast that was added beside a layer must not speak for it.
            elif (name in top and top[name].op_type in HEAVY) or not (origin in found or origin in quantized):
                found[origin] = why
    for origin, by_reason in nested.items():
        found[origin] = "; ".join(f"{quoted(names, 2)} in its body: {why}" for why, names in by_reason.items())
    return found
