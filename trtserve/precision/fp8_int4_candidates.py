"""Choose and calibrate the layers that can be FP8 or INT4, and say why the others cannot."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtserve.core.config import BuilderConfig, requested
from trtserve.core.errors import InputError, NothingToQuantizeError
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.schemes import FP8, INT4, SCHEMES
from trtserve.core.shapes import Shape
from trtserve.core.text import listed
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.precision.calibration.cache import read_cache
from trtserve.precision.calibration.calibrator import Calibrator
from trtserve.precision.calibration.fp8_int4 import FP8_LIMIT, fp8_weights, int4_weights
from trtserve.precision.calibration.int8 import after_unseen_branches
from trtserve.precision.calibration.ranges import Histogram
from trtserve.precision.calibration.rounding import InputMoments
from trtserve.precision.int8_reasons import reasons_by_source_node, unquantizable_layers
from trtserve.precision.layers import WeightedLayer, layers_of, output_axis
from trtserve.precision.plan import PrecisionPlan, RoundedWeights, TensorRange

_ROUNDERS = {FP8: fp8_weights, INT4: int4_weights}
_FP8_CHANNELS, _FP8_KERNEL = 16, 32  # NVIDIA's ModelOpt documents these limits on FP8 convolutions.
_NARROWEST_INT4 = 16
_SMALLEST_RANGE, _LARGEST_RANGE = 1e-12, 1e30


def capable_layers(graph: ir.Graph, precision: str) -> list[str]:
    """Return the layers that have an FP8 or an INT4 form, and so may be pinned to it."""
    return [name for name, layer in layers_of(graph).items() if not _obstacle(layer, precision)]


def find_layer_candidates(
    precision: str,
    graph: PreparedGraph,
    base: PrecisionPlan,
    fixed: Collection[str],
    config: BuilderConfig,
    calibrator: Calibrator | None,
    build_log: BuildLog,
) -> tuple[PrecisionPlan, list[str]]:
    """Return `base` with the weights and ranges of every FP8 or INT4 candidate, and the candidates with no pin."""
    model, scheme = graph.model, SCHEMES[precision]
    layers, free, left = layers_of(model.graph), [], {}
    if precision in requested(config):
        whys = {
            name: _obstacle(each, precision) or why_unsuited(precision, each.node, each.weights.shape)
            for name, each in layers.items()
        }
        free = [name for name, why in whys.items() if not why and name not in fixed]
        left = {name: why for name, why in whys.items() if why}
        left |= unquantizable_layers(model.graph, infer_with_subgraphs(model))
    chosen = [layers[name] for name in (*free, *base.nodes_in(precision))]
    inputs = [layer.input.name or "" for layer in chosen if scheme.needs_ranges]
    histograms, weights = _measure(precision, model, inputs, chosen, calibrator)
    ranges = _ranges(inputs, histograms, config, build_log) if inputs else {}
    unranged = {
        layer.name: f"{layer.input.name!r} has no range, or held only zeros, NaN or infinity"
        for layer in chosen
        if scheme.needs_ranges and layer.input.name not in ranges
    }
    if scheme.needs_ranges:
        uncovered = after_unseen_branches(model.graph, [layer.name for layer in chosen], {*histograms, *ranges})
        unranged = {name: uncovered[name] for name in free if name in uncovered} | unranged
    if failed := [f"{name!r}: {why}" for name, why in unranged.items() if name in base.pinned]:
        raise InputError(f"{option('layer_precision')} sets FP8 on nodes with no range. Leave out:{listed(failed)}")
    free = [name for name in free if name not in unranged]
    base = replace(base, reasons=unranged | left | base.reasons)
    if not free and not base.nodes_in(precision):
        raise _nothing_to_quantize(precision, reasons_by_source_node(graph, base))
    if calibrator is None and precision == INT4:
        remedy = f"{option('calib', 'DATA')} makes it much smaller, and measures it"
        build_log.warn(f"with no data, INT4 weights are rounded to nearest, which can give a large error: {remedy}")
    rounded = base.rounded | {precision: weights}
    return replace(base, ranges=base.ranges | ranges, rounded=rounded), free


def why_unsuited(precision: str, node: ir.Node, shape: Shape) -> str | None:
    """Return why a layer with weights of this shape gets FP8 or INT4 only by a pin, or not even then."""
    if why := _lacking_kernel(precision, node, shape):
        return why
    if precision == INT4:
        is_narrow = shape[1 - output_axis(node)] < _NARROWEST_INT4
        return "its rows are too short for INT4 blocks to save memory" if is_narrow else None
    if node.op_type != "Conv":
        return None
    outputs, inputs, *kernel = shape
    if node.attributes.get_int("group", 1) > 1:
        return "TensorRT has no FP8 kernel for a grouped or depthwise convolution"
    if outputs % _FP8_CHANNELS or inputs % _FP8_CHANNELS:
        return f"TensorRT's FP8 convolutions need input and output channels in multiples of {_FP8_CHANNELS}"
    return f"TensorRT's FP8 kernels cover at most {_FP8_KERNEL} positions" if math.prod(kernel) > _FP8_KERNEL else None


def _lacking_kernel(precision: str, node: ir.Node, shape: Shape) -> str | None:
    if precision == FP8:
        return "TensorRT has no FP8 kernel for a transposed convolution" if node.op_type == "ConvTranspose" else None
    if len(shape) > 2:
        return "TensorRT has INT4 weights only for a product with one matrix"
    if len(shape) < 2 or shape[output_axis(node)] == 1:
        return "its weights are a vector, and TensorRT has INT4 weights only for a matrix"
    return None


def _obstacle(layer: WeightedLayer, precision: str) -> str | None:
    """Return why the layer cannot have the precision, even with a pin."""
    not_finite = None if np.isfinite(layer.weights).all() else "its weights hold NaN or infinity"
    return _lacking_kernel(precision, layer.node, layer.weights.shape) or not_finite


def _measure(
    precision: str, model: ir.Model, inputs: list[str], layers: list[WeightedLayer], calibrator: Calibrator | None
) -> tuple[dict[str, Histogram], dict[str, RoundedWeights]]:
    def rounded(layer: WeightedLayer, seen: InputMoments | None) -> RoundedWeights:
        measured = None if seen is None else seen.finish(centered=False)
        return _ROUNDERS[precision](layer, None if measured is None else measured[1])

    if calibrator is None:
        return {}, {layer.name: rounded(layer, None) for layer in layers}
    return calibrator.measure_and_round(model, dict.fromkeys(inputs), layers, rounded)


def _ranges(
    inputs: list[str], histograms: Mapping[str, Histogram], config: BuilderConfig, build_log: BuildLog
) -> dict[str, TensorRange]:
    """FP8's relative error is the same at every size, so a range covers the largest value and clips nothing."""
    if config.timing_only:
        limits = dict.fromkeys(inputs, FP8_LIMIT)
    elif config.calib_cache is not None:
        limits = {name: 127 * scale for name, scale in read_cache(Path(config.calib_cache)).items()}
        build_log.note(f"the FP8 ranges were read from {Path(config.calib_cache).name}")
    else:
        limits = {name: seen.largest for name, seen in histograms.items() if not seen.non_finite}
    usable = (name for name in inputs if _SMALLEST_RANGE < limits.get(name, 0) < _LARGEST_RANGE)
    return {name: TensorRange.of_limit(limits[name], signed=True) for name in usable}


def _nothing_to_quantize(precision: str, reasons: Mapping[str, str]) -> NothingToQuantizeError:
    scheme = SCHEMES[precision]
    needed = "a matrix product" if precision == INT4 else "a convolution or a matrix product"
    lines = [f"{name!r}: {why}" for name, why in reasons.items()]
    return NothingToQuantizeError(
        f"no node of this model can be {scheme.title}, which needs {needed} with constant weights. Leave out "
        f"{option(precision, True)}, or try {option(scheme.substitute, True)}{listed(lines[:4])}",
        precision,
    )
