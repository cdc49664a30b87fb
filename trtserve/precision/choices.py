"""Everything that a build could lower, from which any number of plans are put together."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from trtserve.core.config import BuilderConfig, pins_of
from trtserve.core.errors import InputError, ModelError
from trtserve.core.progress import Journal
from trtserve.core.text import listed, quoted
from trtserve.data.dataset import Dataset
from trtserve.graph.facts import operator_of
from trtserve.graph.inference import Inference, nested_facts
from trtserve.graph.precisions import WEIGHTED, quantised_nodes
from trtserve.graph.prepare import Prepared
from trtserve.graph.walk import every_tensor
from trtserve.precision import fp16_rules
from trtserve.precision.calibration import Calibrator
from trtserve.precision.float_graph import float_graph
from trtserve.precision.histogram import Histogram
from trtserve.precision.int8 import calibrate_int8
from trtserve.precision.layers import layers_of
from trtserve.precision.lower_fp16 import half_slots
from trtserve.precision.pins import Pins
from trtserve.precision.placement import float_operands, with_followers
from trtserve.precision.plan import FP16, INT8, Plan
from trtserve.precision.probe import out_of_reach
from trtserve.precision.rounding import ALL_8_BITS

_PINNED = "--layer-precision says so"
_RAISED = "the error budget needs it"


@dataclass(frozen=True)
class Choices:
    """`base` has the pinned nodes, and the ranges and weights of all. `free` has what a budget may raise."""

    graph: Prepared
    base: Plan
    free: dict[str, list[str]]
    fixed: frozenset[str]  # Nodes that may not join their INT8 neighbours.

    def plan(self, fp16: Collection[str], int8: Collection[str]) -> Plan:
        """The plan that lowers these of the free nodes. One that is in both is INT8."""
        base = self.base
        types = dict.fromkeys(fp16, FP16) | base.types
        if not base.prequantised:
            chosen = {*int8, *base.nodes_in(INT8)}
            types |= dict.fromkeys(with_followers(self.graph.model.graph, chosen, self.fixed), INT8)
        raised = [name for name in self.free[INT8] if types.get(name) != INT8]
        raised += [name for name in self.free[FP16] if name not in types]
        reasons = {name: why for name, why in base.reasons.items() if types.get(name) != INT8}
        weights = {name: each for name, each in base.weights.items() if types.get(name) == INT8}
        return replace(base, types=types, reasons=dict.fromkeys(raised, _RAISED) | reasons, weights=weights)


def gather_choices(
    prepared: Prepared, config: BuilderConfig, data: Dataset | None, weight_limit: int, journal: Journal
) -> Choices:
    pins = Pins(pins_of(config), [node.name or "" for node in prepared.source])
    arrived = bool(quantised_nodes(prepared.model.graph))
    wants_int8 = config.int8 or INT8 in pins.by_user_node.values()
    _check_source_of_ranges(config, wants_int8=wants_int8, arrived=arrived)
    unmerged = []

    def may_merge(layer: str, follower: str) -> bool:
        if not pins.may_merge(layer, follower):
            unmerged.append(follower)
        return follower not in unmerged

    graph = float_graph(prepared, for_int8=wants_int8 or arrived, may_merge=may_merge)
    nodes, facts = graph.model.graph, nested_facts(graph.model)
    beyond = {node.name or "" for node in out_of_reach(nodes)}
    given = {node.name or "": INT8 for node in quantised_nodes(nodes)}
    settled = {*beyond, *given}
    able = {
        FP16: [n.name or "" for n in nodes.all_nodes() if half_slots(n, facts) and n.name not in settled],
        INT8: [*given] or [n.name or "" for n in nodes if n.name not in beyond and float_operands(n, facts)],
    }
    _check_arrived_pins(graph, pins, given)
    pinned = pins.resolve(graph, {precision: set(names) for precision, names in able.items()}, journal)
    reasons = {name: _PINNED for name, precision in pinned.items() if precision != INT8}
    base = Plan(
        nodes=tuple(graph.stands_for),
        types=pinned | given,
        pinned=tuple(pinned),
        unmerged=tuple(unmerged),
        prequantised=arrived,
    )
    free: dict[str, list[str]] = {FP16: [], INT8: []}
    fixed = {*pinned, *beyond}
    calibrator = None if data is None else Calibrator(data, weight_limit, journal)
    measured = graph
    histograms: dict[str, Histogram] = {}

    if wants_int8 and not arrived:
        layers = [name for name in layers_of(nodes) if config.int8 and name not in fixed]
        if not (chosen := {*layers, *base.nodes_in(INT8)}):
            raise _nothing_for_int8(reasons)
        calibration = calibrate_int8(graph, chosen, fixed, config, calibrator, weight_limit, journal)
        if weight_limit < ALL_8_BITS:
            journal.note(
                "the weights use 7 bits, because this processor lacks VNNI and its quick kernels saturate on 8"
            )
        if disobeyed := [f"{name!r}: {why}" for name, why in calibration.unable.items() if name in pinned]:
            raise InputError(f"--layer-precision asks for INT8 where there is no range. Leave out:{listed(disobeyed)}")
        free[INT8] = [name for name in layers if name not in calibration.unable]
        if not free[INT8] and not base.nodes_in(INT8):
            raise _nothing_for_int8(calibration.unable)
        fixed.update(calibration.unable)
        reasons = (_products_left(graph, facts, chosen) if config.int8 else {}) | calibration.unable | reasons
        base = replace(base, ranges=calibration.ranges, factors=calibration.factors, weights=calibration.weights)
        measured, histograms = calibration.graph, calibration.histograms
    elif config.fp16 and calibrator is not None:
        histograms, _ = calibrator.measure(graph.model, every_tensor(nodes))

    if arrived and config.int8:
        reasons = {name: "it arrived in floating point" for name in layers_of(nodes) if name not in given} | reasons
    if config.fp16:
        kept = fp16_rules.from_ranges(measured.model.graph, histograms)
        kept |= fp16_rules.from_patterns(measured.model, facts if measured is graph else nested_facts(measured.model))
        open_nodes = [name for name in able[FP16] if name not in pinned]
        free[FP16] = [name for name in open_nodes if name not in kept]
        reasons |= {name: kept[name] for name in open_nodes if name in kept}
    return Choices(graph, replace(base, reasons=reasons), free, frozenset(fixed))


def _check_source_of_ranges(config: BuilderConfig, *, wants_int8: bool, arrived: bool) -> None:
    if arrived and (config.calib_cache is not None or config.timing_only or config.calib_method):
        raise InputError(
            "the model is already quantised and keeps its own scales: "
            "leave out --calib-cache, --calib-method and --timing-only"
        )
    if wants_int8 and not arrived and config.calib is None and config.calib_cache is None and not config.timing_only:
        raise InputError(
            "INT8 needs real inputs to measure ranges on: give --calib DATA, or --calib-cache FILE. "
            "To measure only speed, --timing-only makes the ranges up"
        )


def _check_arrived_pins(graph: Prepared, pins: Pins, given: Collection[str]) -> None:
    origins = [origin for name in given for origin in graph.stands_for[name]]
    if raised := [origin for origin in origins if pins.by_user_node.get(origin, INT8) != INT8]:
        raise InputError(
            f"--layer-precision cannot raise {quoted(raised, 5)}, whose weights arrived quantised: "
            "build from the FP32 model instead"
        )


def _products_left(graph: Prepared, facts: Inference, chosen: Collection[str]) -> dict[str, str]:
    left = {}
    for node in graph.model.graph.all_nodes():
        if operator_of(node) in WEIGHTED and node.name not in chosen and float_operands(node, facts):
            nested = node.graph is not graph.model.graph
            left[node.name or ""] = "INT8 does not enter If or Loop" if nested else "it has no plain, constant weights"
    return left


def _nothing_for_int8(reasons: dict[str, str]) -> ModelError:
    lines = [f"{name!r}: {why}" for name, why in reasons.items()]
    return ModelError(
        "no node of this model can be INT8, which needs a convolution or a matrix product with constant FP32 weights. "
        f"Leave out --int8, or export the model in FP32{listed(lines[:8])}"
    )
