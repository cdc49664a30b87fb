"""Add a detector's decoding to its graph, in the form that DeepStream's parser for TensorFlow's SSD reads.

That parser finds three float32 outputs by name, and takes each box as y1, x1, y2, x2 in fractions of the input.
nvinfer then applies the score threshold and NMS, so the graph needs neither.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Array
from trtserve.exporters.box_table import BoxTable, grid_for
from trtserve.exporters.weakly_typed_onnx import AXES_AS_INPUT_FROM
from trtserve.graph.edit import Editor
from trtserve.graph.operators import LARGEST_TOP_K
from trtserve.graph.passes import opsets
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints, remove_dead_nodes
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.graph.walk import tensor_names
from trtserve.processing.postprocessors.box_layouts import Size
from trtserve.processing.postprocessors.detections import BOXES, CLASSES, SCORES
from trtserve.processing.postprocessors.detector import Detector

_OPSET = 11  # The oldest with GatherElements and Range.
_LARGEST_LOGARITHM = 10  # Of a size in strides. Its exponential is far past any image, and still finite in FP16.
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def add_decoding(
    graph: PreparedGraph, hints: TypeHints, info: EngineInfo, size: Size
) -> tuple[TypeHints, frozenset[str]]:
    """Replace the raw outputs in place. Return the hints for the new graph, and the new nodes that compute floats."""
    if graph.model.opset_imports.setdefault("", _OPSET) < _OPSET:
        graph.model = opsets.upgrade(graph.model, _OPSET)
    model, decoder = graph.model, _Decoder(graph.model, info, size)
    own_nodes = set(model.graph)
    # With a range, a raw output could be stored as INT8, which has 256 values for coordinates and scores together.
    raw_floats = {spec.name for spec in info.outputs if "float" in spec.dtype}
    ranges = {name: limit for name, limit in hints.ranges.items() if name not in raw_floats}
    results = dict(zip((BOXES, SCORES, CLASSES), decoder.decode(), strict=True))
    model.graph.outputs.clear()
    for value in ir.convenience.create_value_mapping(model.graph).values():
        if (name := value.name or "") in results:
            value.name = decoder.editor.new_name(f"{name}/raw")
            ranges |= {value.name: ranges.pop(name)} if name in ranges else {}
    for name, value in results.items():
        value.name, value.type = name, ir.TensorType(_FLOAT)
        model.graph.outputs.append(value)
    remove_dead_nodes(model.graph)

    facts, batch = infer_with_subgraphs(model), (model.graph.inputs[0].shape or [None])[0]
    for name, value in results.items():
        value.shape = ir.Shape([batch, decoder.rows, 4] if name == BOXES else [batch, decoder.rows])
    tensors = tensor_names(model.graph)
    hints = replace(hints, ranges={name: limit for name, limit in ranges.items() if name in tensors})
    added = (node for node in model.graph if node not in own_nodes and node.op_type != "Cast")
    return hints, frozenset(node.name or "" for node in added if facts[node.outputs[0]].dtype == _FLOAT)


class _Decoder:
    def __init__(self, model: ir.Model, info: EngineInfo, size: Size) -> None:
        detector = Detector(info)
        self.editor, self._raw = Editor(model), {value.name: value for value in model.graph.outputs}
        self._table, self._size = BoxTable.of(detector.layout), size
        self._specs = {spec.name: spec for spec in info.outputs}
        settings = detector.settings
        self._limit = min(settings.max, LARGEST_TOP_K) if settings.iou is None else LARGEST_TOP_K
        # The input has its final size by now, which may settle a number of rows that the model leaves open.
        main, axis = self._table.parts[0], -1 if self._table.is_transposed else -2
        inferred = infer_with_subgraphs(model)[self._raw[main]].shape
        known = (shape[axis] for shape in (inferred, self._specs[main].shape) if shape)
        self.rows = next((rows for rows in known if isinstance(rows, int) and rows > 0), None)

    def decode(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Return the boxes [N, K, 4], the scores [N, K] and the classes [N, K]."""
        table, rows = self._table, self._joined()
        if table.class_index is not None:
            return self._finished_detections(rows, table.class_index)
        boxes, values = self._boxes(rows), self._slice(rows, table.class_scores)
        if table.activation == "sigmoid":
            return self._best_pairs(boxes, self._add("Sigmoid", values))
        if table.activation == "softmax":
            values = self._slice(self._add("Softmax", values, axis=2), range(len(table.class_scores) - 1))
        best, classes = self._top(values, 1, axis=2)
        scores = self._reshape(best, 0, -1)
        if table.score is not None:
            scores = self._add("Mul", scores, self._column(rows, table.score))
        return boxes, scores, self._add("Cast", self._reshape(classes, 0, -1), to=_FLOAT)

    def _joined(self) -> ir.Value:
        """The table as float32 [N, rows, columns]."""
        table, parts = self._table, []
        for name in table.parts:
            spec, part = self._specs[name], self._raw[name]
            shape = spec.shape or ()
            if spec.dtype != "float32":
                part = self._add("Cast", part, to=_FLOAT)
            if not table.has_batch:
                part = self._unsqueeze(part, 0)
            parts.append(part if len(shape) - table.has_batch == 2 else self._unsqueeze(part, 2))
        joined = parts[0] if len(parts) == 1 else self._add("Concat", *parts, axis=2)
        return self._add("Transpose", joined, perm=[0, 2, 1]) if table.is_transposed else joined

    def _boxes(self, rows: ir.Value) -> ir.Value:
        table, (width, height) = self._table, self._size
        first, second = (self._add("Gather", rows, [y, x], axis=2) for x, y in (table.box[:2], table.box[2:]))
        unit: Array = np.ones((1, 1, 2)) if table.is_normalized else 1 / np.array([[[height, width]]])
        if table.is_encoded:
            grid = grid_for(self._size, self.rows)[None]
            first, unit = self._add("Add", first, grid[..., 1::-1]), unit * grid[..., 2:]
            second = self._add("Exp", self._add("Min", second, np.full((1, 1, 1), float(_LARGEST_LOGARITHM))))
        first, second = self._add("Mul", first, unit), self._add("Mul", second, unit / (2 if table.is_center else 1))
        if table.is_center:
            first, second = self._add("Sub", first, second), self._add("Add", first, second)
        return self._add("Concat", first, second, axis=2)

    def _finished_detections(self, rows: ir.Value, class_index: int) -> tuple[ir.Value, ir.Value, ir.Value]:
        table = self._table
        assert table.score is not None
        if self.rows is None:  # nvinfer allocates its buffers once, so pad the table and take a fixed number of rows.
            rows = self._add("Pad", rows, [0, 0, 0, 0, self._limit, 0])
        boxes, scores, classes = self._boxes(rows), self._column(rows, table.score), self._column(rows, class_index)
        if table.count is not None:
            scores = self._within_count(scores, table.count)
        if self.rows is None:
            scores, chosen = self._top(scores, self._limit, axis=1)
            boxes, classes = self._take(boxes, chosen), self._add("GatherElements", classes, chosen, axis=1)
            self.rows = self._limit
        return boxes, scores, classes

    def _within_count(self, scores: ir.Value, output: str) -> ir.Value:
        """Give the unused rows, which may hold anything, a score under every threshold."""
        count = self._reshape(self._add("Cast", self._raw[output], to=_INT64), -1, 1)
        if self.rows is None:
            positions = self._add("Range", 0, self._add("Gather", self._add("Shape", scores), 1), 1)
        else:
            positions = self._constant(np.arange(self.rows))
        return self._add("Where", self._add("Less", self._reshape(positions, 1, -1), count), scores, np.array([[-1.0]]))

    def _best_pairs(self, boxes: ir.Value, scores: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Choose among all pairs of a box and a class, because one box may have several classes."""
        classes = len(self._table.class_scores)
        self.rows = min(self._limit, self.rows * classes) if self.rows else self._limit
        best, pairs = self._top(self._reshape(scores, 0, -1), self.rows, axis=1)
        chosen = self._add("Div", pairs, [[classes]])
        indices = self._add("Sub", pairs, self._add("Mul", chosen, [[classes]]))
        return self._take(boxes, chosen), best, self._add("Cast", indices, to=_FLOAT)

    def _take(self, boxes: ir.Value, chosen: ir.Value) -> ir.Value:
        indices = self._add("Concat", *[self._reshape(chosen, 0, -1, 1)] * 4, axis=2)
        return self._add("GatherElements", boxes, indices, axis=1)

    def _top(self, values: ir.Value, count: int, axis: int) -> tuple[ir.Value, ir.Value]:
        best = self._add("TopK", values, [count], axis=axis)
        node = best.producer()
        assert node is not None
        node.resize_outputs(2)
        node.outputs[1].name = self.editor.new_name(f"{node.name}/indices")
        return best, node.outputs[1]

    def _column(self, rows: ir.Value, index: int) -> ir.Value:
        return self._add("Gather", rows, index, axis=2)

    def _slice(self, rows: ir.Value, columns: range) -> ir.Value:
        return self._add("Slice", rows, [columns.start], [columns.stop], [2])

    def _reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self._add("Reshape", value, list(shape))

    def _unsqueeze(self, value: ir.Value, axis: int) -> ir.Value:
        if self.editor.model.opset_imports[""] < AXES_AS_INPUT_FROM:
            return self._add("Unsqueeze", value, axes=[axis])
        return self._add("Unsqueeze", value, [axis])

    def _constant(self, content: Any) -> ir.Value:
        array = np.asarray(content)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.editor.constant("decode/constant", array)

    def _add(self, operator: str, *operands: Any, **attributes: Any) -> ir.Value:
        """Append a node. An operand that is not a value becomes a constant."""
        inputs = [each if isinstance(each, ir.Value) else self._constant(each) for each in operands]
        node = ir.node(operator, inputs, attributes, name=self.editor.new_name(f"decode/{operator}"))
        node.outputs[0].name = node.name
        self.editor.model.graph.append(node)
        return node.outputs[0]
