"""Find and calibrate the nodes that can have each precision. The precision search builds many plans from the result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from trtserve.core.config import BuilderConfig, has_fp32, pins_of, requested, uses_dla
from trtserve.core.errors import InputError
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.schemes import FP8, FP32, HALF, INT4, INT8, PRECISIONS, QUANTIZED, SCHEMES
from trtserve.core.text import quoted
from trtserve.data.dataset import Dataset
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.precisions import quantized_nodes
from trtserve.graph.shape_inference.inference import ShapeInference, infer_with_subgraphs
from trtserve.graph.walk import every_tensor
from trtserve.precision import fp16_rules
from trtserve.precision.calibration.calibrator import Calibrator
from trtserve.precision.calibration.equalization import equalized
from trtserve.precision.calibration.ranges import Histogram
from trtserve.precision.float_graph import float_graph
from trtserve.precision.fp8_int4_candidates import capable_layers, find_layer_candidates
from trtserve.precision.int8_candidates import find_int8_candidates, pinnable_to_int8
from trtserve.precision.int8_placement import with_followers
from trtserve.precision.layers import layers_of
from trtserve.precision.lowering.fp16 import HALF_TYPES, fp16_slots
from trtserve.precision.pins import Pins
from trtserve.precision.plan import PrecisionPlan
from trtserve.precision.probe import unrunnable_nodes

Choice = Mapping[str, Collection[str]]  # By precision: the nodes that get it.
_FOR_BUDGET = "the error budget needs it"
_Datum = TypeVar("_Datum")


@dataclass(frozen=True)
class PrecisionCandidates:
    graph: PreparedGraph
    base: PrecisionPlan  # Only the pinned nodes' precisions, but the ranges and weights of every candidate.
    free: dict[str, list[str]]  # From the highest precision down: the unpinned nodes, which a search may leave out.
    fixed: frozenset[str]  # Nodes that must not become INT8 merely because their neighbors are.

    def plan(self, choice: Choice, why_higher: str = _FOR_BUDGET) -> PrecisionPlan:
        """Return the plan for a choice among the `free` nodes. A node that is chosen twice gets the lower precision."""
        base = self.base
        types = {name: precision for precision in self.free for name in choice.get(precision, ())} | base.types
        if not base.prequantized:
            chosen = {name for name, precision in types.items() if precision == INT8}
            types |= dict.fromkeys(with_followers(self.graph.model.graph, chosen, self.fixed), INT8)
        lowest = {name: precision for precision, names in self.free.items() for name in names}
        rank = PRECISIONS.index
        higher = [name for name, precision in lowest.items() if rank(types.get(name, FP32)) < rank(precision)]
        reasons = {name: why for name, why in base.reasons.items() if types.get(name) not in QUANTIZED}

        def of_nodes_in(precision: str, by_node: Mapping[str, _Datum]) -> dict[str, _Datum]:
            return {name: each for name, each in by_node.items() if types.get(name) == precision}

        return replace(
            base,
            types=types,
            reasons=dict.fromkeys(higher, why_higher) | reasons,
            weights=of_nodes_in(INT8, base.weights),
            cpu_weights=of_nodes_in(INT8, base.cpu_weights),
            rounded={precision: of_nodes_in(precision, layers) for precision, layers in base.rounded.items()},
            computes_in=of_nodes_in(INT4, base.computes_in),
        )


def find_candidates(
    prepared: PreparedGraph, config: BuilderConfig, data: Dataset | None, weight_limit: int, build_log: BuildLog
) -> PrecisionCandidates:
    pins = Pins(pins_of(config), [node.name or "" for node in prepared.source])
    prequantized = bool(quantized_nodes(prepared.model.graph))
    wanted = [each for each in SCHEMES if each in (*requested(config), *pins.by_user_node.values())]
    _check_calibration_options(config, wanted, prequantized=prequantized)
    graph, unmerged = _pinned_float_graph(prepared, pins, wanted, prequantized=prequantized)
    nodes, facts = graph.model.graph, infer_with_subgraphs(graph.model)
    unrunnable = {node.name or "" for node in unrunnable_nodes(nodes)}
    quantized = {node.name or "": INT8 for node in quantized_nodes(nodes)}
    supported = {each: _supported_nodes(each, graph, facts, unrunnable, quantized) for each in wanted}
    _check_prequantized_pins(graph, pins, quantized)
    pinned = pins.resolve(graph, {precision: set(names) for precision, names in supported.items()}, build_log)
    reasons = {name: f"it is pinned by {option('layer_precision')}" for name in pinned if pinned[name] not in QUANTIZED}
    if prequantized and config.int8:
        left = [name for name in layers_of(nodes) if name not in quantized]
        reasons = dict.fromkeys(left, "the source model does not quantize it") | reasons
    base = PrecisionPlan(
        nodes=tuple(graph.stands_for),
        types=pinned | quantized,
        reasons=reasons,
        pinned=tuple(pinned),
        unmerged=unmerged,
        prequantized=prequantized,
        rewritten=graph.rewritten,
        upgraded=graph.model.opset_imports.get("") != prepared.model.opset_imports.get(""),
        for_dla=uses_dla(config),
    )
    free: dict[str, list[str]] = {each: [] for each in SCHEMES}
    fixed = untouchable = frozenset({*pinned, *unrunnable})

    calibrator = None if data is None else Calibrator(data, weight_limit, build_log)
    halves = [each for each in requested(config) if each in HALF]
    histograms: dict[str, Histogram] = {}
    models = [graph.model]
    if INT8 in wanted and not prequantized:
        found = find_int8_candidates(graph, base, fixed, facts, config, calibrator, weight_limit, build_log)
        base, free[INT8], fixed = found.base, found.free, fixed.union(found.calibration.skipped)
        # Equalization changes constants. A rebuild checks the unequalized graph, so the FP16 rules check both.
        models, histograms = [found.calibration.graph.model, graph.model], found.calibration.histograms
    elif halves and calibrator is not None:
        histograms, _ = calibrator.measure(graph.model, every_tensor(nodes))
    for precision in (each for each in (FP8, INT4) if each in wanted):
        scaled = equalized(graph, base.factors, ())
        base, free[precision] = find_layer_candidates(
            precision, scaled, base, untouchable, config, calibrator, build_log
        )

    # With both FP16 and BF16, a node gets FP16's extra digits unless it needs BF16's range.
    safe: dict[str, str] = {}
    for precision in halves:
        hazards = _hazards(precision, models, facts, histograms, config)
        names = [name for name in supported[precision] if name not in safe and name not in graph.widened]
        safe |= {name: precision for name in names if name not in hazards}
        free[precision] = [name for name in names if name not in hazards and name not in pinned]
        reasons = {name: hazards[name] for name in names if name in hazards and name not in pinned}
        base = replace(base, reasons=_lacking_kernels(precision, nodes) | base.reasons | reasons)
    computes_in = {name: safe[name] for name in base.rounded.get(INT4, ()) if name in safe}
    return PrecisionCandidates(graph, replace(base, computes_in=computes_in), free, fixed)


def _pinned_float_graph(
    prepared: PreparedGraph, pins: Pins, wanted: Collection[str], *, prequantized: bool
) -> tuple[PreparedGraph, tuple[str, ...]]:
    """Return the float graph, and the nodes that a pin prevents from merging into the preceding layer."""
    unmerged = []

    def may_merge(layer: str, follower: str) -> bool:
        if not pins.may_merge(layer, follower):
            unmerged.append(follower)
        return follower not in unmerged

    rewrite = not prequantized and any(each in QUANTIZED for each in wanted)
    upgrade = prequantized or any(SCHEMES[each].opset for each in wanted)
    graph = float_graph(prepared, for_int8=upgrade, may_merge=may_merge, rewrite=rewrite)
    return graph, tuple(unmerged)


def _supported_nodes(
    precision: str, graph: PreparedGraph, facts: ShapeInference, unrunnable: set[str], quantized: Collection[str]
) -> list[str]:
    """List the nodes that have a form in this precision. A prequantized model gains no INT8 nodes."""
    nodes = graph.model.graph
    if precision == INT8 and quantized:
        return [*quantized]
    if precision in HALF:
        names = [node.name or "" for node in nodes.all_nodes() if fp16_slots(node, facts, precision)]
    else:
        names = pinnable_to_int8(graph, facts) if precision == INT8 else capable_layers(nodes, precision)
    return [name for name in names if name not in unrunnable and name not in quantized]


def _hazards(
    precision: str,
    models: list[ir.Model],
    facts: ShapeInference,
    histograms: Mapping[str, Histogram],
    config: BuilderConfig,
) -> dict[str, str]:
    """Return the nodes that are unsafe in FP16 or BF16. The first model was measured, and `facts` is the last one's."""
    hazards = fp16_rules.unsafe_by_range(models[0].graph, histograms, precision)
    for model in models:
        known = facts if model is models[-1] else infer_with_subgraphs(model)
        hazards |= fp16_rules.unsafe_by_pattern(model, known, precision, has_fp32=has_fp32(config))
    return hazards


