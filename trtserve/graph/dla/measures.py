"""Functions that measure the properties of a layer that the DLA restricts, such as its kernel size."""

import math
from collections.abc import Callable

import onnx_ir as ir

from trtserve.graph.dla.layer import DlaLayer, batch_axes, batch_size, is_resized_by_sizes, resize_scales, values_of
from trtserve.graph.dla.limits import MeasuredValue
from trtserve.graph.edit import producer_of
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.facts import UnknownValue, whole_numbers

CHANNEL_AXIS = "the channel axis"
_COMPARISONS = ("Equal", "Greater", "Less")
_DATA_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UNDEFINED)
_LONG_SIDES = (64, 96, 128)
_SLOW_SQUARES = range(23, 33)
_BANK_BYTES, _BANK_ENTRIES, _ATOM_BYTES, _ATOMS_PER_ENTRY = 32768, 256, 32, 4

Measure = Callable[[DlaLayer], MeasuredValue]
SizeMeasure = Callable[[DlaLayer], tuple[int, ...]]


def attribute(name: str, default: int | None = None) -> Measure:
    return lambda layer: layer.site.attribute(name, default)


def computed(*inputs: int) -> Measure:
    return lambda layer: "computed in each run" if any(map(layer.is_computed, inputs)) else None


def precision(layer: DlaLayer) -> str:
    return layer.precision.upper()


def other_data_type(layer: DlaLayer) -> str | None:
    tensors = layer.operands() + ([] if layer.site.node.op_type in _COMPARISONS else layer.results())
    return next((_type_name(fact.dtype) for fact in tensors if fact.dtype not in _DATA_TYPES), None)


def _type_name(dtype: int) -> str:
    return {"FLOAT": "FP32", "FLOAT16": "FP16"}.get(name := ir.DataType(dtype).name, name)


def dynamic_shape(layer: DlaLayer) -> str | None:
    for fact in (*layer.operands(), *layer.results()):
        if fact.shape is None:
            return "unknown"
        if not all(isinstance(size, int) for size in fact.shape):
            return dims.show(fact.shape)
    return None


def _shapes(layer: DlaLayer) -> list[list[int]]:
    return [whole_numbers(fact.shape or ()) for fact in (*layer.operands(), *layer.results())]


def batch(layer: DlaLayer) -> int:
    return max(map(batch_size, _shapes(layer)))


def largest_dimension(layer: DlaLayer) -> int:
    return max(size for shape in _shapes(layer) for size in shape[batch_axes(len(shape)) :])


def rank(layer: DlaLayer) -> int:
    return layer.site.rank()


def input_count(layer: DlaLayer) -> int | None:
    count = len(layer.site.inputs)
    return count if count < 2 else None


# Convolution and pooling


def spatial_axes(layer: DlaLayer) -> int:
    return layer.site.rank() - 2


def kernel(layer: DlaLayer) -> tuple[int, ...]:
    return tuple(layer.site.attribute("kernel_shape") or layer.shape(1)[2:])


def strides(layer: DlaLayer) -> tuple[int, ...]:
    return tuple(layer.site.attribute("strides") or [1] * len(kernel(layer)))


def dilations(layer: DlaLayer) -> tuple[int, ...]:
    return tuple(layer.site.attribute("dilations") or [1] * len(kernel(layer)))


def _spans(layer: DlaLayer) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel(layer), dilations(layer), strict=True)]


def padding(layer: DlaLayer) -> tuple[int, ...]:
    """Return the padding before each axis, then after each, including what `auto_pad` or `output_shape` implies."""
    site, mode = layer.site, layer.site.attribute("auto_pad", "NOTSET")
    if not mode.startswith("SAME") and site.attribute("output_shape") is None:
        return tuple(site.attribute("pads") or [0] * 2 * len(kernel(layer)))
    wide, narrow = layer.shape()[2:], layer.result_shape()[-len(kernel(layer)) :]
    if site.node.op_type == "ConvTranspose":
        wide, narrow = narrow, wide
    sizes = zip(wide, narrow, strides(layer), _spans(layer), strict=True)
    totals = [max(0, (steps - 1) * stride + span - size) for size, steps, stride, span in sizes]
    before = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    return (*before, *(total - first for total, first in zip(totals, before, strict=True)))


def output_padding(layer: DlaLayer) -> tuple[int, ...]:
    return tuple(layer.site.attribute("output_padding", ()))


def padding_beyond_kernel(layer: DlaLayer) -> str | None:
    pairs = zip(padding(layer), kernel(layer) * 2, strict=True)
    return next((f"{pad} on a kernel of {size}" for pad, size in pairs if pad >= size), None)


def buffer_banks(layer: DlaLayer) -> int:
    """Count the convolution buffer banks needed for one kernel's weights and the input rows that it covers."""
    _, channels, _, width = layer.shape()
    column_bytes = channels * (1 if layer.precision == "int8" else 2)
    # NVIDIA first rounds the weights up to 128 bytes, which cannot change the count, as a bank is a multiple of that.
    weight_banks = math.ceil(column_bytes * math.prod(kernel(layer)) / _BANK_BYTES)
    row_entries = math.ceil(math.ceil(column_bytes / _ATOM_BYTES) * width / _ATOMS_PER_ENTRY)
    return weight_banks + math.ceil(row_entries * _spans(layer)[0] / _BANK_ENTRIES)


