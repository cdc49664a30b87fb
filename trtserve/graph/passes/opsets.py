"""Convert a model to an opset that a backend or a lowering supports. Call `lift_constants` on it first."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter

from trtserve.core.errors import ModelError
from trtserve.core.tensors import Array
from trtserve.graph.edit import Editor
from trtserve.graph.passes import legacy_opsets
from trtserve.graph.passes.fold_constants import known_content
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import ShapeInference, infer_with_subgraphs
from trtserve.graph.weights import large_weights, without_weights

_CONVERTER_ERRORS = (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError)
_CHANGED_IN = {"Resize": 11, "Hardmax": 13}  # The opset in which each operator's semantics changed.


def convert(model: ir.Model, newest: int) -> tuple[ir.Model, str | None]:
    """Return the model at the nearest opset from 7 to `newest`, and a note if its own is outside that range."""
    current = model.opset_imports.get("", newest)
    if current < legacy_opsets.FIRST_MODERN_OPSET:
        legacy_opsets.upgrade(model)
        return model, f"opset {current} was upgraded to {legacy_opsets.FIRST_MODERN_OPSET}"
    if current <= newest:
        return model, None
    try:
        return _converted(model, newest), f"opset {current} was lowered to {newest}, the newest that this backend runs"
    except _CONVERTER_ERRORS as error:
        return model, f"opset {current} is newer than this backend's {newest}, and could not be lowered ({_why(error)})"


def upgrade(model: ir.Model, opset: int) -> ir.Model:
    """Upgrade a model from opset 7 or later to `opset`, preserving its results."""
    current, facts = model.opset_imports[""], ShapeInference(model)
    for node in model.graph:  # Declare ranks, or the converter wraps each softmax in two reshapes.
        value = node.inputs[0] if node.op_type in ("LogSoftmax", "Softmax") else None
        if value is not None and value.shape is None and (fact := facts[value]).dtype and fact.shape is not None:
            value.type, value.shape = ir.TensorType(ir.DataType(fact.dtype)), ir.Shape([None] * len(fact.shape))
    try:
        upgraded = _converted(model, opset)
    except _CONVERTER_ERRORS as error:
        raise ModelError(
            f"cannot upgrade opset {current} to {opset} ({_why(error)}): export the model at opset {opset} or later"
        ) from None
    _preserve_semantics(upgraded, current, opset)
    return upgraded


def is_nearest_resize(node: ir.Node) -> bool:
    return operator_of(node) == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"


def _preserve_semantics(model: ir.Model, old: int, new: int) -> None:
    """Restore the semantics of Resize and Hardmax, which ONNX's converter changes silently."""
    changed = [operator for operator, opset in _CHANGED_IN.items() if old < opset <= new]
    if not (nodes := [node for node in model.graph.all_nodes() if operator_of(node) in changed]):
        return
    editor, facts = Editor(model), infer_with_subgraphs(model)
    for node in nodes:
        if node.op_type == "Resize":
            _keep_old_coordinates(node, known_content(node.inputs[2], facts), editor, only_enlarges=old < 10)
        else:
            _keep_flattening(node, editor, facts)


def _keep_old_coordinates(resize: ir.Node, scales: Array | None, editor: Editor, *, only_enlarges: bool) -> None:
    """Before opset 11, a nearest Resize rounds up on the axes that it shrinks, and down on the others."""
    asymmetric = {"coordinate_transformation_mode": "asymmetric"}
    may_shrink = not only_enlarges if scales is None else bool(scales.min() < 1)
    may_enlarge = scales is None or bool(scales.max() > 1)
    if may_shrink and may_enlarge and is_nearest_resize(resize):
        one = editor.constant(f"{resize.name}/one", np.float32(1))
        down, up = (
            editor.add(resize, bound, [resize.inputs[2], one], f"{resize.name}/{bound}")
            if scales is None
            else editor.constant(f"{resize.name}/scales", limit(scales, 1))
            for bound, limit in (("Min", np.minimum), ("Max", np.maximum))
        )
        operands = [*resize.inputs[:2], down]
        shrunk = editor.add(resize, "Resize", operands, f"{resize.name}/shrink", nearest_mode="ceil", **asymmetric)
        resize.replace_input_with(0, shrunk)
        resize.replace_input_with(2, up)
        may_shrink = False
    for name, value in (*asymmetric.items(), ("nearest_mode", "ceil" if may_shrink else "floor")):
        resize.attributes.add(ir.AttrString(name, value))


def _keep_flattening(hardmax: ir.Node, editor: Editor, facts: ShapeInference) -> None:
    """Before opset 13, Hardmax flattens all the axes from `axis` on into one."""
    x, axis = hardmax.inputs[0], hardmax.attributes.get_int("axis", 1)
    assert x is not None
    if axis != -1 and axis != len(facts[x].shape or ()) - 1:
        shape = editor.add(hardmax, "Shape", [x], f"{hardmax.name}/Shape")
        hardmax.replace_input_with(0, editor.add(hardmax, "Flatten", [x], f"{hardmax.name}/Flatten", axis=axis))
        editor.follow(hardmax.outputs[0], "flat", "Reshape", shape)
    hardmax.attributes.add(ir.AttrInt64("axis", -1))


def _converted(model: ir.Model, opset: int) -> ir.Model:
    converted = ir.serde.deserialize_model(version_converter.convert_version(without_weights(model), opset))
    for name, tensor in large_weights(model).items():
        if name in converted.graph.initializers:
            converted.graph.initializers[name].const_value = tensor
    return converted


def _why(error: Exception) -> str:
    return str(error).rpartition("failed: ")[2].strip()
