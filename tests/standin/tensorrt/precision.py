"""The precision of each node in a weakly typed build: always the lowest that the settings allow."""

from . import dtypes
from .graph import PRODUCTS, QDQ
from .library import RefusedError

FLAG_FOR = {"HALF": "FP16", "BF16": "BF16", "INT8": "INT8"}
WEAK_FLAGS = {
    "FP16",
    "BF16",
    "INT8",
    "FP8",
    "INT4",
    "FP4",
    "OBEY_PRECISION_CONSTRAINTS",
    "PREFER_PRECISION_CONSTRAINTS",
}


def ranges_of(network):
    return {name: max(map(abs, each._range)) for name, each in network._tensors.items() if each._range}


def choose(network, config, layers_of, on_dla):
    """The rounding and the quantized inputs of each node, as the interpreter takes them."""
    flags, graph = config._flags, network._graph
    if network._strong:
        if forbidden := sorted(flags & WEAK_FLAGS):
            raise RefusedError(f"BuilderFlag::k{forbidden[0]} cannot be set for a strongly typed network.")
        return {}, {}
    _check_constraints(network, flags)
    implicit = _implicit_int8(network, flags)
    ranges, rounding, quantized = ranges_of(network), {}, {}
    for node in graph.walk():
        if graph.shape_tensors.issuperset(node.outputs):
            continue
        pin = _pin(layers_of[node.name]) if "OBEY_PRECISION_CONSTRAINTS" in flags else None
        lowest = "HALF" if "FP16" in flags or node.name in on_dla else "BF16" if "BF16" in flags else None
        if pin != "FLOAT" and lowest and not (node.op in QDQ and node.outputs[0] in graph.folded):
            rounding[node.name] = pin if pin in dtypes.FLOATS else lowest
        if implicit and node.op in PRODUCTS and pin not in dtypes.FLOATS:
            activations = [name for name in (*node.inputs[:2], *node.outputs) if name not in graph.folded]
            if all(name in ranges for name in activations):
                quantized[node.name] = {name: ranges[name] if name in activations else None for name in node.inputs[:2]}
    return rounding, quantized


def _pin(layers):
    """A precision holds only with the same type on every float output."""
    types = {layer._precision for layer in layers}
    for layer in layers:
        types |= {
            layer._output_types.get(place) for place, each in enumerate(layer._outputs) if each._dtype in dtypes.FLOATS
        }
    return types.pop() if len(types) == 1 else None


def _check_constraints(network, flags):
    if {"OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS"} <= flags:
        raise RefusedError("kOBEY_PRECISION_CONSTRAINTS and kPREFER_PRECISION_CONSTRAINTS exclude each other.")
    for layer in network._layers:
        for dtype in (layer._precision, *layer._output_types.values()):
            if (flag := FLAG_FOR.get(dtype)) and flag not in flags:
                name = flag.lower()
                raise RefusedError(
                    f"{name} precision has been set for a layer, but {name} is not configured in the builder"
                )
        has_floats = any(each._dtype in dtypes.FLOATS for each in (*layer._inputs, *layer._outputs))
        if layer._precision in dtypes.FLOATS and not has_floats:
            raise RefusedError(f"{layer.name}: cannot use precision {layer._precision.title()} on a layer of integers")
        for place, dtype in layer._output_types.items():
            if dtype in dtypes.FLOATS and (actual := layer._outputs[place]._dtype) not in dtypes.FLOATS:
                raise RefusedError(f"{layer.name}: output {place} of type {actual.title()} cannot be {dtype.title()}")


def _implicit_int8(network, flags):
    graph, library = network._graph, network._library
    quantizers = [node for node in graph.walk() if node.op in QDQ]
    stored = {network._tensors[(node.outputs, node.inputs)[QDQ.index(node.op)][0]]._dtype for node in quantizers}
    if "INT8" in stored and "INT8" not in flags:
        raise RefusedError(
            "Int8 precision has been set for a layer or layer output, but int8 is not configured in the builder"
        )
    if quantizers or "INT8" not in flags:
        return False
    if not ranges_of(network):
        raise RefusedError("Calibration failure occurred with no scaling factors detected.")
    for name, tensor in network._tensors.items():
        if tensor._dtype in dtypes.FLOATS and not tensor._range and name not in graph.folded:
            library.log(
                "WARNING",
                f"Missing scale and zero-point for tensor {name}, expect fall back to non-int8 implementation",
            )
    return True
