"""Find and calibrate the nodes that can be FP16 or INT8. The precision search builds many plans from the result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtserve.core.config import BuilderConfig, has_fp32, pins_of
from trtserve.core.errors import InputError, NoInt8Error
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.text import listed, quoted
from trtserve.data.dataset import Dataset
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.precisions import quantized_nodes
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import ShapeInference, infer_with_subgraphs
from trtserve.graph.walk import every_tensor
from trtserve.precision import fp16_rules
from trtserve.precision.calibration.calibrator import Calibrator
from trtserve.precision.calibration.int8 import Int8Calibration, calibrate_int8
from trtserve.precision.calibration.ranges import Histogram
from trtserve.precision.calibration.rounding import ALL_8_BITS
from trtserve.precision.float_graph import float_graph
from trtserve.precision.int8_placement import float_operands, with_followers
from trtserve.precision.layers import layers_of
from trtserve.precision.lowering.fp16 import fp16_slots
from trtserve.precision.pins import Pins
from trtserve.precision.plan import FP16, INT8, PrecisionPlan
from trtserve.precision.probe import unrunnable_nodes

_NEEDED_FOR_BUDGET = "the error budget needs it"


@dataclass(frozen=True)
class PrecisionCandidates:
    graph: PreparedGraph
    base: PrecisionPlan  # Only the pinned nodes' precisions, but the ranges and weights of every candidate.
    free: dict[str, list[str]]  # By precision: the unpinned candidates, which the search may leave out.
    fixed: frozenset[str]  # Nodes that must not become INT8 merely because their neighbors are.

    def plan(self, fp16: Collection[str], int8: Collection[str]) -> PrecisionPlan:
        """Return the plan with these of the `free` nodes in FP16 and in INT8. A node in both lists is INT8."""
        base = self.base
        types = dict.fromkeys(fp16, FP16) | base.types
        if not base.prequantized:
            chosen = {*int8, *base.nodes_in(INT8)}
            types |= dict.fromkeys(with_followers(self.graph.model.graph, chosen, self.fixed), INT8)
        higher = [name for name in self.free[INT8] if types.get(name) != INT8]
        higher += [name for name in self.free[FP16] if name not in types]
        reasons = {name: why for name, why in base.reasons.items() if types.get(name) != INT8}
        weights = {name: each for name, each in base.weights.items() if types.get(name) == INT8}
        return replace(base, types=types, reasons=dict.fromkeys(higher, _NEEDED_FOR_BUDGET) | reasons, weights=weights)


def find_candidates(
    prepared: PreparedGraph, config: BuilderConfig, data: Dataset | None, weight_limit: int, build_log: BuildLog
) -> PrecisionCandidates:
    pins = Pins(pins_of(config), [node.name or "" for node in prepared.source])
    prequantized = bool(quantized_nodes(prepared.model.graph))
    wants_int8 = config.int8 or INT8 in pins.by_user_node.values()
    _check_calibration_options(config, wants_int8=wants_int8, prequantized=prequantized)
    graph, unmerged = _pinned_float_graph(prepared, pins, for_int8=wants_int8 or prequantized)
    nodes, facts = graph.model.graph, infer_with_subgraphs(graph.model)
    unrunnable = {node.name or "" for node in unrunnable_nodes(nodes)}
    quantized = {node.name or "": INT8 for node in quantized_nodes(nodes)}
    supported = _supported_nodes(nodes, facts, unrunnable, quantized)
    _check_prequantized_pins(graph, pins, quantized)
    pinned = pins.resolve(graph, {precision: set(names) for precision, names in supported.items()}, build_log)
    reasons = {name: f"it is pinned by {option('layer_precision')}" for name in pinned if pinned[name] != INT8}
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
    )
    candidates = PrecisionCandidates(graph, base, {FP16: [], INT8: []}, frozenset({*pinned, *unrunnable}))

    calibrator = None if data is None else Calibrator(data, weight_limit, build_log)
    histograms: dict[str, Histogram] = {}
    measured = graph
    if wants_int8 and not prequantized:
        candidates, calibration = _with_int8(candidates, facts, config, calibrator, weight_limit, build_log)
        measured, histograms = calibration.graph, calibration.histograms
    elif config.fp16 and calibrator is not None:
        histograms, _ = calibrator.measure(graph.model, every_tensor(nodes))
    if not config.fp16:
        return candidates
    hazards = fp16_rules.unsafe_by_range(measured.model.graph, histograms)
    if measured is not graph:  # Equalization changes constants. A rebuild checks the unequalized graph, so check both.
        hazards |= fp16_rules.unsafe_by_pattern(
            measured.model, infer_with_subgraphs(measured.model), has_fp32=has_fp32(config)
        )
    hazards |= fp16_rules.unsafe_by_pattern(graph.model, facts, has_fp32=has_fp32(config))
    return _with_fp16(candidates, [name for name in supported[FP16] if name not in pinned], hazards)


def _pinned_float_graph(
    prepared: PreparedGraph, pins: Pins, *, for_int8: bool
) -> tuple[PreparedGraph, tuple[str, ...]]:
    """Return the float graph, and the nodes that a pin prevents from merging into the preceding layer."""
    unmerged = []

    def may_merge(layer: str, follower: str) -> bool:
        if not pins.may_merge(layer, follower):
            unmerged.append(follower)
        return follower not in unmerged

    graph = float_graph(prepared, for_int8=for_int8, may_merge=may_merge)
    return graph, tuple(unmerged)


def _supported_nodes(
    nodes: ir.Graph, facts: ShapeInference, unrunnable: set[str], quantized: Collection[str]
) -> dict[str, list[str]]:
    """List the nodes that have an FP16 form and an INT8 form. A prequantized model gains no INT8 nodes."""
    excluded = {*unrunnable, *quantized}
    return {
        FP16: [n.name or "" for n in nodes.all_nodes() if fp16_slots(n, facts) and n.name not in excluded],
        INT8: [*quantized] or [n.name or "" for n in nodes if n.name not in unrunnable and float_operands(n, facts)],
    }


def _with_int8(
    candidates: PrecisionCandidates,
    facts: ShapeInference,
    config: BuilderConfig,
    calibrator: Calibrator | None,
    weight_limit: int,
    build_log: BuildLog,
) -> tuple[PrecisionCandidates, Int8Calibration]:
    graph, base = candidates.graph, candidates.base
    layers = [name for name in layers_of(graph.model.graph) if config.int8 and name not in candidates.fixed]
    if not (chosen := {*layers, *base.nodes_in(INT8)}):
        raise _nothing_for_int8(base.reasons)
    found = calibrate_int8(graph, chosen, candidates.fixed, config, calibrator, weight_limit, build_log)
    if weight_limit < ALL_8_BITS:
        build_log.note("the weights use 7 bits, because this CPU lacks VNNI and its fast INT8 kernels overflow with 8")
    if failed := [f"{name!r}: {why}" for name, why in found.skipped.items() if name in base.pinned]:
        raise InputError(f"{option('layer_precision')} sets INT8 on nodes with no range. Leave out:{listed(failed)}")
    free = [name for name in layers if name not in found.skipped]
    if not free and not base.nodes_in(INT8):
        raise _nothing_for_int8(found.skipped)
    reasons = (_unquantizable_layers(graph, facts, chosen) if config.int8 else {}) | found.skipped | base.reasons
    base = replace(base, reasons=reasons, ranges=found.ranges, factors=found.factors, weights=found.weights)
    fixed = candidates.fixed.union(found.skipped)
    return PrecisionCandidates(graph, base, candidates.free | {INT8: free}, fixed), found


def _with_fp16(candidates: PrecisionCandidates, names: list[str], hazards: Mapping[str, str]) -> PrecisionCandidates:
    reasons = candidates.base.reasons | {name: hazards[name] for name in names if name in hazards}
    free = [name for name in names if name not in hazards]
    return replace(candidates, base=replace(candidates.base, reasons=reasons), free=candidates.free | {FP16: free})


def _check_calibration_options(config: BuilderConfig, *, wants_int8: bool, prequantized: bool) -> None:
    if prequantized and (config.calib_cache is not None or config.timing_only or config.calib_method):
        raise InputError(
            "the model is already quantized and keeps its own scales: "
            f"leave out {option('calib_cache')}, {option('calib_method')} and {option('timing_only')}"
        )
    has_ranges = prequantized or config.calib is not None or config.calib_cache is not None or config.timing_only
    if wants_int8 and not has_ranges:
        raise InputError(
            f"INT8 needs calibration data: give {option('calib', 'DATA')}, or {option('calib_cache', 'FILE')}. "
            f"To measure only speed, {option('timing_only', True)} uses placeholder ranges"
        )


def _check_prequantized_pins(graph: PreparedGraph, pins: Pins, quantized: Collection[str]) -> None:
    origins = [origin for name in quantized for origin in graph.stands_for[name]]
    if higher := [origin for origin in origins if pins.by_user_node.get(origin, INT8) != INT8]:
        raise InputError(
            f"{option('layer_precision')} cannot raise the precision of {quoted(higher, 5)}, whose weights are "
            "already quantized: build from the FP32 model instead"
        )


def _unquantizable_layers(graph: PreparedGraph, facts: ShapeInference, chosen: Collection[str]) -> dict[str, str]:
    left = {}
    for node in graph.model.graph.all_nodes():
        if operator_of(node) in WEIGHTED and node.name not in chosen and float_operands(node, facts):
            nested = node.graph is not graph.model.graph
            left[node.name or ""] = "it is inside an If or a Loop" if nested else "it has no plain, constant weights"
    return left


def _nothing_for_int8(reasons: dict[str, str]) -> NoInt8Error:
    lines = [f"{name!r}: {why}" for name, why in reasons.items()]
    return NoInt8Error(
        "no node of this model can be INT8, which needs a convolution or a matrix product with constant FP32 weights. "
        f"Leave out {option('int8', True)}, or export the model in FP32{listed(lines[:8])}"
    )
