"""Infer every tensor's shape for given input shapes, including inside loops and branches."""

import math
from collections.abc import Mapping
from dataclasses import replace

import onnx
import onnx_ir as ir

from trtserve.core.shapes import Shape
from trtserve.graph.cost.constants import ConstantValues
from trtserve.graph.cost.extra_shapes import EXTRA_SHAPE_RULES
from trtserve.graph.cost.operators import CONTROL_FLOW
from trtserve.graph.cost.recorded import completed
from trtserve.graph.cost.sequences import SEQUENCE_RULES, members_of, sequence_of
from trtserve.graph.cost.upper_bounds import CONFLICT_RULES, UPPER_BOUND_RULES
from trtserve.graph.dla.layer import FoldingInference
from trtserve.graph.edit import input_of
from trtserve.graph.shape_inference.dims import Dims
from trtserve.graph.shape_inference.facts import (
    MAX_TRACKED_ELEMENTS,
    Conflict,
    TensorInfo,
    UnknownValue,
    elements_of,
    operator_of,
    whole_numbers,
)
from trtserve.graph.shape_inference.inference import RULE_FAILURES, constant_fact
from trtserve.graph.shape_inference.shape_rules import CONVOLUTIONS
from trtserve.graph.walk import subgraphs_of, values_read_by

# A shape conflict at these operators is an error. At others, backends often run anyway, so the size is just unknown.
SURELY_FAILING = ("Reshape", "STFT", *CONVOLUTIONS)
_INT64, _BOOL = onnx.TensorProto.INT64, onnx.TensorProto.BOOL
_MOST_UNROLLED_NODES = 5_000  # For a loop whose state changes its shape.


