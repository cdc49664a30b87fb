"""Spell out the operators that the parser of TensorRT 8.5 lacks, or turns into layers that trtexec cannot name."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtserve.graph.edit import Editor, input_of
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints, remove_dead_nodes
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import nested_facts
from trtserve.precision.plan import FP32

NEWEST_OPSET = 17  # Of TensorRT 8.4 to 8.6.
_AXES_AS_INPUT_FROM = 13  # For ReduceSum.


def spell_out(graph: PreparedGraph, hints: TypeHints) -> TypeHints:
    """Change `graph` in place. Where FP16 is allowed, the new nodes square values, and so are pinned to FP32."""
    model = graph.model
    opset, facts, editor = model.opset_imports.get("", 0), nested_facts(model), Editor(model)
    before = {node.name for node in model.graph.all_nodes()}
    for node in list(model.graph.all_nodes()) if opset <= NEWEST_OPSET else ():
        operator, x = operator_of(node), input_of(node, 0)
        if x is None or facts[x].dtype != ir.DataType.FLOAT or (shape := facts[x].shape) is None:
            continue
        if operator == "LayerNormalization" and not any(
            each.uses() or each.is_graph_output() for each in node.outputs[1:]
        ):
            editor.take_over(node.outputs[0], _layer_norm(editor, node, x, len(shape)))
        elif operator in ("ReduceL2", "ReduceSumSquare") and node.name in hints.pins:
            editor.take_over(node.outputs[0], _sum_of_squares(editor, node, x, opset))
    remove_dead_nodes(model.graph)
    added = [node.name or "" for node in model.graph.all_nodes() if node.name not in before and hints.fp16]
    return replace(hints, pins=hints.pins | dict.fromkeys(added, FP32), float_results=hints.float_results | {*added})


def _layer_norm(editor: Editor, node: ir.Node, x: ir.Value, rank: int) -> ir.Value:
    def add(operator: str, *inputs: ir.Value | None, **attributes: list[int]) -> ir.Value:
        return editor.add(node, operator, inputs, f"{node.name}/{operator}", **attributes)

    axes = list(range(node.attributes.get_int("axis", -1) % rank, rank))
    epsilon = editor.constant(f"{node.name}/epsilon", np.float32(node.attributes.get_float("epsilon", 1e-5)))
    centered = add("Sub", x, add("ReduceMean", x, axes=axes))
    variance = add("ReduceMean", add("Mul", centered, centered), axes=axes)
    scaled = add("Mul", add("Div", centered, add("Sqrt", add("Add", variance, epsilon))), node.inputs[1])
    return scaled if input_of(node, 2) is None else add("Add", scaled, node.inputs[2])


def _sum_of_squares(editor: Editor, node: ir.Node, x: ir.Value, opset: int) -> ir.Value:
    operands = [editor.add(node, "Mul", [x, x], f"{node.name}/Mul")]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if "axes" in attributes and opset >= _AXES_AS_INPUT_FROM:
        operands.append(editor.constant(f"{node.name}/axes", np.array(attributes.pop("axes"), np.int64)))
    total = editor.add(node, "ReduceSum", operands, f"{node.name}/ReduceSum", **attributes)
    return editor.add(node, "Sqrt", [total], f"{node.name}/Sqrt") if node.op_type == "ReduceL2" else total
