"""Measure each layer's sensitivity: the loss that it causes when it alone is quantized."""

from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from trtserve.core.machine import usable_cores
from trtserve.core.progress import BuildLog
from trtserve.core.schemes import INT8
from trtserve.core.tensors import Array, Arrays
from trtserve.data.dataset import Dataset
from trtserve.graph.cost.macs import node_macs, typical_sizes
from trtserve.graph.cost.sizes import TensorShapes
from trtserve.graph.operators import WEIGHTED
from trtserve.precision.accuracy.budget import error_scale
from trtserve.precision.accuracy.evaluator import AccuracyEvaluator, lowerings_of
from trtserve.precision.accuracy.loss import Loss
from trtserve.precision.accuracy.reference import ReferenceResult
from trtserve.precision.blocks import Block, BlockError, BlockGraph, BlockSession
from trtserve.precision.calibration.equalization import equalized
from trtserve.precision.candidates import PrecisionCandidates
from trtserve.precision.lowering.lower import simulated
from trtserve.precision.plan import PrecisionPlan

# Each layer's trial runs about half of the model, so a large model gets fewer samples.
_WORK_MACS, _FEWEST_SAMPLES, _MOST_SAMPLES = 10**12, 3, 16
_MAX_THREADS = 8


@dataclass(frozen=True)
class Link:
    """A tensor that a layer passes to others. It must be converted unless they all have one precision."""

    layers: frozenset[str]
    elements: int


@dataclass(frozen=True)
class Sensitivity:
    losses: dict[str, float]  # By layer, summed over the lowerings.
    macs: dict[str, int]  # For every convolution and matrix product, at the engine's opt shapes.
    links: list[Link]


@dataclass(frozen=True)
class _Trial:
    layer: str
    block: int
    lowered: list[BlockSession]  # The block with this layer quantized, in each lowering.
    loss: Loss


def measure_sensitivity(
    candidates: PrecisionCandidates,
    precision: str,
    layers: Sequence[str],
    evaluator: AccuracyEvaluator,
    data: Dataset,
    build_log: BuildLog,
) -> Sensitivity:
    build_log.report("Preparing to rank layers", 0, 0)
    graph = equalized(candidates.graph, candidates.base.factors, layers if precision == INT8 else ())
    sizes = typical_sizes(graph.model, evaluator.info)
    macs = {node.name or "": count or 0 for node, count in node_macs(graph.model.graph, sizes).items()}
    count = _WORK_MACS / max(1.0, sum(macs.values()) * len(layers) / 2)
    samples = data.spread(int(min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES)))
    cut = BlockGraph(graph, evaluator.reference.parts)
    try:
        losses = _losses_by_block(cut, candidates, precision, layers, evaluator, samples, build_log)
    except BlockError:
        tracked = build_log.track("Ranking layers", layers, len(layers))
        losses = {name: _whole_loss(candidates.plan({precision: [name]}), evaluator, samples) for name in tracked}
    return Sensitivity(losses, macs, _links(cut.blocks, graph.model.graph, sizes))


def _whole_loss(plan: PrecisionPlan, evaluator: AccuracyEvaluator, samples: Dataset) -> float:
    """A slower trial that suits any model. As in a block's trial, the pinned nodes add no loss."""
    plan = _without_pins(plan)
    return sum(evaluator.loss(plan, lowering, samples, error_scale(plan.schemes)) for lowering in lowerings_of(plan))


def _without_pins(plan: PrecisionPlan) -> PrecisionPlan:
    types = {name: precision for name, precision in plan.types.items() if name not in plan.pinned}
    return replace(plan, types=types, computes_in={})


def _losses_by_block(
    cut: BlockGraph,
    candidates: PrecisionCandidates,
    precision: str,
    layers: Sequence[str],
    evaluator: AccuracyEvaluator,
    samples: Dataset,
    build_log: BuildLog,
) -> dict[str, float]:
    sessions, activations = [], dict(next(iter(samples)).arrays)
    for block in cut.blocks:
        sessions.append(BlockSession(cut.graph, block, activations))
        activations |= sessions[-1].run(activations)
    trials = _trials(cut, candidates, precision, layers, evaluator, activations)
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        for expected in build_log.track("Ranking layers", evaluator.reference.run_all(samples), len(samples)):
            activations = dict(expected.request.arrays)
            for session in sessions:
                activations |= session.run(activations)
            # The blocks' own outputs are the reference, so that a layer with no effect has a loss of exactly 0.
            exact = replace(
                expected, outputs={name: activations.get(name, each) for name, each in expected.outputs.items()}
            )
            # On Ctrl-C or an error, `map` cancels the trials that have not started.
            list(pool.map(partial(_run_trial, sessions, activations, exact), trials))
    return dict.fromkeys(layers, 0.0) | {trial.layer: trial.loss.value for trial in trials}


def _trials(
    cut: BlockGraph,
    candidates: PrecisionCandidates,
    precision: str,
    layers: Sequence[str],
    evaluator: AccuracyEvaluator,
    example: Arrays,
) -> list[_Trial]:
    """One lowering serves a layer of every block. Only a block with an If holds several, and needs more rounds."""
    trials, wanted = [], set(layers)
    for names in zip_longest(*([name for name in block.nodes if name in wanted] for block in cut.blocks)):
        plan = candidates.plan({precision: [name for name in names if name is not None]})
        plan = cut.adapted(replace(_without_pins(plan), factors={}))  # The cut graph is already equalized.
        graphs = [simulated(cut.graph, plan, lowering) for lowering in lowerings_of(plan)]
        for number, (block, name) in enumerate(zip(cut.blocks, names, strict=True)):
            if name is not None:
                lowered = [BlockSession(each, block, example) for each in graphs]
                trials.append(_Trial(name, number, lowered, evaluator.new_loss(error_scale([precision]))))
    return trials


def _run_trial(sessions: Sequence[BlockSession], activations: Arrays, exact: ReferenceResult, trial: _Trial) -> None:
    """Add the errors of both lowerings to the block's outputs, and run only the blocks that those reach."""
    changed, *others = (each.run(activations) for each in trial.lowered)
    for other in others:
        changed = {name: _with_both_errors(each, other[name], activations[name]) for name, each in changed.items()}
    arrays = ChainMap(changed, dict(activations))
    later = sessions[trial.block + 1 :]
    last_reader = {name: session for session in later for name in session.block.inputs}
    for session in later:
        if not changed.keys().isdisjoint(session.block.inputs):
            changed |= session.run(arrays)
            for name in session.block.inputs:
                if last_reader[name] is session and name not in exact.outputs:
                    changed.pop(name, None)
    trial.loss.add(exact, {name: arrays.get(name, each) for name, each in exact.outputs.items()})


def _with_both_errors(first: Array, second: Array, exact: Array) -> Array:
    """Return `first` where errors cannot be added: for indices, for sequences, and for a mask's infinities."""
    if getattr(first, "dtype", None) != np.float32 or not first.shape == second.shape == exact.shape:
        return first
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(exact), first + (second - exact), first)


def _links(blocks: Sequence[Block], nodes: ir.Graph, sizes: TensorShapes) -> list[Link]:
    number_of = {name: number for number, block in enumerate(blocks) for name in block.nodes}
    links = []
    for node in nodes:
        for value in node.outputs if node.name in number_of else ():
            if readers := {each.name or "" for each in value.consumers() if each.op_type in WEIGHTED}:
                writer = blocks[number_of[node.name or ""]].nodes[0]
                links.append(Link(frozenset({writer, *readers}), sizes.elements(value) or 0))
    return links
