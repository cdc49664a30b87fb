"""Rewrite TensorRT's EfficientNMS_TRT plugin in standard operators, for a backend that lacks it.

The steps are those of the plugin's kernels: sort each image's (box, class) pairs by score, decode the best 5,000, and
then repeatedly keep the best one that is left and drop those that overlap it. ONNX's NonMaxSuppression is not used,
because TensorRT-RTX cannot build it, and because it limits the boxes of each class and not of each image.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from trtserve.core.errors import ModelError
from trtserve.graph.edit import Editor
from trtserve.graph.operators import LARGEST_TOP_K
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.efficient_nms import NmsSettings, is_efficient_nms
from trtserve.graph.shape_inference.facts import NodeContext, describe
from trtserve.graph.shape_inference.inference import infer_with_subgraphs

_CANDIDATES = 5000  # The plugin looks at no more (box, class) pairs than this in one image.
_DROPPED = float(np.finfo(np.float32).min)  # The score of a pair that is no longer a candidate.
_AXES_ARE_AN_INPUT_FROM = {"ReduceSum": 13, "ReduceMax": 18}
_FLOAT, _INT32, _INT64, _BOOL = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL

Operand = ir.Value | float | list[int] | list[float]


def with_nms_expanded(prepared: PreparedGraph, *, static: bool) -> PreparedGraph:
    """Return the graph itself if it has no such node, or else a copy that `expand_nms` has changed."""
    if not any(map(is_efficient_nms, prepared.model.graph.all_nodes())):
        return prepared
    prepared = prepared.copy()
    made = expand_nms(prepared.model, static=static)
    if prepared.stands_for:
        prepared.stands_for |= {name: prepared.stands_for[plugin] for name, plugin in made.items()}
    return prepared


def expand_nms(model: ir.Model, *, static: bool) -> dict[str, str]:
    """Replace the nodes in place, and map the name of each new node to that of the one it came from.

    With `static`, no shape and no trip count depends on the scores, as TensorRT prefers. Otherwise the work shrinks
    with the number of candidates, which is faster on a CPU. The results are the same.
    """
    made: dict[str, str] = {}
    if not (plugins := list(filter(is_efficient_nms, model.graph.all_nodes()))):
        return made
    editor, facts = Editor(model), infer_with_subgraphs(model)
    for node in plugins:
        assert node.graph is not None
        site = facts.site(node)
        _check_operands(site)
        writer = _NodeWriter(editor, node.name or node.op_type)
        for old, new in zip(node.outputs, _Expansion(site, writer, static=static).outputs(), strict=True):
            if old.name:
                computed_type = new.type
                editor.take_over(old, new)
                new.type = computed_type  # Exporters cannot infer a plugin's types, so theirs may be wrong.
        node.graph.insert_before(node, writer.nodes)
        node.graph.remove(node, safe=True)
        added = ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=writer.nodes))
        made |= {each.name or "": node.name or "" for each in added}
    return made


def _check_operands(site: NodeContext) -> None:
    def refuse(problem: str) -> ModelError:
        return ModelError(f"{describe(site.node)} {problem}: export the model again")

    if len(site.inputs) not in (2, 3) or not (site.has(0) and site.has(1)) or len(site.node.outputs) != 4:
        raise refuse("needs boxes, scores and optionally anchors as inputs, and four outputs")
    boxes, scores = site.fact(0).shape, site.fact(1).shape
    if boxes is None or scores is None:
        return
    fits = len(boxes) in (3, 4) and len(scores) in (3, 4)
    if fits:
        sizes = [(boxes[-1], 4), *zip(boxes[:2], scores[:2], strict=True), *((size, 1) for size in scores[3:])]
        sizes += [(boxes[2], scores[2])] if len(boxes) == 4 and boxes[2] != 1 else []
        fits = not any(dims.surely_differ(*pair) for pair in sizes)
    if not fits:
        raise refuse(
            f"has boxes {dims.show(boxes)} and scores {dims.show(scores)}, expected [N,boxes,4] or "
            "[N,boxes,classes,4], and [N,boxes,classes]"
        )


class _NodeWriter:
    """Collects new nodes. Each call adds one, and a plain number or list among its operands becomes a constant."""

    def __init__(self, editor: Editor, prefix: str) -> None:
        self.editor, self.prefix = editor, prefix
        self.nodes: list[ir.Node] = []

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(self, count: int, operator: str, *operands: Operand, **attributes: Any) -> list[ir.Value]:
        inputs = [each if isinstance(each, ir.Value) else self.constant(each) for each in operands]
        name = self.editor.new_name(f"{self.prefix}/{operator}")
        node = ir.node(operator, inputs, attributes, num_outputs=count, name=name)
        for index, value in enumerate(node.outputs):
            value.name = self.editor.new_name(f"{name}:{index}")
        self.nodes.append(node)
        return list(node.outputs)

    def constant(self, content: float | list[int] | list[float]) -> ir.Value:
        array = np.array(content)
        array = array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64))
        return self("Constant", value=ir.Tensor(array))

    def cast(self, value: ir.Value, dtype: int) -> ir.Value:
        result = self("Cast", value, to=int(dtype))
        result.type = ir.TensorType(ir.DataType(dtype))
        return result

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Gather", self("Shape", value), [axis])

    def part(self, value: ir.Value, start: int, end: int, axis: int) -> ir.Value:
        return self("Slice", value, [start], [end], [axis])

    def filled(self, rows_like: ir.Value, width: Operand, content: float) -> ir.Value:
        shape = self("Concat", self.size(rows_like, 0), width, axis=0)
        return self("Expand", content, shape)

    def reduce(self, operator: str, value: ir.Value, axis: int) -> ir.Value:
        if self.editor.model.opset_imports[""] < _AXES_ARE_AN_INPUT_FROM[operator]:
            return self(operator, value, axes=[axis])
        return self(operator, value, [axis])

    def rows_at(self, table: ir.Value, indices: ir.Value) -> ir.Value:
        """Pick [N,K,width] from `table` [N,rows,width], by `indices` [N,K]."""
        width = self("Concat", [1, 1], self.size(table, 2), axis=0)
        return self("GatherElements", table, self("Expand", self("Reshape", indices, [0, 0, 1]), width), axis=1)

    def halves(self, boxes: ir.Value) -> tuple[ir.Value, ir.Value]:
        return self.part(boxes, 0, 2, 2), self.part(boxes, 2, 4, 2)

    def ordered_corners(self, boxes: ir.Value) -> tuple[ir.Value, ir.Value]:
        first, second = self.halves(boxes)
        return self("Min", first, second), self("Max", first, second)


class _Expansion:
    """The nodes for one plugin node. N is the batch size, M the number of candidates, and K `max_output_boxes`."""

    def __init__(self, site: NodeContext, writer: _NodeWriter, *, static: bool) -> None:
        self._op, self._static, self._settings = writer, static, NmsSettings.of(site.node)
        self._float_type = site.fact(0).dtype or _FLOAT
        # The arithmetic is in FP32 even for FP16 inputs, in which an area would overflow.
        self._boxes, self._scores, *self._anchors = (writer.cast(each, _FLOAT) for each in site.node.inputs if each)
        self._class_count = writer.size(self._scores, 2)

    def outputs(self) -> list[ir.Value]:
        op = self._op
        scores, box_indices, classes = self._candidates()
        boxes = self._decoded(box_indices, classes)
        picked, picked_scores = self._suppress(scores, boxes, classes)

        found = op("Greater", picked_scores, _DROPPED)
        kept_scores = op("Sigmoid", picked_scores) if self._settings.score_activation else picked_scores
        kept_boxes = op("Where", op("Reshape", found, [0, 0, 1]), op.rows_at(boxes, picked), 0.0)
        return [
            op.cast(op.reduce("ReduceSum", op.cast(found, _FLOAT), 1), _INT32),
            op.cast(kept_boxes, self._float_type),
            op.cast(op("Where", found, kept_scores, 0.0), self._float_type),
            op.cast(op("Where", found, op("GatherElements", classes, picked, axis=1), 0), _INT32),
        ]

    def _candidates(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Return the scores [N,M] of the best (box, class) pairs, and their boxes' indices and their classes."""
        op, threshold, background = self._op, self._just_under_threshold(), self._settings.background_class
        scores, shortlist = op("Reshape", self._scores, [0, 0, -1]), None
        if not self._static:  # Most boxes have no score that passes, and this is the only step that reads them.
            highest = op.reduce("ReduceMax", scores, 2)
            _, shortlist = self._sorted(highest, op("Greater", highest, threshold), 2**30)
            scores = op.rows_at(scores, shortlist)
        passes = op("Greater", scores, threshold)
        if background >= 0:
            each_class = op("Range", 0, op("Gather", self._class_count, 0), 1)
            passes = op("And", passes, op("Not", op("Equal", each_class, background)))
        best, pairs = (self._sorted_static if self._static else self._sorted)(scores, passes, _CANDIDATES)
        rows = op("Div", pairs, self._class_count)
        classes = op("Sub", pairs, op("Mul", rows, self._class_count))
        return best, rows if shortlist is None else op("GatherElements", shortlist, rows, axis=1), classes

    def _sorted(self, scores: ir.Value, passes: ir.Value, limit: int) -> list[ir.Value]:
        """Return up to `limit` of each image's scores that pass, and their indices, padded to the longest list."""
        op = self._op
        most = op("ReduceMax", op.reduce("ReduceSum", op.cast(op("Flatten", passes), _FLOAT), 1))
        count = op.cast(op("Clip", op("Reshape", most, [1]), 1.0, float(limit)), _INT64)
        return op.several(2, "TopK", op("Flatten", op("Where", passes, scores, _DROPPED)), count, axis=1)

    def _sorted_static(self, scores: ir.Value, passes: ir.Value, limit: int) -> list[ir.Value]:
        """Like `_sorted`, but padded to `limit`, which may be up to twice what one TopK can return."""
        op = self._op
        scores = op("Flatten", op("Where", passes, scores, _DROPPED))
        scores = op("Concat", scores, op.filled(scores, [limit], _DROPPED), axis=1)
        first, first_at = op.several(2, "TopK", scores, [LARGEST_TOP_K], axis=1)
        others = op("ScatterElements", scores, first_at, op.filled(scores, [LARGEST_TOP_K], _DROPPED), axis=1)
        second, second_at = op.several(2, "TopK", others, [limit - LARGEST_TOP_K], axis=1)
        best, indices = op("Concat", first, second, axis=1), op("Concat", first_at, second_at, axis=1)
        return [best, op("Where", op("Greater", best, _DROPPED), indices, 0)]  # The padding's would be out of range.

    def _just_under_threshold(self) -> float:
        """Return the largest score that is dropped. The plugin keeps one that equals the threshold, but not a NaN."""
        threshold = self._settings.score_threshold
        if self._settings.score_activation:  # The plugin compares logits.
            is_open = 0 < threshold < 1
            threshold = math.log(threshold / (1 - threshold)) if is_open else math.inf if threshold else -(2.0**15)
        return _just_under(float(np.array(threshold).astype(ir.DataType(self._float_type).numpy())))

    def _decoded(self, box_indices: ir.Value, classes: ir.Value) -> ir.Value:
        """Return the corners [N,M,4] of the candidates."""
        op, has_centers = self._op, self._settings.box_coding == 1
        per_box = op.size(op("Reshape", self._boxes, [0, 0, -1, 4]), 2)  # 1, or the number of classes.
        own_class = op("Mul", classes, op.cast(op("Greater", per_box, 1), _INT64))
        indices = op("Add", op("Mul", box_indices, per_box), own_class)
        boxes = op.rows_at(op("Reshape", self._boxes, [0, -1, 4]), indices)
        if self._anchors:
            for_each_image = op("Expand", self._anchors[0], op("Concat", op.size(boxes, 0), [1, 1], axis=0))
            anchors = op.rows_at(for_each_image, box_indices)
            if not has_centers:  # The plugin puts the corners of both in order first, even though one is an offset.
                return op("Add", *(op("Concat", *op.ordered_corners(each), axis=2) for each in (boxes, anchors)))
            (shift, growth), (center, size) = op.halves(boxes), op.halves(anchors)
            center, size = op("Add", op("Mul", shift, size), center), op("Mul", size, op("Exp", growth))
        elif has_centers:
            center, size = op.halves(boxes)
        else:
            return boxes
        half = op("Mul", size, 0.5)
        return op("Concat", op("Sub", center, half), op("Add", center, half), axis=2)

    def _suppress(self, scores: ir.Value, boxes: ir.Value, classes: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the indices [N,K] of the candidates that are kept, and their scores, padded with `_DROPPED`."""
        op, most = self._op, self._settings.max_output_boxes
        low, high = op.ordered_corners(boxes)
        edges = [op("Flatten", op.part(corner, axis, axis + 1, 2)) for corner in (low, high) for axis in (0, 1)]
        areas = op("Mul", op("Sub", edges[2], edges[0]), op("Sub", edges[3], edges[1]))
        body = self._loop_body(edges, areas, op.cast(classes, _FLOAT))
        _, *steps = op.several(3, "Loop", min(most, _CANDIDATES), True, scores, body=body)
        picked, picked_scores = (op("Flatten", op("Transpose", each, perm=[1, 0, 2])) for each in steps)

        def padded(value: ir.Value, filler: float) -> ir.Value:
            return op.part(op("Concat", value, op.filled(scores, [most], filler), axis=1), 0, most, 1)

        return padded(picked, 0), padded(picked_scores, _DROPPED)

    def _loop_body(self, edges: list[ir.Value], areas: ir.Value, classes: ir.Value) -> ir.Graph:
        """Return one step: keep each image's best candidate, and drop it and those that overlap it. All are [N,M]."""
        op = _NodeWriter(self._op.editor, f"{self._op.prefix}/step")
        inputs = [
            ir.Value(name=op.editor.new_name(f"{op.prefix}/{name}"), type=ir.TensorType(dtype), shape=ir.Shape(shape))
            for name, dtype, shape in (("count", _INT64, []), ("goes_on", _BOOL, []), ("scores", _FLOAT, [None] * 2))
        ]
        scores = inputs[2]
        best = op("ArgMax", scores, axis=1)

        def of_best(value: ir.Value) -> ir.Value:
            return op("GatherElements", value, best, axis=1)

        left, top, right, bottom = (
            op(inner, edge, of_best(edge)) for inner, edge in zip(("Max", "Max", "Min", "Min"), edges, strict=True)
        )
        shared = op("Mul", op("Relu", op("Sub", right, left)), op("Relu", op("Sub", bottom, top)))
        iou = op("Div", shared, op("Sub", op("Add", areas, of_best(areas)), shared))
        overlaps = op("Greater", iou, _just_under(self._settings.iou_threshold))  # False for 0 / 0, as in the plugin.
        if not self._settings.class_agnostic:
            overlaps = op("And", overlaps, op("Equal", classes, of_best(classes)))
        best_score = of_best(scores)
        dropped = op("Expand", _DROPPED, op("Shape", best))
        remaining = op("ScatterElements", op("Where", overlaps, _DROPPED, scores), best, dropped, axis=1)
        if self._static:
            goes_on = op("Identity", inputs[1])
        else:
            goes_on = op("Greater", op("ReduceMax", remaining, keepdims=0), _DROPPED)
        outputs = [goes_on, remaining, op("Identity", best), best_score]
        for value, dtype in zip(outputs, (_BOOL, _FLOAT, _INT64, _FLOAT), strict=True):
            value.type = ir.TensorType(dtype)
        return ir.Graph(inputs, outputs, nodes=op.nodes, name=op.prefix)


def _just_under(number: float) -> float:
    """Return the next lower FP32 number, which turns Greater into GreaterOrEqual. Opset 11 lacks that operator."""
    below = np.nextafter(np.float32(number), np.float32(-np.inf))
    return float(below if number else -np.finfo(np.float32).tiny)  # A processor may flush a subnormal number to 0.
