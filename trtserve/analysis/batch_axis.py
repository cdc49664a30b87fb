"""Find the axis of a model's inputs that counts samples. A sequence-first model has it second, and some have none."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from trtserve.core.shapes import DYNAMIC
from trtserve.core.tensors import TensorSpec
from trtserve.graph.dynamic_shapes.fixed_batch import has_batch_axis, may_have_batch_axis
from trtserve.graph.dynamic_shapes.row_independence import BatchLayout, RowsNotIndependent, RowTracker
from trtserve.graph.dynamic_shapes.row_rules import ROW_RULES
from trtserve.graph.dynamic_shapes.shape_plan import ShapePlan
from trtserve.graph.operators import RECURRENT
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.dims import Dim, Dims
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import RULE_FAILURES, ShapeInference
from trtserve.graph.shape_inference.specs import input_spec

BatchAxes = dict[str, int]  # By the name of each input that has a batch.


def batch_axes(prepared: PreparedGraph, plan: ShapePlan) -> BatchAxes:
    """The builder's proof of independent rows also fails on most detectors, so a failure alone rules no axis out."""
    if plan.batching.mergeable:
        return {spec.name: 0 for spec in plan.inputs}
    specs = declared_inputs(prepared, plan)
    if not (axes := _axes_like(specs, 0)):
        return {}
    first, lead = _AxisTrace(prepared.model, axes), next(spec for spec in specs if spec.name in axes)
    size = (lead.shape or ())[0]
    may_be_sequence = len(lead.dim_names) == 3 or (len(lead.dim_names) == 2 and lead.dtype.startswith("int"))
    # The order of the tests spares the usual models a trace, which takes as long as the rest of the analysis.
    if first.is_stepped_through or (may_be_sequence and size != 1 and first.is_in_doubt(lead)):
        second = _AxisTrace(prepared.model, _axes_like(specs, 1))
        if second.axes and not second.mixes and (first.is_stepped_through or second.is_independent):
            return second.axes
    if first.is_stepped_through:
        return {}
    if size == 1 or has_batch_axis(lead) or first.is_independent:
        return axes
    if size == DYNAMIC:
        return axes if may_have_batch_axis(lead) and not first.mixes else {}
    return {} if may_be_sequence or (first.mixes and len(lead.dim_names) < 4) else axes


def declared_inputs(prepared: PreparedGraph, plan: ShapePlan) -> list[TensorSpec]:
    """Return the inputs as they were before the shape options fixed any axis."""
    declared = {value.name: input_spec(value) for value in prepared.source.inputs}
    specs = (declared.get(spec.name, spec) for spec in plan.inputs)
    return [
        TensorSpec(spec.name, spec.dtype, (DYNAMIC,) * len(planned.shape or ())) if spec.shape is None else spec
        for spec, planned in zip(specs, plan.inputs, strict=True)
    ]


def _axes_like(specs: Sequence[TensorSpec], axis: int) -> BatchAxes:
    """Return `axis` of the inputs where it is dynamic, and other axes of the same name; or else those of one size."""
    sizes = {spec.name: spec.shape[axis] for spec in specs if spec.shape and len(spec.shape) > axis}
    wanted = DYNAMIC if DYNAMIC in sizes.values() else next(iter(sizes.values()), None)
    axes = {name: axis for name, size in sizes.items() if size == wanted}
    labels = {spec.dim_names[axis] for spec in specs if spec.name in axes} - {""}
    return {spec.name: at for spec in specs for at, label in enumerate(spec.dim_names) if label in labels} | axes


@dataclass
class _AxisTrace:
    """What the graph does along one axis of its inputs, which is followed as if it were the batch."""

    model: ir.Model
    axes: BatchAxes

    @cached_property
    def is_stepped_through(self) -> bool:
        """Whether it is the time axis of an RNN, a GRU or an LSTM."""
        for node in self.model.graph:
            if node.op_type in RECURRENT and (sequence := node.inputs[0]) is not None:
                time = node.attributes.get_int("layout", 0)
                if any(map(dims.mentions_batch, (self._facts[sequence].shape or ())[time : time + 1])):
                    return True
        return False

    @property
    def is_independent(self) -> bool:
        return self._obstacle is None

    def is_in_doubt(self, spec: TensorSpec) -> bool:
        return self.mixes or not (self.is_independent or has_batch_axis(spec))

    @cached_property
    def mixes(self) -> bool:
        """Whether a known operator combines positions along it, or a tensor pairs them, as attention's scores do."""
        if self._obstacle is None:
            return False
        node, error = self._obstacle
        # A node that reads sizes may only have stopped the proof.
        known = (self._facts[value].elements for value in node.inputs if value is not None)
        reads_sizes = any(not isinstance(size, int) for each in known if each is not None for size in each.flat)
        if isinstance(error, RowsNotIndependent) and operator_of(node) in (*ROW_RULES, *RECURRENT) and not reads_sizes:
            return True
        shapes = (self._facts[value].shape or () for each in self.model.graph for value in each.outputs)
        return any(sum(map(dims.mentions_batch, shape)) > 1 for shape in shapes)

    @cached_property
    def _obstacle(self) -> tuple[ir.Node, Exception] | None:
        graph = self.model.graph
        rows = {each: BatchLayout(self.axes[each.name]) for each in graph.inputs if each.name in self.axes}
        tracker = RowTracker(self._facts, rows)
        for node in graph:
            try:
                tracker.visit(node)
            except (RowsNotIndependent, *RULE_FAILURES) as error:
                return node, error
        return None

    @cached_property
    def _facts(self) -> ShapeInference:
        symbols, shapes = dict[object, Dim](), dict[str, Dims]()
        for spec in (input_spec(value) for value in self.model.graph.inputs if value.shape is not None):
            sizes: list[Dim] = list(spec.shape or ())
            for axis in (axis for axis, size in enumerate(sizes) if size == DYNAMIC):
                label = spec.dim_names[axis] or (spec.name, axis)
                sizes[axis] = symbols.setdefault(label, dims.symbol(f"d{len(symbols)}"))
            if spec.name in self.axes:
                sizes[self.axes[spec.name]] = dims.BATCH
            shapes[spec.name] = tuple(sizes)
        return ShapeInference(self.model, shapes)
