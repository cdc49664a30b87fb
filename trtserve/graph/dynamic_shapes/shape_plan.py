"""Decide the shapes that an engine accepts, and check before the build that the graph can run them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtserve.core import machine
from trtserve.core.config import BuilderConfig, uses_dla
from trtserve.core.errors import ModelError
from trtserve.core.info import Batching
from trtserve.core.shapes import OPEN, ShapeRange, format_shapes
from trtserve.core.tensors import TensorSpec
from trtserve.core.text import quoted
from trtserve.graph.dynamic_shapes.fixed_batch import folding_node, has_batch_axis
from trtserve.graph.dynamic_shapes.row_independence import batch_shapes, check_rows
from trtserve.graph.dynamic_shapes.shape_options import Span, Spans, requested_spans
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.dims import Dims
from trtserve.graph.shape_inference.inference import Inference
from trtserve.graph.shape_inference.specs import input_spec, output_spec

_OPEN_SPAN = Span(0, OPEN, OPEN)
_PROBE_BATCH = 13  # Not a size that a graph is likely to allow by chance.
_MAX_CANDIDATES = 8


@dataclass(frozen=True)
class ShapePlan:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    ranges: dict[str, ShapeRange]
    batching: Batching
    facts: Inference
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Obstacle:
    node: str
    description: str
    sizes_involved: frozenset[int]


def default_max_batch() -> int:
    return 8 if machine.is_jetson() else 32


def plan_shapes(prepared: PreparedGraph, config: BuilderConfig) -> ShapePlan:
    """Also pins every fixed size in `prepared`."""
    graph = prepared.model.graph
    declared = [input_spec(value) for value in graph.inputs]
    spans, notes = requested_spans(declared, config), []
    fixed_by = None
    if any(spec.shape is None or OPEN in spec.shape for spec in declared):
        find_obstacle = _obstacle_finder(prepared)
        if spans != requested_spans(declared, BuilderConfig()):
            _check_stated(spans, find_obstacle)
        if fixed_by := _fix_folded_batch(prepared, declared, spans, config):
            notes.append(fixed_by.reason)
        for names in _undecided_batches(declared, spans):
            if found := _only_batch(names, spans, find_obstacle):
                size, obstacle = found
                reason = f"the graph fixes the batch at {size}: with {_PROBE_BATCH} rows, {obstacle.description}"
                fixed_by = Batching(False, reason, obstacle.node)
                notes.append(reason)
                for name in names:
                    spans[name][0] = Span.fixed(size)
        if uses_dla(config) and (open_batches := [axes for axes in spans.values() if axes and axes[0] is None]):
            notes.append("a DLA takes only fixed shapes, so the first dimension is 1; see --shapes")
            for axes in open_batches:
                axes[0] = Span.fixed(1)
        prepared.pin({name: tuple(_pinned(span) for span in axes) for name, axes in spans.items()})

    facts = Inference(prepared.model, batch_shapes(graph))
    batching = fixed_by or check_rows(prepared, facts)
    notes += _decide_batch(spans, batching)
    inputs = tuple(input_spec(value) for value in graph.inputs)
    if left_open := [spec.name for spec in inputs if spec.shape is None or None in spans[spec.name][1:]]:
        notes.append(f"the other dynamic dimensions of {quoted(left_open)} are left open")
    static = all(spec.shape is not None and OPEN not in spec.shape for spec in declared)
    outputs = tuple(
        output_spec(source, facts[value], trust_declared_sizes=static)
        for source, value in zip(prepared.source.outputs, graph.outputs, strict=True)
    )
    ranges = {name: _as_range([span or _OPEN_SPAN for span in axes]) for name, axes in spans.items()}
    return ShapePlan(inputs, outputs, ranges, batching, facts, tuple(notes))


def _pinned(span: Span | None) -> int:
    return span.min if span is not None and span.min == span.max else OPEN


def _as_range(spans: list[Span]) -> ShapeRange:
    return ShapeRange(*(tuple(getattr(span, bound) for span in spans) for bound in ("min", "opt", "max")))


def _decide_batch(spans: Spans, batching: Batching) -> list[str]:
    unbounded = [axes for axes in spans.values() if axes and (axes[0] is None or axes[0].max == OPEN)]
    if not unbounded:
        return []
    if not batching.mergeable:
        return ["the first dimension is left open, because it is not a batch of independent rows"]
    limit = default_max_batch()
    for axes in unbounded:
        first = axes[0] or Span.fixed(1)
        axes[0] = span = replace(first, max=max(limit, first.min))
    return [f"rows are independent, so the first dimension is a batch of {span.min} to {span.max}; see --max-batch"]


def _at(spans: Spans, bound: str) -> dict[str, Dims]:
    """The input shapes at one bound, with a symbol for each size that the user did not state."""
    index = ("min", "opt", "max").index(bound)
    return {
        name: tuple(
            getattr(span, bound) if span is not None and span.stated[index] else dims.symbol(f"i{number}a{axis}")
            for axis, span in enumerate(axes)
        )
        for number, (name, axes) in enumerate(spans.items())
    }


_Finder = Callable[[dict[str, Dims]], _Obstacle | None]


def _obstacle_finder(prepared: PreparedGraph) -> _Finder:
    # What ONNX objects to whatever the sizes is not the sizes' fault, and a backend often accepts it.
    regardless = Inference(prepared.model).conflicts

    def find(shapes: dict[str, Dims]) -> _Obstacle | None:
        facts = Inference(prepared.model, shapes)
        for node, reason in facts.conflicts.items():
            if node not in regardless:
                origin = prepared.origins()[node]
                return _Obstacle(origin, f"node {origin!r} ({node.op_type}) fails: {reason}", _sizes_at(node, facts))
        return None

    return find


def _sizes_at(node: ir.Node, facts: Inference) -> frozenset[int]:
    known = [facts[value] for value in node.inputs if value is not None]
    sizes = [
        size for fact in known for size in (*(fact.shape or ()), *(() if fact.elements is None else fact.elements.flat))
    ]
    return frozenset(size for size in sizes if isinstance(size, int) and size > 0)


def _check_stated(spans: Spans, find_obstacle: _Finder) -> None:
    checked = []
    for bound in ("max", "min", "opt"):
        shapes = _at(spans, bound)
        if shapes not in checked and (obstacle := find_obstacle(shapes)):
            spelled = {
                name: [size if isinstance(size, int) else "?" for size in shape] for name, shape in shapes.items()
            }
            raise ModelError(
                f"the model cannot run the {bound} shapes {format_shapes(spelled)}: {obstacle.description}. "
                "Ask for shapes that the graph allows, or export the model again with these axes dynamic"
            )
        checked.append(shapes)


def _undecided_batches(inputs: list[TensorSpec], spans: Spans) -> list[list[str]]:
    """The inputs whose first axis is still open, grouped by the model's name for it."""
    groups: dict[tuple[str, str], list[str]] = {}
    for spec in inputs:
        if spec.shape and spans[spec.name][0] is None:
            groups.setdefault((spec.dim_names[0], "" if spec.dim_names[0] else spec.name), []).append(spec.name)
    return list(groups.values())


