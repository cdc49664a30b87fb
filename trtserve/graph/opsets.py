"""Bring a model's opset into the range that a backend runs, or that a lowering needs."""

import onnx
import onnx_ir as ir
from onnx import version_converter

from trtserve.core.errors import ModelError
from trtserve.graph import legacy_opsets
from trtserve.graph.edit import constant_of
from trtserve.graph.inference import Inference
from trtserve.graph.weights import large_weights, without_weights

_CONVERTER_ERRORS = (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError)
_FIRST_WITH_COORDINATE_MODES = 11


def convert(model: ir.Model, newest: int) -> tuple[ir.Model, str | None]:
    """The hoisted model at the nearest opset from 7 to `newest`, and a note if that was not its own."""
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
    """The hoisted model, from opset 7 or later, at a newer one."""
    current, facts = model.opset_imports[""], Inference(model)
    for node in model.graph:  # Not knowing the rank, the converter would put each of these between two reshapes.
        value = node.inputs[0] if node.op_type in ("LogSoftmax", "Softmax") else None
        if value is not None and value.shape is None and (fact := facts[value]).dtype and fact.shape is not None:
            value.type, value.shape = ir.TensorType(ir.DataType(fact.dtype)), ir.Shape([None] * len(fact.shape))
    try:
        upgraded = _converted(model, opset)
    except _CONVERTER_ERRORS as error:
        raise ModelError(
            f"cannot upgrade opset {current} to {opset} ({_why(error)}): export the model at opset {opset} or later"
        ) from None
    if current < _FIRST_WITH_COORDINATE_MODES:
        for node in upgraded.graph.all_nodes():
            if node.op_type == "Resize":
                _keep_old_coordinates(node)
    return upgraded


def _keep_old_coordinates(resize: ir.Node) -> None:
    """ONNX's converter leaves the newer defaults, which move every pixel by half."""
    scales = constant_of(resize.inputs[2])
    shrinks = scales is not None and bool(scales.min() < 1)
    if (
        shrinks
        and scales is not None
        and scales.max() > 1
        and resize.attributes.get_string("mode") in (None, "nearest")
    ):
        raise ModelError(f"cannot upgrade node {resize.name!r}, which both shrinks and enlarges: export at opset 13")
    resize.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    resize.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))


def _converted(model: ir.Model, opset: int) -> ir.Model:
    converted = ir.serde.deserialize_model(version_converter.convert_version(without_weights(model), opset))
    for name, tensor in large_weights(model).items():
        if name in converted.graph.initializers:
            converted.graph.initializers[name].const_value = tensor
    return converted


def _why(error: Exception) -> str:
    return str(error).rpartition("failed: ")[2].strip()