def unless_long_strip(sides: SizeMeasure) -> Measure:
    return lambda layer: None if min(found := sides(layer)) == 1 and max(found) in _LONG_SIDES else found


def if_slow_square(sides: SizeMeasure) -> Measure:
    return lambda layer: found if len(set(found := sides(layer))) == 1 and found[0] in _SLOW_SQUARES else None


def excluded_padding(layer: DlaLayer) -> MeasuredValue:
    return padding(layer) if any(padding(layer)) and not layer.site.attribute("count_include_pad", 0) else None


def weight_rank(layer: DlaLayer) -> int | None:
    return None if layer.is_computed(1) else layer.site.rank(1)


# Activations


def clip_bound(index: int, name: str, default: float) -> Measure:
    def measure(layer: DlaLayer) -> float | str:
        if not layer.site.has(index):
            return float(layer.site.attribute(name, default))
        try:
            return values_of(layer.site.node.inputs[index])[0]
        except UnknownValue:
            return "computed"

    return measure


def _softmax_axis(layer: DlaLayer) -> int:
    return layer.site.axis(-1 if layer.site.opset >= 13 else 1)


def softmax_batch_axis(layer: DlaLayer) -> int | None:
    return axis if (axis := _softmax_axis(layer)) < batch_axes(layer.site.rank()) else None


def repeated_softmax_length(layer: DlaLayer) -> int | None:
    """Return the number of values normalized together, if one sample has several such groups."""
    shape, axis = layer.shape(), _softmax_axis(layer)
    length = shape[axis] if layer.site.opset >= 13 else math.prod(shape[axis:])
    groups = math.prod(shape[batch_axes(len(shape)) :]) // max(length, 1)
    return length if groups > 1 else None


# Comparisons and casts


def non_cast_consumer(layer: DlaLayer) -> str | None:
    result = layer.site.node.outputs[0]
    others = [reader.op_type for reader in result.consumers() if reader.op_type != "Cast"]
    return "an output" if result.is_graph_output() else next(iter(others), None)


def unsupported_cast(layer: DlaLayer) -> str | None:
    target = layer.site.attribute("to")
    if producer_of(layer.site.node.inputs[0], *_COMPARISONS) in layer.earlier_on_dla and target in _DATA_TYPES:
        return None
    return f"{_type_name(layer.site.fact(0).dtype)} to {_type_name(target)}"


def dequantized_input(layer: DlaLayer) -> str | None:
    for value in layer.site.node.inputs:
        if producer := producer_of(value, "DequantizeLinear"):
            return repr(producer.name)
    return None


# Moving data


def concat_axis(layer: DlaLayer) -> str:
    axis = layer.site.axis(1)
    from_end = layer.site.rank() - axis
    return CHANNEL_AXIS if from_end == 3 else f"axis {axis} of a {layer.site.rank()}-D tensor"


def resize_sizes(layer: DlaLayer) -> str | None:
    if is_resized_by_sizes(layer.site):
        return "output sizes"
    return "computed scales" if layer.is_computed(2 if layer.site.has(2) else 1) else None


def batch_and_channel_scales(layer: DlaLayer) -> MeasuredValue:
    return tuple(resize_scales(layer.site)[:2])


def fractional_scales(layer: DlaLayer) -> MeasuredValue:
    scales = tuple(resize_scales(layer.site)[2:])
    return None if all(float(scale).is_integer() for scale in scales) else scales


def spatial_scales(mode: str) -> Measure:
    return lambda layer: tuple(resize_scales(layer.site)[2:]) if _resize_mode(layer) == mode else None


def _resize_mode(layer: DlaLayer) -> str:
    return str(layer.site.attribute("mode", "nearest"))


def sampling(layer: DlaLayer) -> str:
    """Return "MODE/COORDINATE_TRANSFORMATION", followed by "/ROUNDING" for nearest mode."""
    site, mode = layer.site, _resize_mode(layer)
    is_old = site.opset < 11
    coordinates = site.attribute("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    if coordinates == "pytorch_half_pixel":  # The two differ only where a result has one pixel.
        coordinates = "half_pixel"
    rounding = site.attribute("nearest_mode", "floor" if is_old else "round_prefer_floor")
    return "/".join((mode, coordinates, rounding) if mode == "nearest" else (mode, coordinates))


def steps(layer: DlaLayer) -> MeasuredValue:
    return tuple(whole_numbers([step for _, _, step in layer.site.slices().values()]))


def changed_batch(layer: DlaLayer) -> str | None:
    before = layer.shape()[0]
    after = next((fact.shape[0] for fact in layer.results() if fact.shape and fact.shape[0] != before), before)
    return None if after == before else f"{before} to {after}"


def ranks(layer: DlaLayer) -> MeasuredValue:
    return layer.site.rank(), len(layer.result_shape())


def moved_batch(layer: DlaLayer) -> MeasuredValue:
    order = tuple(layer.site.attribute("perm") or reversed(range(layer.site.rank())))
    return order if order[0] != 0 else None
