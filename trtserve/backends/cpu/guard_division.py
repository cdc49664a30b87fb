"""Guard integer Div and Mod, so that a request cannot crash the process.

On x86, dividing by 0 or INT_MIN by -1 raises SIGFPE. On Arm, x / 0 gives 0. Only newer ONNX Runtime versions check.
"""

import numpy as np
import onnx_ir as ir

from trtserve.graph.edit import Editor, constant_of
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import infer_with_subgraphs

_TRAPPING = (ir.DataType.INT32, ir.DataType.INT64)


def guard_division(prepared: PreparedGraph) -> PreparedGraph:
    """Negate both operands when the divisor is -1, so that the result wraps as in NumPy.

    A divisor of 0 makes a Gather go out of bounds, which every ONNX Runtime version reports as an error.
    """
    if not _candidates(prepared.model):
        return prepared
    prepared = prepared.copy()
    editor, facts = Editor(prepared.model), infer_with_subgraphs(prepared.model)
    for node, divisor in _candidates(prepared.model):
        fact, name = facts[divisor], f"{node.name}/guard"
        if fact.dtype not in _TRAPPING or (fact.elements is not None and all(map(_is_positive, fact.elements.flat))):
            continue
        zero, minus_one, minus_two, ones = (
            editor.constant(name, np.array(n, ir.DataType(fact.dtype).numpy())) for n in (0, -1, -2, [1])
        )
        is_zero, is_minus_one = (
            editor.add(node, "Cast", [editor.add(node, "Equal", [divisor, each], name)], name, to=fact.dtype)
            for each in (zero, minus_one)
        )
        one = editor.add(node, "Gather", [ones, is_zero], f"{node.name}/divides_by_zero")
        sign = editor.add(node, "Add", [editor.add(node, "Mul", [is_minus_one, minus_two], name), one], name)
        for index in (0, 1):
            node.replace_input_with(index, editor.add(node, "Mul", [node.inputs[index], sign], name))
    return prepared


def _is_positive(element: dims.Dim) -> bool:
    return isinstance(element, int) and element > 0


def _candidates(model: ir.Model) -> list[tuple[ir.Node, ir.Value]]:
    return [
        (node, divisor)
        for node in model.graph.all_nodes()
        if operator_of(node) in ("Div", "Mod") and len(node.inputs) == 2 and (divisor := node.inputs[1]) is not None
        if (known := constant_of(divisor)) is None or (known.dtype.kind == "i" and np.isin(known, (0, -1)).any())
    ]
