"""Bring a model's opset into the range that a backend runs."""

from collections import defaultdict

import onnx
import onnx_ir as ir
from onnx import version_converter

from trtserve.graph.weights import large_weights, without_weights


def convert(model: ir.Model, supported: range) -> tuple[ir.Model, str | None]:
    """The hoisted model at the nearest supported opset, and a note if that was not its own."""
    current = model.opset_imports.get("")
    if current is None or current in supported:
        return model, None
    target = supported[0] if current < supported[0] else supported[-1]
    proto = without_weights(model, defaultdict(int))
    if current < target:
        # The converters from before opset 7 check broadcasts against numbers. They write no size into the graph.
        for entry in proto.graph.input:
            for dim in entry.type.tensor_type.shape.dim:
                dim.dim_value = dim.dim_value or 1
    try:
        converted = ir.serde.deserialize_model(version_converter.convert_version(proto, target))
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).rpartition("failed: ")[2].strip()
        return model, (
            f"opset {current} is outside this backend's range ({supported[0]} to {supported[-1]}) "
            f"and could not be converted ({reason})"
        )
    for name, tensor in large_weights(model).items():
        if name in converted.graph.initializers:
            converted.graph.initializers[name].const_value = tensor
    declared = {value.name: value.shape for value in model.graph.inputs}
    for value in list(converted.graph.inputs):
        if value.name in declared:
            value.shape = declared[value.name]
        else:  # A weight that the converter added.
            converted.graph.inputs.remove(value)
    return converted, f"opset {current} was {'upgraded' if current < target else 'lowered'} to {target}"
