"""Upgrade opsets 1 to 6 to opset 7, the oldest that any backend runs.

ONNX's own converter is not used: it puts a per-channel bias on the batch axis and a per-channel PRelu slope on the
last one, both without an error.
"""

import numpy as np
import onnx_ir as ir

from trtserve.core.errors import ModelError
from trtserve.core.text import unique_name
from trtserve.graph.shape_inference.facts import describe
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.graph.walk import tensor_names

FIRST_MODERN_OPSET = 7
_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
_DROPPED_ATTRIBUTES = ("broadcast", "consumed_inputs", "is_test", "output_sequence")


def upgrade(model: ir.Model) -> None:
    old, model.opset_imports[""] = model.opset_imports[""], FIRST_MODERN_OPSET
    facts, taken = ShapeInference(model), tensor_names(model.graph)

    def feed(node: ir.Node, index: int, new: ir.Node) -> None:
        assert node.graph is not None
        new.name = new.outputs[0].name = unique_name(f"{node.name}/{new.op_type}", taken)
        node.graph.insert_before(node, new)
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, new.outputs[0])
        facts.visit(new)

    for node in list(model.graph.all_nodes()):
        if not node.domain:
            if axes := _axes_to_append(node, facts):
                feed(node, 1, ir.node("Unsqueeze", [node.inputs[1]], {"axes": axes}))
            if node.op_type == "Reshape" and "shape" in node.attributes:
                shape = np.array(node.attributes.pop("shape").as_ints(), np.int64)
                feed(node, 1, ir.node("Constant", [], {"value": ir.tensor(shape)}))
            _update_attributes(node, old)
        facts.visit(node)


def _axes_to_append(node: ir.Node, facts: ShapeInference) -> list[int]:
    """Return the axes to append to the second operand, to turn legacy broadcasting from `axis` into NumPy's."""
    if node.op_type == "PRelu":
        axis = 1
    elif node.op_type in _BROADCASTING and "axis" in node.attributes:
        axis = node.attributes.pop("axis").as_int()
    else:
        return []
    shapes = [facts[value].shape for value in node.inputs if value is not None]
    if len(shapes) != 2 or shapes[0] is None or shapes[1] is None:
        raise ModelError(
            f"cannot upgrade {describe(node)}, whose inputs' ranks are unknown: export at opset 7 or later"
        )
    first, second = len(shapes[0]), len(shapes[1])
    if node.op_type == "PRelu" and second != 1:
        return []
    return list(range(second, first - axis if axis >= 0 else -axis))


def _update_attributes(node: ir.Node, old: int) -> None:
    attributes, operator = node.attributes, node.op_type
    for name in _DROPPED_ATTRIBUTES:
        attributes.pop(name, None)
    if operator == "Cast" and "to" in attributes and attributes["to"].type == ir.AttributeType.STRING:
        code = ir.DataType.__members__.get(attributes["to"].as_string().upper(), ir.DataType.UNDEFINED)
        attributes.add(ir.AttrInt64("to", code))
    elif operator == "Concat" and "axis" not in attributes:
        attributes.add(ir.AttrInt64("axis", 1))
    elif operator == "Pad" and "paddings" in attributes:
        attributes.add(ir.AttrInt64s("pads", attributes.pop("paddings").as_ints()))
    elif operator in ("LpPool", "GlobalLpPool") and old < 2 and (power := attributes.get_float("p", 2.0)) % 1 == 0:
        attributes.add(ir.AttrInt64("p", int(power)))
    elif operator == "Upsample" and {"height_scale", "width_scale"} <= attributes.keys():
        scales = [attributes.pop(name).as_float() for name in ("height_scale", "width_scale")]
        attributes.add(ir.AttrFloat32s("scales", [1.0, 1.0, *scales]))
        if attributes.get_string("mode") == "bilinear":
            attributes.add(ir.AttrString("mode", "linear"))
