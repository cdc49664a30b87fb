"""Quantize a source model that is in FP16: plan on an FP32 copy, and give TensorRT the FP16 back."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtserve.core.schemes import FP16
from trtserve.graph.edit import Editor, constant_of
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import ShapeInference, infer_with_subgraphs
from trtserve.graph.walk import nodes_with_branches, subgraphs_of
from trtserve.precision.plan import PrecisionPlan

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_TIED_TO_THEIR_TYPES = ("BitCast", "DequantizeLinear", "QLinearMatMul", "QuantizeLinear")


def widen_fp16(editor: Editor) -> frozenset[str]:
    """If the model has FP16 layers, make its FP16 nodes FP32 in place. Return their names, with the new casts'.

    The model's inputs and outputs stay FP16, and so do the operands of a node that cannot change, such as a plugin.
    """
    nodes = nodes_with_branches(editor.model.graph)
    if not any(map(_has_fp16_weights, nodes)):
        return frozenset()
    facts = infer_with_subgraphs(editor.model)
    slots = {node: found for node in nodes if (found := _fp16_slots(node, facts)) is not None}
    wide: dict[ir.Value, ir.Value] = {}
    cast: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def widened(value: ir.Value, reader: ir.Node) -> ir.Value:
        name = f"{value.name}/fp32"
        if value not in wide and (content := constant_of(value)) is not None:
            wide[value] = editor.constant(name, content.astype(np.float32))
        if value in wide:
            return wide[value]
        if (value, reader.graph) not in cast:
            cast[value, reader.graph] = editor.add(reader, "Cast", [value], name, to=int(_FLOAT))
            cast[value, reader.graph].dtype = _FLOAT
        return cast[value, reader.graph]

    for node, (inputs, outputs) in slots.items():
        for index in inputs:
            node.replace_input_with(index, widened(node.inputs[index], node))  # type: ignore[arg-type]
        if node.op_type == "Cast" and outputs:
            node.attributes.add(ir.AttrInt64("to", int(_FLOAT)))
        for result in (node.outputs[index] for index in outputs):
            half = editor.follow(result, "fp32", "Cast", to=int(_HALF))
            half.type, result.type, wide[half] = ir.TensorType(_HALF), ir.TensorType(_FLOAT), result
            if not half.is_graph_output():  # A calibration cache knows the tensor by its name in the source.
                result.name, half.name = half.name, editor.new_name(f"{half.name}/fp16")
    casts = set(nodes_with_branches(editor.model.graph)).difference(nodes)
    return frozenset(node.name or "" for node in (*slots, *casts))


def with_source_fp16(graph: PreparedGraph, plan: PrecisionPlan) -> PrecisionPlan:
    """Return the plan for TensorRT, where a widened node that the plan leaves alone is FP16 again.

    The CPU does without this: ONNX Runtime computes an FP16 source in FP32 as well.
    """
    return replace(plan, types={name: FP16 for name in graph.stands_for if name in graph.widened} | plan.types)


def _has_fp16_weights(node: ir.Node) -> bool:
    constants = (value.const_value for value in node.inputs[:2] if value is not None)
    return operator_of(node) in WEIGHTED and any(each is not None and each.dtype == _HALF for each in constants)


def _fp16_slots(node: ir.Node, facts: ShapeInference) -> tuple[list[int], list[int]] | None:
    """Return the indices of the FP16 inputs and outputs, or None unless they can all be FP32 and then FP16 again."""
    inputs, outputs = (
        {index: facts[value].dtype for index, value in enumerate(values) if value is not None and value.name}
        for values in (node.inputs, node.outputs)
    )
    if _has_fp16_weights(node):  # Its weights give the types, even where inference has lost them.
        return list(inputs), list(outputs)
    types = {*inputs.values(), *outputs.values()}
    if node.domain or subgraphs_of(node) or node.op_type in _TIED_TO_THEIR_TYPES or "dtype" in node.attributes:
        return None
    if node.op_type == "Gather" and constant_of(node.inputs[0]) is not None:  # An embedding would double in size.
        return None
    if ir.DataType.UNDEFINED in types or _HALF not in (types if node.op_type == "Cast" else inputs.values()):
        return None
    if _FLOAT in types and node.op_type not in ("Cast", "Resize"):  # The way back would round its FP32 operands too.
        return None
    return [i for i in inputs if inputs[i] == _HALF], [i for i in outputs if outputs[i] == _HALF]
