"""Count the multiply-accumulates (MACs) of each node, and their total in each precision."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain

import onnx_ir as ir

from trtserve.core.info import EngineInfo
from trtserve.core.shapes import DYNAMIC, Shape
from trtserve.core.tensors import Arrays
from trtserve.core.text import quoted
from trtserve.graph.cost.arithmetic import WITH_MACS, OperationCount, work_of
from trtserve.graph.cost.operators import known_op_type
from trtserve.graph.cost.sizes import TensorShapes
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.precisions import node_precisions
from trtserve.graph.walk import nested_nodes

_ASSUMED_SIZES = (128, 512)  # For a dimension with no bound: the first that the model can run.


def typical_sizes(model: ir.Model, info: EngineInfo, example: Iterable[Arrays] = ()) -> TensorShapes:
    """Infer every shape for one run at the engine's opt shapes or, if those are open, on the first `example`."""
    opt = {name: limits.opt for name, limits in info.shape_ranges.items()}
    if not any(DYNAMIC in shape[1:] for shape in opt.values()):
        choices = [{name: _filled(shape, 1) for name, shape in opt.items()}]
    elif (arrays := next(iter(example), None)) is not None:
        choices = [{name: array.shape for name, array in arrays.items()}]
    else:
        choices = [{name: _filled(shape, size) for name, shape in opt.items()} for size in _ASSUMED_SIZES]
    inferred = (TensorShapes(model, shapes, {}, at_most=True) for shapes in choices)
    first = next(inferred)
    return next((each for each in chain([first], inferred) if not each.conflicts), first)


def node_macs(graph: ir.Graph, sizes: TensorShapes) -> dict[ir.Node, int | None]:
    """Return the MACs of each convolution and matrix product, or None where its shapes are unknown.

    An If gives the nodes of its costlier branch. A Loop gives those of its body, once if its length is unknown.
    """
    found: dict[ir.Node, int | None] = {}
    for node in (node for node in graph if node not in sizes.folded):
        if bodies := [node_macs(body, sizes) for body in sizes.bodies(node)]:
            trips, _ = sizes.trips.get(node, (None, False))
            costliest = max(bodies, key=lambda body: (sum(filter(None, body.values())), len(body)))
            found |= {inner: macs and macs * (1 if trips is None else trips) for inner, macs in costliest.items()}
        elif known_op_type(node) in WITH_MACS:
            found[node] = work_of(node, sizes, lambda _: OperationCount()).macs
    return found


def with_macs(
    info: EngineInfo, graph: PreparedGraph, types: Mapping[str, str], example: Iterable[Arrays] = ()
) -> EngineInfo:
    """Return `info` with the MACs in each precision. A node that `types` does not name has the source's precision."""
    nodes = graph.model.graph
    if not any(node.op_type in WITH_MACS for node in nodes.all_nodes()):
        return info
    sizes, origins = typical_sizes(graph.model, info, example), graph.origins()
    for top in nodes:
        origins |= dict.fromkeys(nested_nodes(top), origins[top])
    own, counts, totals = node_precisions(graph, sizes), node_macs(nodes, sizes), Counter[str]()
    for node, macs in counts.items():
        if macs:
            totals[types.get(node.name or "") or own.get(origins[node], "fp32")] += macs
    if types and (unknown := {origins[node]: None for node, macs in counts.items() if macs is None}):
        note = f"the shares of the MACs leave out {quoted(unknown, 3)}, whose sizes are not known before a run"
        info = replace(info, notes=(*info.notes, note))
    return replace(info, macs_by_precision=dict(totals.most_common()))


def _filled(shape: Shape, size: int) -> Shape:
    """An open first dimension is taken for a batch of 1."""
    return tuple(each if each != DYNAMIC else size if axis else 1 for axis, each in enumerate(shape))
