"""Decide the shapes that an engine accepts, and check before the build that the graph can run them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtserve.core import machine
from trtserve.core.config import BuilderConfig, uses_dla
from trtserve.core.errors import ModelError
from trtserve.core.info import Batching
from trtserve.core.option_names import option
from trtserve.core.shapes import DYNAMIC, ShapeRange, format_shapes
from trtserve.core.tensors import TensorSpec
from trtserve.core.text import quoted
from trtserve.graph.dynamic_shapes.batch_rewrite import FreedBatch, free_batch
from trtserve.graph.dynamic_shapes.fixed_batch import batch_flattening_node, has_batch_axis, may_have_batch_axis
from trtserve.graph.dynamic_shapes.row_independence import batch_shapes, check_rows
from trtserve.graph.dynamic_shapes.shape_options import AxisRange, AxisRanges, requested_profiles, requested_ranges
from trtserve.graph.dynamic_shapes.size_limits import NO_LIMIT, apply_size_limits
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.dims import Dims
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.graph.shape_inference.specs import input_spec, output_spec

LEFT_OPEN = "left open"  # It marks the notes about axes with no upper bound.
DEFAULT_BATCH = "the first dimension is a batch of"  # And this the note about a batch that no option gave.
_UNBOUNDED = AxisRange(0, DYNAMIC, DYNAMIC)
_PROBE_BATCH = 13  # A prime, so that a graph is unlikely to accept it by chance.
_MAX_CANDIDATES = 8


@dataclass(frozen=True)
class ShapePlan:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    ranges: dict[str, ShapeRange]
    batching: Batching
    facts: ShapeInference
    notes: tuple[str, ...]
    freed: FreedBatch | None = None  # Set if the graph was rewritten to take more than one row.


class _OnlyOneRow(ModelError):
    """The first axis is declared dynamic and a larger size was requested, but the graph holds it at 1."""


@dataclass(frozen=True)
class _ShapeConflict:
    node: str
    description: str
    sizes_involved: frozenset[int]


def default_max_batch() -> int:
    return 8 if machine.is_jetson() else 32


def plan_shapes(prepared: PreparedGraph, config: BuilderConfig) -> ShapePlan:
    """Decide the shape ranges and the batching, and make every fixed dimension static in `prepared`.

    If `max_batch` asks for more rows than a model of batch 1 takes, `prepared` is rewritten to take them.
    """
    declared = [input_spec(value) for value in prepared.model.graph.inputs]
    wants_batch = 1 < (config.max_batch or 0) < NO_LIMIT
    if not (wants_batch and declared and all(map(may_have_batch_axis, declared))):
        return _plan(prepared, config)
    if any(spec.shape and spec.shape[0] == DYNAMIC for spec in declared):
        with suppress(_OnlyOneRow):
            return _plan(prepared, config)
    _pin_one_row(prepared, declared, config)
    freed = free_batch(prepared)
    plan = _plan(prepared, config)
    return replace(plan, notes=(freed.note, *plan.notes), freed=freed)


def _pin_one_row(prepared: PreparedGraph, declared: list[TensorSpec], config: BuilderConfig) -> None:
    """Fix the batch at 1, which is where its rewrite starts, and fix the other axes that `config` gives one size."""
    opened = [replace(spec, shape=(DYNAMIC, *(spec.shape or ())[1:])) for spec in declared]
    one_row = {name: [AxisRange.fixed(1), *axes[1:]] for name, axes in requested_ranges(opened, config).items()}
    if any(DYNAMIC in (spec.shape or ())[1:] for spec in declared):
        _check_explicit_shapes(one_row, _conflict_finder(prepared))
    prepared.pin({name: tuple(map(_pinned, axes)) for name, axes in one_row.items()})


def _plan(prepared: PreparedGraph, config: BuilderConfig) -> ShapePlan:
    graph = prepared.model.graph
    declared = [input_spec(value) for value in graph.inputs]
    by_input, notes = requested_ranges(declared, config), []
    fixed_by = None
    if any(spec.shape is None or DYNAMIC in spec.shape for spec in declared):
        find_conflict = _conflict_finder(prepared)
        if by_input != requested_ranges(declared, BuilderConfig()):
            # The corners of a hull may be shapes that no profile has.
            for requested in requested_profiles(declared, config) or [by_input]:
                _check_explicit_shapes(requested, find_conflict)
        if fixed_by := _fix_flattened_batch(prepared, declared, by_input, config):
            notes.append(fixed_by.reason)
        for names in _undecided_batches(declared, by_input):
            if found := _only_batch(names, by_input, find_conflict):
                size, conflict = found
                reason = f"the graph fixes the batch at {size}: with {_PROBE_BATCH} rows, {conflict.description}"
                fixed_by = Batching(False, reason, conflict.node)
                notes.append(reason)
                for name in names:
                    by_input[name][0] = AxisRange.fixed(size)
        if uses_dla(config) and (open_batches := [axes for axes in by_input.values() if axes and axes[0] is None]):
            notes.append(f"a DLA takes only fixed shapes, so the first dimension is 1; see {option('shapes')}")
            for axes in open_batches:
                axes[0] = AxisRange.fixed(1)
        prepared.pin({name: tuple(_pinned(limits) for limits in axes) for name, axes in by_input.items()})

    facts = ShapeInference(prepared.model, batch_shapes(graph))
    batching = fixed_by or check_rows(prepared, facts)
    apply_size_limits(graph, by_input, default_max_batch() if batching.mergeable else NO_LIMIT)
    notes += _decide_batch(by_input, batching)
    inputs = tuple(input_spec(value) for value in graph.inputs)
    if left_open := [spec.name for spec in inputs if spec.shape is None or None in by_input[spec.name][1:]]:
        notes.append(f"the other dynamic dimensions of {quoted(left_open)} are {LEFT_OPEN}")
    static = all(spec.shape is not None and DYNAMIC not in spec.shape for spec in declared)
    outputs = tuple(
        output_spec(source, facts[value], trust_declared_sizes=static)
        for source, value in zip(prepared.source.outputs, graph.outputs, strict=True)
    )
    ranges = {name: _as_range([limits or _UNBOUNDED for limits in axes]) for name, axes in by_input.items()}
    return ShapePlan(inputs, outputs, ranges, batching, facts, tuple(notes))


def _pinned(limits: AxisRange | None) -> int:
    return limits.min if limits is not None and limits.min == limits.max else DYNAMIC


def _as_range(axes: list[AxisRange]) -> ShapeRange:
    return ShapeRange(*(tuple(getattr(limits, bound) for limits in axes) for bound in ("min", "opt", "max")))


def _decide_batch(by_input: AxisRanges, batching: Batching) -> list[str]:
    unbounded = [axes for axes in by_input.values() if axes and (axes[0] is None or axes[0].max == DYNAMIC)]
    if not unbounded:
        return []
    if not batching.mergeable:
        return [f"the first dimension is {LEFT_OPEN}, because it is not a batch of independent rows"]
    limit = default_max_batch()
    for axes in unbounded:
        first = axes[0] or AxisRange.fixed(1)
        axes[0] = limits = replace(first, max=max(limit, first.min))
    sizes = f"{limits.min} to {limits.max}"
    return [f"rows are independent, so {DEFAULT_BATCH} {sizes}; see {option('max_batch')}"]


def _shapes_at(by_input: AxisRanges, bound: str) -> dict[str, Dims]:
    """Return the input shapes at one bound, with a symbol for each size that the user did not give."""
    index = ("min", "opt", "max").index(bound)
    return {
        name: tuple(
            getattr(limits, bound) if limits and limits.explicit[index] else dims.symbol(f"i{number}a{axis}")
            for axis, limits in enumerate(axes)
        )
        for number, (name, axes) in enumerate(by_input.items())
    }


_ConflictFinder = Callable[[dict[str, Dims]], _ShapeConflict | None]


def _conflict_finder(prepared: PreparedGraph) -> _ConflictFinder:
    # Ignore conflicts that occur at every size: the sizes are not their cause, and a backend often accepts them.
    at_any_size = ShapeInference(prepared.model).conflicts

    def find(shapes: dict[str, Dims]) -> _ShapeConflict | None:
        facts = ShapeInference(prepared.model, shapes)
        for node, reason in facts.conflicts.items():
            if node not in at_any_size:
                origin = prepared.origins()[node]
                description = f"node {origin!r} ({node.op_type}) fails: {reason}"
                return _ShapeConflict(origin, description, _sizes_at(node, facts))
        return None

    return find


def _sizes_at(node: ir.Node, facts: ShapeInference) -> frozenset[int]:
    known = [facts[value] for value in node.inputs if value is not None]
    sizes = [
        size for fact in known for size in (*(fact.shape or ()), *(() if fact.elements is None else fact.elements.flat))
    ]
    return frozenset(size for size in sizes if isinstance(size, int) and size > 0)


def _check_explicit_shapes(by_input: AxisRanges, find_conflict: _ConflictFinder) -> None:
    checked = []
    for bound in ("max", "min", "opt"):
        shapes = _shapes_at(by_input, bound)
        if shapes not in checked and (conflict := find_conflict(shapes)):
            spelled = {
                name: [size if isinstance(size, int) else "?" for size in shape] for name, shape in shapes.items()
            }
            problem = f"the model cannot run the {bound} shapes {format_shapes(spelled)}: {conflict.description}"
            if not find_conflict({name: (1, *shape[1:]) if shape else () for name, shape in shapes.items()}):
                raise _OnlyOneRow(f"{problem}. {_how_to_free()}, or export the model again with a dynamic batch")
            raise ModelError(
                f"{problem}. Ask for shapes that the graph allows, or export the model again with these axes dynamic"
            )
        checked.append(shapes)


def _undecided_batches(inputs: list[TensorSpec], by_input: AxisRanges) -> list[list[str]]:
    """Return the inputs whose first axis is still undecided, grouped by that axis' name."""
    groups: dict[tuple[str, str], list[str]] = {}
    for spec in inputs:
        if spec.shape and by_input[spec.name][0] is None:
            groups.setdefault((spec.dim_names[0], "" if spec.dim_names[0] else spec.name), []).append(spec.name)
    return list(groups.values())


