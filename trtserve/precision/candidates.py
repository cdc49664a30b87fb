"""Everything that a build could lower, from which any number of plans are put together."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtserve.core.config import BuilderConfig, has_fp32, pins_of
from trtserve.core.errors import InputError, NoInt8Error
from trtserve.core.progress import BuildLog
from trtserve.core.text import listed, quoted
from trtserve.data.dataset import Dataset
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.precisions import quantized_nodes
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import Inference, nested_facts
from trtserve.graph.walk import every_tensor
from trtserve.precision import fp16_rules
from trtserve.precision.calibration.calibrator import Calibrator
from trtserve.precision.calibration.histogram import Histogram
from trtserve.precision.calibration.int8 import Int8Calibration, calibrate_int8
from trtserve.precision.calibration.rounding import ALL_8_BITS
from trtserve.precision.float_graph import float_graph
from trtserve.precision.int8_placement import float_operands, with_followers
from trtserve.precision.layers import layers_of
from trtserve.precision.lowering.fp16 import half_slots
from trtserve.precision.pins import Pins
from trtserve.precision.plan import FP16, INT8, PrecisionPlan
from trtserve.precision.probe import out_of_reach

_PINNED = "--layer-precision says so"
_RAISED = "the error budget needs it"


@dataclass(frozen=True)
class PrecisionCandidates:
    """`base` has the pinned nodes, and the ranges and weights of all. `free` has what a budget may raise."""

    graph: PreparedGraph
    base: PrecisionPlan
    free: dict[str, list[str]]
    fixed: frozenset[str]  # Nodes that may not join their INT8 neighbors.

    def plan(self, fp16: Collection[str], int8: Collection[str]) -> PrecisionPlan:
        """The plan that lowers these of the free nodes. One that is in both is INT8."""
        base = self.base
        types = dict.fromkeys(fp16, FP16) | base.types
        if not base.prequantized:
            chosen = {*int8, *base.nodes_in(INT8)}
            types |= dict.fromkeys(with_followers(self.graph.model.graph, chosen, self.fixed), INT8)
        raised = [name for name in self.free[INT8] if types.get(name) != INT8]
        raised += [name for name in self.free[FP16] if name not in types]
        reasons = {name: why for name, why in base.reasons.items() if types.get(name) != INT8}
        weights = {name: each for name, each in base.weights.items() if types.get(name) == INT8}
        return replace(base, types=types, reasons=dict.fromkeys(raised, _RAISED) | reasons, weights=weights)


def gather_choices(
    prepared: PreparedGraph, config: BuilderConfig, data: Dataset | None, weight_limit: int, build_log: BuildLog
) -> PrecisionCandidates:
    pins = Pins(pins_of(config), [node.name or "" for node in prepared.source])
    arrived = bool(quantized_nodes(prepared.model.graph))
    wants_int8 = config.int8 or INT8 in pins.by_user_node.values()
    _check_source_of_ranges(config, wants_int8=wants_int8, arrived=arrived)
    graph, unmerged = _merged_within_pins(prepared, pins, for_int8=wants_int8 or arrived)
    nodes, facts = graph.model.graph, nested_facts(graph.model)
    beyond = {node.name or "" for node in out_of_reach(nodes)}
    given = {node.name or "": INT8 for node in quantized_nodes(nodes)}
    able = _able_nodes(nodes, facts, beyond, given)
    _check_arrived_pins(graph, pins, given)
    pinned = pins.resolve(graph, {precision: set(names) for precision, names in able.items()}, build_log)
    reasons = {name: _PINNED for name, precision in pinned.items() if precision != INT8}
    if arrived and config.int8:
        reasons = {name: "it arrived in floating point" for name in layers_of(nodes) if name not in given} | reasons
    base = PrecisionPlan(
        nodes=tuple(graph.stands_for),
        types=pinned | given,
        reasons=reasons,
        pinned=tuple(pinned),
        unmerged=unmerged,
        prequantized=arrived,
    )
    choices = PrecisionCandidates(graph, base, {FP16: [], INT8: []}, frozenset({*pinned, *beyond}))

    calibrator = None if data is None else Calibrator(data, weight_limit, build_log)
    histograms: dict[str, Histogram] = {}
    measured = graph
    if wants_int8 and not arrived:
        choices, calibration = _with_int8(choices, facts, config, calibrator, weight_limit, build_log)
        measured, histograms = calibration.graph, calibration.histograms
    elif config.fp16 and calibrator is not None:
        histograms, _ = calibrator.measure(graph.model, every_tensor(nodes))
    if not config.fp16:
        return choices
    hazards = fp16_rules.from_ranges(measured.model.graph, histograms)
    if measured is not graph:  # Equalization changes constants. A rebuild judges the graph without it.
        hazards |= fp16_rules.from_patterns(measured.model, nested_facts(measured.model), has_fp32=has_fp32(config))
    hazards |= fp16_rules.from_patterns(graph.model, facts, has_fp32=has_fp32(config))
    return _with_fp16(choices, [name for name in able[FP16] if name not in pinned], hazards)


def _merged_within_pins(
    prepared: PreparedGraph, pins: Pins, *, for_int8: bool
) -> tuple[PreparedGraph, tuple[str, ...]]:
    """The float graph, and the nodes that a pin keeps apart from the layer before them."""
    unmerged = []

    def may_merge(layer: str, follower: str) -> bool:
        if not pins.may_merge(layer, follower):
            unmerged.append(follower)
        return follower not in unmerged

    graph = float_graph(prepared, for_int8=for_int8, may_merge=may_merge)
    return graph, tuple(unmerged)


def _able_nodes(nodes: ir.Graph, facts: Inference, beyond: set[str], given: Collection[str]) -> dict[str, list[str]]:
    """Those that can have each lower precision. In a model that arrived quantized, no more become INT8."""
    settled = {*beyond, *given}
    return {
        FP16: [n.name or "" for n in nodes.all_nodes() if half_slots(n, facts) and n.name not in settled],
        INT8: [*given] or [n.name or "" for n in nodes if n.name not in beyond and float_operands(n, facts)],
    }


def _with_int8(
    choices: PrecisionCandidates,
    facts: Inference,
    config: BuilderConfig,
    calibrator: Calibrator | None,
    weight_limit: int,
    build_log: BuildLog,
) -> tuple[PrecisionCandidates, Int8Calibration]:
    graph, base = choices.graph, choices.base
    layers = [name for name in layers_of(graph.model.graph) if config.int8 and name not in choices.fixed]
    if not (chosen := {*layers, *base.nodes_in(INT8)}):
        raise _nothing_for_int8(base.reasons)
    found = calibrate_int8(graph, chosen, choices.fixed, config, calibrator, weight_limit, build_log)
    if weight_limit < ALL_8_BITS:
        build_log.note("the weights use 7 bits, because this processor lacks VNNI and its quick kernels saturate on 8")
    if disobeyed := [f"{name!r}: {why}" for name, why in found.unable.items() if name in base.pinned]:
        raise InputError(f"--layer-precision asks for INT8 where there is no range. Leave out:{listed(disobeyed)}")
    free = [name for name in layers if name not in found.unable]
    if not free and not base.nodes_in(INT8):
        raise _nothing_for_int8(found.unable)
    reasons = (_products_left(graph, facts, chosen) if config.int8 else {}) | found.unable | base.reasons
    base = replace(base, reasons=reasons, ranges=found.ranges, factors=found.factors, weights=found.weights)
    return PrecisionCandidates(graph, base, choices.free | {INT8: free}, choices.fixed.union(found.unable)), found


def _with_fp16(choices: PrecisionCandidates, candidates: list[str], hazards: Mapping[str, str]) -> PrecisionCandidates:
    reasons = choices.base.reasons | {name: hazards[name] for name in candidates if name in hazards}
    free = [name for name in candidates if name not in hazards]
    return replace(choices, base=replace(choices.base, reasons=reasons), free=choices.free | {FP16: free})


def _check_source_of_ranges(config: BuilderConfig, *, wants_int8: bool, arrived: bool) -> None:
    if arrived and (config.calib_cache is not None or config.timing_only or config.calib_method):
        raise InputError(
            "the model is already quantized and keeps its own scales: "
            "leave out --calib-cache, --calib-method and --timing-only"
        )
    if wants_int8 and not arrived and config.calib is None and config.calib_cache is None and not config.timing_only:
        raise InputError(
            "INT8 needs real inputs to measure ranges on: give --calib DATA, or --calib-cache FILE. "
            "To measure only speed, --timing-only makes the ranges up"
        )


def _check_arrived_pins(graph: PreparedGraph, pins: Pins, given: Collection[str]) -> None:
    origins = [origin for name in given for origin in graph.stands_for[name]]
    if raised := [origin for origin in origins if pins.by_user_node.get(origin, INT8) != INT8]:
        raise InputError(
            f"--layer-precision cannot raise {quoted(raised, 5)}, whose weights arrived quantized: "
            "build from the FP32 model instead"
        )


def _products_left(graph: PreparedGraph, facts: Inference, chosen: Collection[str]) -> dict[str, str]:
    left = {}
    for node in graph.model.graph.all_nodes():
        if operator_of(node) in WEIGHTED and node.name not in chosen and float_operands(node, facts):
            nested = node.graph is not graph.model.graph
            left[node.name or ""] = "INT8 does not enter If or Loop" if nested else "it has no plain, constant weights"
    return left


def _nothing_for_int8(reasons: dict[str, str]) -> NoInt8Error:
    lines = [f"{name!r}: {why}" for name, why in reasons.items()]
    return NoInt8Error(
        "no node of this model can be INT8, which needs a convolution or a matrix product with constant FP32 weights. "
        f"Leave out --int8, or export the model in FP32{listed(lines[:8])}"
    )