def _lacking_kernels(precision: str, nodes: ir.Graph) -> dict[str, str]:
    half = HALF_TYPES[precision]
    lacking = (node for node in nodes.all_nodes() if node.op_type in half.lacking)
    return {node.name or "": f"TensorRT has no {half} kernel for {node.op_type}" for node in lacking}


def _check_calibration_options(config: BuilderConfig, wanted: Collection[str], *, prequantized: bool) -> None:
    if prequantized and (other := [SCHEMES[each].title for each in (FP8, INT4) if each in wanted]):
        raise InputError(f"the model is already quantized to INT8: for {other[0]}, build from the FP32 model instead")
    if prequantized and (config.calib_cache is not None or config.timing_only or config.calib_method):
        raise InputError(
            "the model is already quantized and keeps its own scales: "
            f"leave out {option('calib_cache')}, {option('calib_method')} and {option('timing_only')}"
        )
    if FP8 in wanted and config.calib_cache is not None and not Path(config.calib_cache).exists():
        raise InputError(
            f"{config.calib_cache} does not exist, and only an INT8 build writes a calibration cache: "
            f"leave out {option('calib_cache')}, and give {option('calib', 'DATA')}"
        )
    has_ranges = prequantized or config.calib is not None or config.calib_cache is not None or config.timing_only
    if not has_ranges and (ranged := [SCHEMES[each].title for each in wanted if SCHEMES[each].needs_ranges]):
        raise InputError(
            f"{ranged[0]} needs calibration data: give {option('calib', 'DATA')}, or {option('calib_cache', 'FILE')}. "
            f"To measure only speed, {option('timing_only', True)} uses placeholder ranges"
        )


def _check_prequantized_pins(graph: PreparedGraph, pins: Pins, quantized: Collection[str]) -> None:
    origins = [origin for name in quantized for origin in graph.stands_for[name]]
    if higher := [origin for origin in origins if pins.by_user_node.get(origin, INT8) != INT8]:
        raise InputError(
            f"{option('layer_precision')} cannot raise the precision of {quoted(higher, 5)}, whose weights are "
            "already quantized: build from the FP32 model instead"
        )