def _only_batch(
    names: list[str], by_input: AxisRanges, find_conflict: _ConflictFinder
) -> tuple[int, _ShapeConflict] | None:
    """Return the only batch size that the graph can run for these inputs, and why others fail; or else None."""
    opt = _shapes_at(by_input, "opt")

    def conflict_at(size: int) -> _ShapeConflict | None:
        return find_conflict(opt | {name: (size, *opt[name][1:]) for name in names})

    if (conflict := conflict_at(_PROBE_BATCH)) is None:
        return None
    candidates = sorted(conflict.sizes_involved - {_PROBE_BATCH} | {1, 2})[:_MAX_CANDIDATES]
    allowed = [size for size in candidates if conflict_at(size) is None]
    # A graph that needs a multiple of some size fails the probe too.
    if len(allowed) == 1 and conflict_at(2 * allowed[0]) is not None:
        return allowed[0], conflict
    return None


def _fix_flattened_batch(
    prepared: PreparedGraph, inputs: list[TensorSpec], by_input: AxisRanges, config: BuilderConfig
) -> Batching | None:
    """Fix the batch at 1 if the graph flattens it. Such a graph would run, but return one row for many samples."""
    open_first = [spec for spec in inputs if spec.shape and spec.shape[0] == DYNAMIC]
    if not (config.max_batch or any(map(has_batch_axis, open_first))) or not (node := batch_flattening_node(prepared)):
        return None
    reason = f"the graph fixes the batch at 1: node {node!r} would join several samples into one row"
    for spec in open_first:
        if (limits := by_input[spec.name][0]) is not None and limits.max != 1:
            raise _OnlyOneRow(
                f"{reason}. {_how_to_free()}, or ask for a batch of 1. "
                f"If the first axis of {spec.name!r} is not a batch, name it `frames` or `sequence`, "
                f"and use {option('max_shapes')}"
            )
        by_input[spec.name][0] = AxisRange.fixed(1)
    return Batching(False, reason, node)


def _how_to_free() -> str:
    return f"Free a batch that is the first axis of every input with {option('max_batch')}"
