"""The shapes that a model file records for its tensors, at given input shapes."""

from collections.abc import Mapping

import onnx_ir as ir

from trtserve.core.shapes import Shape
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.facts import TensorInfo


def recorded_facts(source: ir.Graph, inputs: Mapping[str, Shape]) -> dict[str, TensorInfo]:
    """Return the recorded shapes that hold for `inputs`. A dimension that is named as an input's gets its size."""
    named: dict[str | None, int] = {}
    chosen = []  # The sizes of the dynamic dimensions.
    for value in source.inputs:
        given = inputs.get(value.name or "", ())
        for declared, size in zip(value.shape or [ir.SymbolicDim(None)] * len(given), given, strict=False):
            if not isinstance(declared, int):
                named[declared.value] = size
                chosen.append(size)
            elif declared != size:
                return {}
    named.pop(None, None)
    facts = {}
    for number, value in enumerate(value for node in source for value in node.outputs):
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            continue
        # In a dynamic model, a static shape may be left over from the exporter's example. At batch 1 that does no harm.
        if value.shape.is_static() and chosen and {*chosen, *value.shape.numpy()[:1]} != {1}:
            continue
        shape = tuple(
            size if isinstance(size, int) and size >= 0 else named.get(str(size), dims.symbol(f"r{number}a{axis}"))
            for axis, size in enumerate(value.shape)
        )
        facts[value.name or ""] = TensorInfo(int(value.dtype or 0), shape)
    return facts


def completed(inferred: TensorInfo, recorded: TensorInfo | None) -> TensorInfo:
    """Return `inferred`, with the recorded size of each dimension that it lacks."""
    if recorded is None or recorded.shape is None:
        return inferred
    sizes = recorded.shape if inferred.shape is None else inferred.shape
    if len(sizes) != len(recorded.shape):
        return inferred
    shape = tuple(own if isinstance(own, int) else other for own, other in zip(sizes, recorded.shape, strict=True))
    return TensorInfo(inferred.dtype or recorded.dtype, shape)
