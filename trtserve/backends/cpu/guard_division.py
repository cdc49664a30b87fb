"""On x86 the least integer divided by -1 traps, and ends the whole process. A request must not be able to do that."""

import numpy as np
import onnx_ir as ir

from trtserve.graph import dims
from trtserve.graph.edit import Editor, constant_of
from trtserve.graph.facts import operator_of
from trtserve.graph.inference import nested_facts
from trtserve.graph.prepare import Prepared

_TRAPPING = (ir.DataType.INT32, ir.DataType.INT64)


def guard_division(prepared: Prepared) -> Prepared:
    """Where a divisor may be -1, both operands change sign in that case. The result wraps, as NumPy's does."""
    if not _candidates(prepared.model):
        return prepared
    prepared = prepared.copy()
    editor, facts = Editor(prepared.model), nested_facts(prepared.model)
    for node, divisor in _candidates(prepared.model):
        fact, name = facts[divisor], f"{node.name}/guard"
        if fact.dtype not in _TRAPPING or (fact.elements is not None and all(map(dims.is_size, fact.elements.flat))):
            continue
        minus_one, minus_two, one = (
            editor.constant(name, np.array(n, ir.DataType(fact.dtype).numpy())) for n in (-1, -2, 1)
        )
        found = editor.add(node, "Cast", [editor.add(node, "Equal", [divisor, minus_one], name)], name, to=fact.dtype)
        sign = editor.add(node, "Add", [editor.add(node, "Mul", [found, minus_two], name), one], name)
        for index in (0, 1):
            node.replace_input_with(index, editor.add(node, "Mul", [node.inputs[index], sign], name))
    return prepared


def _candidates(model: ir.Model) -> list[tuple[ir.Node, ir.Value]]:
    return [
        (node, divisor)
        for node in model.graph.all_nodes()
        if operator_of(node) in ("Div", "Mod") and len(node.inputs) == 2 and (divisor := node.inputs[1]) is not None
        if (known := constant_of(divisor)) is None or (known == -1).any()
    ]
