"""From the user's graph to the one that will run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedOpsetsPass

from trtserve.core.errors import ModelError
from trtserve.core.shapes import OPEN, Shape
from trtserve.graph.passes import opsets
from trtserve.graph.passes.fold_if import fold_ifs
from trtserve.graph.passes.naming import name_nodes
from trtserve.graph.walk import subgraphs_of, values_read_by
from trtserve.graph.weights import lift_constants


@dataclass(frozen=True)
class TypeHints:
    """Precision beside the graph instead of in it, for a weakly typed TensorRT build."""

    fp16: bool
    int8: bool
    pins: dict[str, str]  # By node: the precision that it may not go below.
    ranges: dict[str, float]  # By tensor: the largest magnitude.
    unranged: tuple[str, ...] = ()  # Nodes that the plan has in INT8 and that run in FP16, for want of a range.
    float_results: frozenset[str] = frozenset()  # The pinned nodes whose results are all floats, and so are pinned too.


@dataclass
class PreparedGraph:
    """A working copy of a network, with functions inlined, known branches folded and dead nodes gone."""

    model: ir.Model
    source: ir.Graph
    notes: list[str]
    # The user's nodes behind each node, by its name, once passes merge nodes or add some that stand for none.
    stands_for: dict[str, tuple[str, ...]] = field(default_factory=dict)
    literal_qdq: bool = False  # Its integer kernels are chosen, so a backend must not make more of its Q/DQ nodes.
    hints: TypeHints | None = None
    faults: tuple[tuple[str, str], ...] = ()  # Q/DQ nodes that TensorRT would refuse or misread, each with why.

    def copy(self) -> "PreparedGraph":
        """The weights are shared."""
        return replace(self, model=self.model.clone(), stands_for=dict(self.stands_for))

    def pin(self, shapes: Mapping[str, Shape]) -> None:
        """Write fixed sizes into the inputs, so that the backend can optimize for them. -1 leaves an axis as it is."""
        for value in self.model.graph.inputs:
            if (shape := shapes.get(value.name or "")) is not None:
                declared = [None] * len(shape) if value.shape is None else list(value.shape)
                value.shape = ir.Shape([old if new == OPEN else new for old, new in zip(declared, shape, strict=True)])
        self.simplify()

    def simplify(self) -> None:
        self.notes += fold_ifs(self.model)
        remove_dead_nodes(self.model.graph)
        name_nodes(list(self.model.graph))

    def running_origins(self) -> set[str]:
        """The user's nodes that some node stands for, once `stands_for` is set."""
        return {origin for origins in self.stands_for.values() for origin in origins}

    def origins(self) -> dict[ir.Node, str]:
        """The user's node that each node stands for.

        Until `stands_for` is set, a pass puts its new nodes just before the one that takes over the user's tensor name.
        """
        if self.stands_for:
            return {node: self.stands_for.get(node.name or "", ("",))[0] for node in reversed(self.model.graph)}
        producers = {value.name: node.name or "" for node in self.source for value in node.outputs if value.name}
        origins, origin = {}, ""
        for node in reversed(self.model.graph):
            origin = next((producers[value.name] for value in node.outputs if value.name in producers), origin)
            origins[node] = origin
        return origins


def prepare(source: ir.Model, newest_opset: int) -> PreparedGraph:
    """`source` must be hoisted. It is left unchanged."""
    model = source.clone()
    if model.functions:
        try:
            InlinePass()(model)
        except (ir.passes.PassError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot inline the model's functions ({error}): export it without functions") from None
        lift_constants(model)
    remove_dead_nodes(model.graph)
    RemoveUnusedOpsetsPass()(model)
    forget_recorded_shapes(model)
    model, note = opsets.convert(model, newest_opset)
    forget_recorded_shapes(model)
    prepared = PreparedGraph(model, source.graph, [note] if note else [])
    prepared.simplify()
    return prepared


def forget_recorded_shapes(model: ir.Model) -> None:
    """They go stale when someone edits an input's batch size, and a backend would fold them into constants."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if node.graph is model.graph or not value.is_graph_output():
                value.shape = None


def remove_dead_nodes(graph: ir.Graph) -> None:
    # The library's pass also drops unused outputs, which changes what BatchNormalization computes.
    needed = set(graph.outputs)
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            for inner in ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node])):
                inner.resize_inputs(0)  # Or its inputs would still count it among their readers.
            graph.remove(node)
        else:
            for body in subgraphs_of(node):
                remove_dead_nodes(body)
            needed.update(values_read_by(node))
    for name in [
        name for name, value in graph.initializers.items() if value not in needed and not value.is_graph_input()
    ]:
        del graph.initializers[name]
