"""Output shapes for the operators where ONNX's own inference loses symbols or misses a conflict."""

import math
from collections.abc import Callable

from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.dims import Dim, Dims
from trtserve.graph.shape_inference.facts import Conflict, NodeContext, UnknownValue, whole_numbers

CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "DeformConv": 1, "QLinearConv": 3}  # Weights' operand.
_TO_THE_END = 2**31 - 1


def _reshape(site: NodeContext) -> Dims:
    target = site.sizes(1, "shape") or []
    source = site.fact(0).shape
    if source is None:
        return tuple(site.new_symbol() if dim in (0, -1) else dim for dim in target)
    copies_zero = not site.attribute("allowzero", 0)
    shape = [source[axis] if dim == 0 and copies_zero else dim for axis, dim in enumerate(target)]
    total = dims.product(source)
    if -1 in shape:
        rest = dims.product(dim for dim in shape if dim != -1)
        quotient = dims.divide_exactly(total, rest)
        if quotient is not None or not (isinstance(total, int) and isinstance(rest, int)):
            shape[shape.index(-1)] = _inexact_quotient(total, rest) if quotient is None else quotient
            return tuple(shape)
    elif not dims.surely_differ(total, dims.product(shape)):
        return tuple(shape)
    fixed = f", which fixes the first dimension at {target[0]}" if target and isinstance(target[0], int) else ""
    if not target or not source or target[0] in (0, -1, source[0]):
        fixed = ""
    raise Conflict(f"it reshapes {dims.show(source)} to {dims.show(target)}{fixed}")


def _inexact_quotient(total: Dim, rest: Dim) -> Dim:
    total_per_row, rest_per_row = dims.per_row(total), dims.per_row(rest)
    if total_per_row is not None and rest_per_row is not None:
        return dims.opaque("div", total_per_row, rest_per_row)
    return dims.opaque("div", total, rest)


def _flatten(site: NodeContext) -> Dims:
    axis = site.axis(1)
    return dims.product(site.shape()[:axis]), dims.product(site.shape()[axis:])


def _expand(site: NodeContext) -> Dims:
    source, target = site.shape(), tuple(site.elements(1).flat)
    rank = max(len(source), len(target))
    shape: list[Dim] = []
    for have, want in zip((1,) * (rank - len(source)) + source, (1,) * (rank - len(target)) + target, strict=True):
        if have in (1, want) or want == 1:
            shape.append(have if want == 1 else want)
        elif isinstance(have, int) and isinstance(want, int):
            raise Conflict(f"it expands {dims.show(source)} to {dims.show(target)}")
        else:
            shape.append(dims.opaque("broadcast", have, want))
    return tuple(shape)


def _slice(site: NodeContext) -> Dims:
    shape = list(site.shape())
    for axis, (start, end, step) in site.slices().items():
        size = shape[axis]
        if start == 0 and step == 1 and (end == size or (isinstance(end, int) and end >= _TO_THE_END)):
            continue
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            shape[axis] = len(range(size)[max(start, -size) : end : step])
        else:
            shape[axis] = dims.opaque("slice", size, start, end, step)
    return tuple(shape)


def _pad(site: NodeContext) -> Dims:
    pads = site.pads()
    return tuple(dims.add(size, dims.add(*pads.get(axis, (0, 0)))) for axis, size in enumerate(site.shape()))


def _tile(site: NodeContext) -> Dims:
    return tuple(dims.multiply(*pair) for pair in zip(site.shape(), site.elements(1).flat, strict=True))


def _resize(site: NodeContext) -> Dims:
    shape = list(site.shape())
    axes = site.attribute("axes") or range(len(shape))
    if site.has(3) and site.shape(3) != (0,):
        stretches = site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
        sizes, before = list(site.elements(3).flat), [shape[axis] for axis in axes]
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size if stretches else dims.opaque(f"aspect{axis}", *before, *sizes)
        return tuple(shape)
    scales = site.attribute("scales")
    if scales is None:
        constant = site.fact(2 if site.has(2) else 1).constant
        if constant is None:
            raise UnknownValue
        scales = constant.numpy().tolist()
    for axis, scale in zip(axes, scales, strict=True):
        # A fractional scale stays symbolic, since the runtime rounds it in single precision.
        whole = math.isfinite(scale) and scale == int(scale)
        shape[axis] = dims.multiply(shape[axis], int(scale)) if whole else dims.opaque(f"scale{scale}", shape[axis])
    return tuple(shape)


def _pool(site: NodeContext) -> Dims:
    """Handle ceil_mode. Before opset 22, ONNX counts a last window that starts in the padding, but no runtime does."""
    if not site.attribute("ceil_mode", 0) or site.attribute("auto_pad", "NOTSET") != "NOTSET":
        raise UnknownValue
    shape, kernel = list(site.shape()), site.attribute("kernel_shape")
    strides, dilations = (site.attribute(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    pads = site.attribute("pads", [0] * 2 * len(kernel))
    for index, size in enumerate(shape[2:]):
        if not isinstance(size, int):
            shape[index + 2] = dims.opaque("pool", size, kernel[index], strides[index], dilations[index], *pads)
            continue
        spare = size + pads[index] + pads[index + len(kernel)] - (kernel[index] - 1) * dilations[index] - 1
        steps = -(-spare // max(1, strides[index]))
        shape[index + 2] = steps + (steps * strides[index] < size + pads[index])
    return tuple(shape)


def _convolution(site: NodeContext) -> Dims:
    """Check that the weights fit the input, which ONNX does not. The output shape is left to ONNX."""
    given, weights, groups = site.shape(), site.shape(CONVOLUTIONS[site.node.op_type]), site.attribute("group", 1)
    is_transposed = site.node.op_type == "ConvTranspose"
    channels = weights[0] if is_transposed else dims.multiply(weights[1], groups)
    if dims.surely_differ(given[1], channels):
        raise Conflict(
            f"its weights {dims.show(weights)} in {groups} group(s) need {channels} input channels, "
            f"and its input is {dims.show(given)}"
        )
    if not is_transposed and site.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID"):
        kernel = whole_numbers(weights[2:])
        pads, dilations = site.attribute("pads", [0] * 2 * len(kernel)), site.attribute("dilations", [1] * len(kernel))
        for axis, size in enumerate(given[2:]):
            if isinstance(size, int) and size + sum(pads[axis :: len(kernel)]) <= (kernel[axis] - 1) * dilations[axis]:
                raise Conflict(f"its input {dims.show(given)} is too small for its kernel {kernel}")
    raise UnknownValue


def _gemm(site: NodeContext) -> Dims:
    rows, inner = site.shape(0)[:: -1 if site.attribute("transA", 0) else 1]
    other_inner, columns = site.shape(1)[:: -1 if site.attribute("transB", 0) else 1]
    if dims.surely_differ(inner, other_inner):
        raise Conflict(f"it multiplies {dims.show((rows, inner))} by {dims.show((other_inner, columns))}")
    return rows, columns


SHAPE_RULES: dict[str, Callable[[NodeContext], Dims]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "ConstantOfShape": lambda site: tuple(site.elements(0).flat),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gemm": _gemm,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
    "Upsample": _resize,
}

# The output of these has the type and shape of their first input. ONNX infers neither, in at least one opset.
LIKE_FIRST_INPUT = {
    *(f"com.microsoft.{name}" for name in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")),
    *("GroupNormalization", "MeanVarianceNormalization"),
}
# ONNX infers nothing for these before the given opset, whose rule also holds for the older ones.
INFERRED_FROM_OPSET = {"Compress": 11, "GreaterOrEqual": 16, "LessOrEqual": 16}