class TensorShapes(FoldingInference):
    """Concrete shapes. A data-dependent dimension is its upper bound with `at_most`, and otherwise stays unknown.

    Attributes:
        trips: For each Loop and Scan, the maximum number of iterations or None, and whether that number is exact.
        bounded: The nodes that produce a data-dependent shape, and the nodes downstream of them.
    """

    def __init__(
        self, model: ir.Model, inputs: Mapping[str, Shape], recorded: Mapping[str, TensorInfo], *, at_most: bool
    ) -> None:
        """`recorded` has the model file's own shape annotations, which are used where no rule gives a shape."""
        self.trips: dict[ir.Node, tuple[int | None, bool]] = {}
        self.bounded: set[ir.Node] = set()
        self._recorded, self._at_most = recorded, at_most
        self._branches: dict[ir.Node, list[ir.Graph]] = {}
        self._constants, self._unrolled = ConstantValues(self, model.opset_imports), 0
        super().__init__(model, inputs)

    def shape(self, value: ir.Value | None) -> Shape | None:
        """Return the shape, or None unless every dimension is known."""
        return None if value is None else _concrete(self[value].shape)

    def elements(self, value: ir.Value | None) -> int | None:
        """Return the number of elements of a tensor, or of all the tensors of a sequence."""
        return None if value is None else _count(self[value])

    def bodies(self, node: ir.Node) -> list[ir.Graph]:
        """Return a node's subgraphs, without a branch that cannot run at these shapes."""
        return self._branches.get(node) or subgraphs_of(node)

    def visit(self, node: ir.Node) -> None:
        super().visit(node)
        operator = operator_of(node)
        if any(value.producer() in self.bounded for value in values_read_by(node)):
            self.bounded.add(node)
        if operator not in CONTROL_FLOW and not self._is_sized(node) and self._compute_inputs(node):
            super().visit(node)
        try:
            if operator in CONTROL_FLOW:
                rules = {"If": self._if, "Loop": self._loop, "Scan": self._scan, "SequenceMap": self._sequence_map}
                self._set(node, rules[operator](node))
            elif operator in EXTRA_SHAPE_RULES:
                self._set(node, EXTRA_SHAPE_RULES[operator](self.site(node)))
            elif operator in SEQUENCE_RULES:
                self._set(node, [SEQUENCE_RULES[operator](self.site(node))])
            elif not self._is_sized(node):
                self._bound(node)
        except Conflict as conflict:
            self.conflicts[node] = str(conflict)
        except RULE_FAILURES:
            pass
        if node not in self.bounded or not onnx.defs.has(node.op_type, node.domain):
            for value in (value for value in node.outputs if self.elements(value) is None):
                self._facts[value] = completed(self[value], self._recorded.get(value.name or ""))
        if self._is_at_bound(node) and sum(self.elements(value) or 0 for value in node.outputs) > MAX_TRACKED_ELEMENTS:
            self.folded.discard(node)  # A tensor whose size the data decide is filled in each run.

    def _is_at_bound(self, node: ir.Node | None) -> bool:
        """Return whether a node's constant results may hold only while data-dependent sizes are at their largest."""
        return self._at_most and node in self.bounded

    def _is_sized(self, node: ir.Node) -> bool:
        return all(self.elements(value) is not None for value in node.outputs if value.name)

    def _set(self, node: ir.Node, facts: list[TensorInfo]) -> None:
        for value, fact in zip(node.outputs, facts, strict=False):
            self._facts[value] = fact if fact.dtype else replace(fact, dtype=self[value].dtype)
        self.conflicts.pop(node, None)

    def _compute_inputs(self, node: ir.Node) -> bool:
        """Compute the small constant inputs whose values inference does not trace. Return whether there were any."""
        if None in (self.elements(value) for value in node.inputs if value):
            return False
        arrays = {value: self._constants[value] for value in node.inputs if value and self[value].constant is None}
        found = {value: constant_fact(ir.tensor(array)) for value, array in arrays.items() if array is not None}
        self._facts.update(found)
        return bool(found)

    def _bound(self, node: ir.Node) -> None:
        operator, site = operator_of(node), self.site(node)
        if operator in UPPER_BOUND_RULES and node not in self.conflicts:
            if operator != "Slice" or self.shape(node.inputs[0]) is not None:
                self.bounded.add(node)
            rule = UPPER_BOUND_RULES[operator]
        elif operator in CONFLICT_RULES and node in self.conflicts and node in self.bounded:
            rule = CONFLICT_RULES[operator]
        else:
            return
        if self._at_most:
            self._set(node, [TensorInfo(*each) for each in zip(self._types(node), rule(site), strict=False)])

    def _types(self, node: ir.Node) -> list[int]:
        """Return the types of the outputs. ONNX gives none where shapes conflict, so it is not shown the shapes."""
        known = {value: self[value] for value in node.inputs if value is not None}
        self._facts.update({value: TensorInfo(fact.dtype) for value, fact in known.items()})
        results = self._infer_with_onnx(self.site(node))
        self._facts.update(known)
        return [each.dtype for each in results]

    def _infer_body(self, body: ir.Graph, inputs: list[TensorInfo]) -> list[TensorInfo]:
        self._facts.update(zip(body.inputs, inputs, strict=True))
        for node in body:
            self.folded.discard(node)
            self.conflicts.pop(node, None)
            self._constants.forget(node)
            self.visit(node)
        return [_without_values(self[value]) for value in body.outputs]

    def _if(self, node: ir.Node) -> list[TensorInfo]:
        branches = [node.attributes[name].as_graph() for name in ("else_branch", "then_branch")]
        results = {branch: self._infer_body(branch, []) for branch in branches}
        failing = {each for each in self.conflicts.keys() - self.bounded if operator_of(each) in SURELY_FAILING}
        runnable = [each for each in branches if failing.isdisjoint(each)]
        if (test := node.inputs[0]) is not None and (condition := self._constant_int(test)) is not None:
            taken, other = branches[condition], branches[not condition]
            # The other branch may run for fewer elements, such as for no boxes, unless it suits other shapes.
            suits = self.conflicts.keys().isdisjoint(other) and all(map(self._is_sized, other))
            suits &= list(map(_rank, results[taken])) == list(map(_rank, results[other]))
            runnable = branches if suits and self._is_at_bound(test.producer()) else [taken]
        self._branches[node] = runnable = runnable or branches
        if not self.bounded.isdisjoint(inner for each in runnable for inner in each):
            self.bounded.add(node)
        return [self._larger(node, *pair) for pair in zip(results[runnable[0]], results[runnable[-1]], strict=True)]

    def _larger(self, node: ir.Node, first: TensorInfo, second: TensorInfo) -> TensorInfo:
        if _layout(first) == _layout(second):
            return first
        if first.shape is None or second.shape is None or _rank(first) != _rank(second):
            return TensorInfo(first.dtype, other_type=first.other_type)
        self.bounded.add(node)
        shape = [
            a if a == b else max(a, b) if self._at_most and isinstance(a, int) and isinstance(b, int) else None
            for a, b in zip(first.shape, second.shape, strict=True)
        ]
        return TensorInfo(first.dtype, tuple(self.new_symbol() if size is None else size for size in shape))

    def _infer_loop_body(
        self,
        body: ir.Graph,
        leading: list[TensorInfo],
        carried: list[TensorInfo],
        trailing: list[TensorInfo],
        skipped: int,
    ) -> list[TensorInfo]:
        """Return the body's outputs. A loop-carried value whose shape changes between iterations has no shape."""
        carried = list(map(_without_values, carried))
        while True:
            results = self._infer_body(body, [*leading, *carried, *trailing])[skipped:]
            stable = [
                old if _layout(old) == _layout(new) else TensorInfo(old.dtype, other_type=old.other_type)
                for old, new in zip(carried, results, strict=False)
            ]
            if list(map(_layout, stable)) == list(map(_layout, carried)):
                return [*stable, *results[len(stable) :]]
            carried = stable

    def _unroll(
        self, body: ir.Graph, leading: list[TensorInfo], carried: list[TensorInfo], trips: int
    ) -> list[TensorInfo] | None:
        """Follow a growing state to the last iteration, and return its outputs. Return None for any other state."""
        results = list(map(_without_values, carried))
        for _ in range(trips):
            before = results[: len(carried)]
            results = self._infer_body(body, [*leading, *before])[1:]
            counts = [(_count(old), _count(new)) for old, new in zip(before, results, strict=False)]
            if any(old is None or new is None or new < old for old, new in counts):
                return None
        return results

    def _loop(self, node: ir.Node) -> list[TensorInfo]:
        (body,), carried = subgraphs_of(node), [self[value] for value in node.inputs[2:] if value is not None]
        self.trips[node] = None, False
        leading = [TensorInfo(_INT64, (), elements_of(self.new_symbol())), TensorInfo(_BOOL, ())]
        results = self._infer_loop_body(body, leading, carried, [], 1)
        most, condition = self._constant_int(input_of(node, 0)), input_of(node, 1)
        condition_out = body.outputs[0]
        while (copy := condition_out.producer()) is not None and copy.op_type == "Identity" and copy.inputs[0]:
            condition_out = copy.inputs[0]
        always_continues = condition_out is body.inputs[1] or self._constant_int(condition_out) == 1
        is_exact = most is not None and always_continues and (condition is None or self._constant_int(condition) == 1)
        most = None if most is None or most >= 2**31 - 1 else max(most, 0)  # Frameworks write "no limit" as INT_MAX.
        grows = any(_count(each) is None for each in results[: len(carried)])
        visits = (most or 0) * sum(1 for _ in body.all_nodes())
        if grows and most and (is_exact or self._at_most) and self._unrolled + visits <= _MOST_UNROLLED_NODES:
            self._unrolled += visits
            results = self._unroll(body, leading, carried, most) or self._infer_loop_body(body, leading, carried, [], 1)
        is_bound = any(self._is_at_bound(value.producer()) for value in node.inputs[:2] if value)
        self.trips[node] = most, is_exact and not grows and not is_bound
        count = most if most is not None and (is_exact or self._at_most) else self.new_symbol()
        if (not is_exact and (grows or results[len(carried) :])) or not self.bounded.isdisjoint(body):
            self.bounded.add(node)
        stacked = [
            replace(each, shape=None if each.shape is None else (count, *each.shape))
            for each in results[len(carried) :]
        ]
        return [*results[: len(carried)], *stacked]

    def _scan(self, node: ir.Node) -> list[TensorInfo]:
        site, (body,) = self.site(node), subgraphs_of(node)
        self.trips[node] = None, False
        scanned = site.attribute("num_scan_inputs")
        states, slices = len(node.inputs) - scanned, []
        if site.opset < 9:  # The first input has the rows' lengths, and the others a batch axis. ONNX has the shapes.
            rows = enumerate(map(site.fact, range(1, len(node.inputs))), 1)
            self._infer_body(
                body, [TensorInfo(each.dtype, each.known_shape()[1 + (i >= states) :]) for i, each in rows]
            )
            self.trips[node] = math.prod(whole_numbers(site.shape(states)[:2])), not site.has(0)
            return []
        for index, axis in enumerate(site.attribute("scan_input_axes", [0] * scanned), states):
            shape = list(site.shape(index))
            count = shape.pop(axis)
            slices.append(TensorInfo(site.fact(index).dtype, tuple(shape)))
        results = self._infer_loop_body(body, [], [site.fact(index) for index in range(states)], slices, 0)
        self.trips[node] = whole_numbers([count])[0], not self._is_at_bound(node)
        for index, axis in enumerate(site.attribute("scan_output_axes", [0] * (len(results) - states)), states):
            if (each := results[index].shape) is not None:
                place = axis % (len(each) + 1)
                results[index] = TensorInfo(results[index].dtype, (*each[:place], count, *each[place:]))
        return results

    def _sequence_map(self, node: ir.Node) -> list[TensorInfo]:
        site, (body,) = self.site(node), subgraphs_of(node)
        self.trips[node] = None, False
        if site.fact(0).members is None:  # The body is still inferred, to learn whether it has a matrix product.
            self._infer_body(body, [TensorInfo(self[value].dtype) for value in body.inputs])
        facts = list(map(site.fact, range(len(site.inputs))))
        rounds = [
            [each.members[index] if each.members else _without_values(each) for each in facts]
            for index in range(len(members_of(site)))
        ]
        distinct = {tuple(map(_layout, each)): each for each in sorted(rounds, key=lambda each: _count(each[0]) or 0)}
        results = {key: self._infer_body(body, each) for key, each in distinct.items()}  # The largest comes last.
        self.trips[node] = len(rounds), len(distinct) == 1
        outputs = zip(*(results[tuple(map(_layout, each))] for each in rounds), strict=True)
        return [sequence_of(members, members[0].dtype) for members in outputs]

    def _constant_int(self, value: ir.Value | None) -> int | None:
        array = None if value is None else self._constants[value]
        return int(array.item()) if array is not None and array.size == 1 else None


def _concrete(shape: Dims | None) -> Shape | None:
    try:
        return None if shape is None else tuple(whole_numbers(shape))
    except UnknownValue:
        return None


def _count(fact: TensorInfo) -> int | None:
    shapes = [_concrete(each.shape) for each in ((fact,) if fact.members is None else fact.members)]
    return None if None in shapes else sum(math.prod(shape or ()) for shape in shapes)


def _rank(fact: TensorInfo) -> int | None:
    return None if fact.shape is None else len(fact.shape)


def _layout(fact: TensorInfo) -> object:
    return fact.shape, None if fact.members is None else tuple(each.shape for each in fact.members)


def _without_values(fact: TensorInfo) -> TensorInfo:
    return replace(fact, elements=None, constant=None)
