"""A floating-point ONNX model with layer precisions and INT8 ranges, for a weakly typed TensorRT build."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtserve.core.schemes import FP32
from trtserve.core.text import quoted
from trtserve.graph.edit import Editor, input_of
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints, remove_dead_nodes
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.precision.calibration.cache import write_cache

MODEL, CACHE = "model.onnx", "calibration.cache"
NEWEST_OPSET = 17  # The newest that TensorRT 8.4 to 8.6 parse.
AXES_AS_INPUT_FROM = 13  # The opset in which the axes of ReduceSum and Unsqueeze became an input.


def layer_pins(model: ir.Model, hints: TypeHints) -> dict[str, str]:
    """Return the precision by layer name. Rename in `model` any layer whose name trtexec would misparse."""
    editor, pins = Editor(model), {}
    for node in list(model.graph.all_nodes()):
        precision = hints.pins.get(node.name or "")
        # TensorRT rejects a precision on an integer layer. It makes each constant a layer, named as its initializer.
        if precision is not None and node.name in hints.float_results:
            operands = node.inputs if precision == FP32 and node.op_type not in WEIGHTED else ()
            constants = [
                each for each in operands if each and each.const_value and each.const_value.dtype == ir.DataType.FLOAT
            ]
            pinned: list[ir.Node | ir.Value] = [node, *constants]
            for named in pinned:
                if (plain := re.sub(r"[^\w./-]", "_", named.name or "", flags=re.ASCII)) != named.name:
                    named.name = editor.new_name(plain)
                pins[named.name or ""] = precision
    return pins


def write_ranges(folder: Path, hints: TypeHints) -> None:
    write_cache(folder / CACHE, {name: limit / 127 for name, limit in hints.ranges.items()}, "entropy")


def range_notes(graph: PreparedGraph, hints: TypeHints) -> list[str]:
    nodes = [origin for name in hints.unranged for origin in graph.stands_for[name]]
    note = f"{quoted(nodes, 5)} will not be INT8: with a calibration cache, a layer's output needs a range too"
    return [note] if hints.unranged else []


def expand_operators(graph: PreparedGraph, hints: TypeHints) -> TypeHints:
    """Expand in place the operators that TensorRT 8.5 lacks, or parses into layers that trtexec cannot name.

    The new nodes square values, which may overflow FP16, so the returned hints pin them to FP32.
    """
    model = graph.model
    opset, facts, editor = model.opset_imports.get("", 0), infer_with_subgraphs(model), Editor(model)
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
    if "axes" in attributes and opset >= AXES_AS_INPUT_FROM:
        operands.append(editor.constant(f"{node.name}/axes", np.array(attributes.pop("axes"), np.int64)))
    total = editor.add(node, "ReduceSum", operands, f"{node.name}/ReduceSum", **attributes)
    return editor.add(node, "Sqrt", [total], f"{node.name}/Sqrt") if node.op_type == "ReduceL2" else total
