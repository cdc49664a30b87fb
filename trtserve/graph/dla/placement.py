"""Predict, with no device, which nodes TensorRT puts on the DLA."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtserve.core.text import dotted
from trtserve.graph.dla import rules
from trtserve.graph.dla.layer import BuildFacts, Layer
from trtserve.graph.dla.limits import GENERATIONS, with_remedy
from trtserve.graph.dla.segments import Flow
from trtserve.graph.shape_inference.facts import operator_of


@dataclass(frozen=True)
class Prediction:
    reasons: dict[str, tuple[str, ...]]  # Why each node leaves the DLA; empty if it stays. Folded nodes are absent.
    folded: frozenset[str]  # Nodes that compute only on constants or fixed shapes, and so run nowhere.
    segments: int  # Loadables.
    crossings: int  # Tensors that pass between a node on the DLA and one on the GPU.


def generation_of(capability: tuple[int, int]) -> str | None:
    """The DLA of the chip with this compute capability. A module may still lack it, as Orin Nano does."""
    return rules.GENERATION_BY_CAPABILITY.get(capability)


def predict(
    model: ir.Model,
    precisions: Mapping[str, str],
    generation: str,
    tensorrt: tuple[int, ...] = rules.NEWEST_TENSORRT,
) -> Prediction:
    """`model` must be prepared, with every fixed size pinned. A node that `precisions` lacks is in FP32."""
    if generation not in GENERATIONS:
        raise ValueError(f"the DLA generation is {generation!r}, not one of {GENERATIONS}")
    facts = BuildFacts(model)
    reasons: dict[str, tuple[str, ...]] = {}
    accepted: set[ir.Node] = set()
    for node in model.graph:
        if node not in facts.folded:
            name = node.name or ""
            layer = Layer(facts.site(node), precisions.get(name, "fp32"), facts, accepted)
            reasons[name] = _objections(layer, generation, tensorrt)
            if not reasons[name]:
                accepted.add(node)

    folded = frozenset(node.name or "" for node in facts.folded)
    flow = Flow(model, folded, facts)
    segments = flow.segments(_on_dla(reasons))
    # TensorRT gives the surplus to the GPU. Which loadables it keeps is not documented.
    for number, segment in enumerate(segments[rules.LOADABLES_PER_CORE :], rules.LOADABLES_PER_CORE + 1):
        surplus = (
            f"it would be in loadable {number} of {len(segments)}, and a DLA core holds {rules.LOADABLES_PER_CORE}: "
            "replace the layers that split the model"
        )
        reasons.update({node.name or "": (surplus,) for node in segment})
    return Prediction(reasons, folded, min(len(segments), rules.LOADABLES_PER_CORE), flow.crossings(_on_dla(reasons)))


def count_segments(model: ir.Model, on_dla: Collection[str], folded: Collection[str]) -> tuple[int, int]:
    """The loadables and the crossings of a given placement. The count may pass what a core holds."""
    flow, names = Flow(model, folded, BuildFacts(model)), set(on_dla)
    return len(flow.segments(names)), flow.crossings(names)


def _on_dla(reasons: Mapping[str, tuple[str, ...]]) -> set[str]:
    return {name for name, objections in reasons.items() if not objections}


def _objections(layer: Layer, generation: str, tensorrt: tuple[int, ...]) -> tuple[str, ...]:
    operator = operator_of(layer.site.node)
    support, replacement = rules.OPERATORS.get(operator), rules.REPLACEMENTS.get(operator, "")
    if support is None:
        return (with_remedy(f"the DLA has no {operator}", replacement),)
    if generation not in support.generations:
        return (with_remedy(f"{generation.title()}'s DLA has no {operator}", replacement),)
    if tensorrt < support.since:
        versions = f"from TensorRT {dotted(support.since)}, and this is {dotted(tensorrt)}"
        return (with_remedy(f"the DLA takes {operator} {versions}", replacement),)
    limits = (*support.limits, *rules.SHAPE_LIMITS, *(() if support.converts else rules.TYPE_LIMITS))
    found = (limit.objection(layer) for limit in limits if limit.holds_on(generation, tensorrt))
    return tuple(objection for objection in found if objection)
