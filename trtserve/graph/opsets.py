"""Bring a model's opset into the range that a backend runs."""

from collections import defaultdict

import onnx
import onnx_ir as ir
from onnx import version_converter

from trtserve.graph import legacy_opsets
from trtserve.graph.weights import large_weights, without_weights


def convert(model: ir.Model, newest: int) -> tuple[ir.Model, str | None]:
    """The hoisted model at the nearest opset from 7 to `newest`, and a note if that was not its own."""
    current = model.opset_imports.get("", newest)
    if current < legacy_opsets.FIRST_MODERN_OPSET:
        legacy_opsets.upgrade(model)
        return model, f"opset {current} was upgraded to {legacy_opsets.FIRST_MODERN_OPSET}"
    if current <= newest:
        return model, None
    try:
        lowered = version_converter.convert_version(without_weights(model, defaultdict(int)), newest)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).rpartition("failed: ")[2].strip()
        return model, f"opset {current} is newer than this backend's {newest}, and could not be lowered ({reason})"
    converted = ir.serde.deserialize_model(lowered)
    for name, tensor in large_weights(model).items():
        if name in converted.graph.initializers:
            converted.graph.initializers[name].const_value = tensor
    return converted, f"opset {current} was lowered to {newest}, the newest that this backend runs"