def _only_batch(names: list[str], spans: Spans, find_obstacle: _Finder) -> tuple[int, _Obstacle] | None:
    """The one first dimension that the graph allows these inputs, if there is just one."""
    usual = _at(spans, "opt")

    def obstacle_at(size: int) -> _Obstacle | None:
        return find_obstacle(usual | {name: (size, *usual[name][1:]) for name in names})

    if (obstacle := obstacle_at(_PROBE_BATCH)) is None:
        return None
    candidates = sorted(obstacle.sizes_involved - {_PROBE_BATCH} | {1, 2})[:_MAX_CANDIDATES]
    allowed = [size for size in candidates if obstacle_at(size) is None]
    # A graph that needs a multiple of some size fails the probe too.
    if len(allowed) == 1 and obstacle_at(2 * allowed[0]) is not None:
        return allowed[0], obstacle
    return None


def _fix_folded_batch(
    prepared: PreparedGraph, inputs: list[TensorSpec], spans: Spans, config: BuilderConfig
) -> Batching | None:
    """A batch axis that was renamed after the export runs without an error, and gives one row for many samples."""
    open_first = [spec for spec in inputs if spec.shape and spec.shape[0] == OPEN]
    if not (config.max_batch or any(map(has_batch_axis, open_first))) or not (node := folding_node(prepared)):
        return None
    reason = f"the graph fixes the batch at 1: node {node!r} would join several samples into one row"
    for spec in open_first:
        if (span := spans[spec.name][0]) is not None and span.max != 1:
            raise ModelError(
                f"{reason}. Export the model again with a dynamic batch, or ask for a batch of 1. "
                f"If the first axis of {spec.name!r} is no batch, name it `frames` or `sequence`, and use --max-shapes"
            )
        spans[spec.name][0] = Span.fixed(1)
    return Batching(False, reason, node)
