"""Choose and calibrate the layers that can be INT8, and say why the others cannot."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError, NothingToQuantizeError
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.schemes import INT8
from trtserve.core.text import listed
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.graph.walk import nodes_with_branches
from trtserve.precision.calibration.calibrator import Calibrator
from trtserve.precision.calibration.int8 import Int8Calibration, calibrate_int8
from trtserve.precision.calibration.rounding import ALL_8_BITS
from trtserve.precision.int8_placement import float_operands
from trtserve.precision.int8_reasons import reasons_by_source_node, unquantizable_layers
from trtserve.precision.layers import layers_of
from trtserve.precision.plan import PrecisionPlan


@dataclass(frozen=True)
class Int8Candidates:
    base: PrecisionPlan  # With the ranges and the weights of every candidate.
    free: list[str]
    calibration: Int8Calibration


def pinnable_to_int8(graph: PreparedGraph, facts: ShapeInference) -> list[str]:
    """Return the nodes that have an INT8 form, and so may be pinned to it."""
    top, stands_for = graph.model.graph, graph.stands_for
    nodes = [node for node in nodes_with_branches(top) if float_operands(node, facts)]
    # A pin on a product, or on an If, is not meant for the casts and other small nodes that came from it.
    products = [node for node in nodes if operator_of(node) in WEIGHTED]
    taken = {stands_for[node.name or ""][0] for node in products}
    others = [node for node in nodes if node.graph is top and stands_for[node.name or ""][0] not in taken]
    return [node.name or "" for node in (*products, *others)]


def find_int8_candidates(
    graph: PreparedGraph,
    base: PrecisionPlan,
    fixed: Collection[str],
    facts: ShapeInference,
    config: BuilderConfig,
    calibrator: Calibrator | None,
    weight_limit: int,
    build_log: BuildLog,
) -> Int8Candidates:
    layers = [name for name in layers_of(graph.model.graph) if config.int8 and name not in fixed]
    reasons = unquantizable_layers(graph.model.graph, facts) if config.int8 else {}
    if not (chosen := {*layers, *base.nodes_in(INT8)}):
        raise _nothing_for_int8(graph, base, reasons | base.reasons)
    found = calibrate_int8(graph, chosen, fixed, config, calibrator, weight_limit, build_log)
    if failed := [f"{name!r}: {why}" for name, why in found.skipped.items() if name in base.pinned]:
        raise InputError(f"{option('layer_precision')} sets INT8 on nodes with no range. Leave out:{listed(failed)}")
    free = [name for name in layers if name not in found.skipped]
    reasons = found.skipped | {name: why for name, why in reasons.items() if name not in chosen} | base.reasons
    if not free and not base.nodes_in(INT8):
        raise _nothing_for_int8(graph, base, reasons)
    weights = {name: each[ALL_8_BITS] for name, each in found.weights.items()}
    base = replace(base, reasons=reasons, ranges=found.ranges, factors=found.factors, weights=weights)
    if weight_limit < ALL_8_BITS:
        base = replace(base, cpu_weights={name: each[weight_limit] for name, each in found.weights.items()})
    return Int8Candidates(base, free, found)


def _nothing_for_int8(graph: PreparedGraph, base: PrecisionPlan, reasons: dict[str, str]) -> NothingToQuantizeError:
    refusal, remedy = "no node of this model can be INT8", f"Leave out {option('int8', True)}"
    if not reasons:
        return NothingToQuantizeError(f"{refusal}, because it has no convolution or matrix product. {remedy}")
    lines = [f"{name!r}: {why}" for name, why in reasons_by_source_node(graph, replace(base, reasons=reasons)).items()]
    return NothingToQuantizeError(f"{refusal}. {remedy}, or remove these causes:{listed(lines[:8])}")
