"""Detect a graph that hard-codes a batch size of 1, although its input declares a dynamic batch."""

import re

import onnx_ir as ir

from trtserve.core.shapes import DYNAMIC
from trtserve.core.tensors import TensorSpec
from trtserve.graph.dynamic_shapes.row_independence import batch_shapes
from trtserve.graph.operators import READS_ONLY_SIZES
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.graph.walk import values_read_by

_IMAGE_RANK = 4
_RESHAPING = ("Flatten", "Reshape", "Unsqueeze")
_NOT_A_BATCH = re.compile("^t$|time|frame|seq|tile|patch|crop|view", re.IGNORECASE)


def has_batch_axis(spec: TensorSpec) -> bool:
    name = spec.dim_names[0]
    return "batch" in name.lower() or (len(spec.dim_names) >= _IMAGE_RANK and may_have_batch_axis(spec))


def may_have_batch_axis(spec: TensorSpec) -> bool:
    """Whether the first axis is dynamic or 1, and is not named as something else, such as frames."""
    if not spec.shape or spec.shape[0] not in (1, DYNAMIC):
        return False
    return "batch" in spec.dim_names[0].lower() or not _NOT_A_BATCH.search(spec.dim_names[0])


def batch_flattening_node(prepared: PreparedGraph) -> str | None:
    """Return the source node that reshapes the batch into a first dimension of 1, if that reaches an output."""
    graph = prepared.model.graph
    facts = ShapeInference(prepared.model, batch_shapes(graph))
    joined: dict[ir.Value, ir.Node] = {}  # Tensors whose batch is merged with another axis, and the cause.
    moved: dict[ir.Value, ir.Node] = {}  # Tensors whose batch is a later axis, as in a sequence-first layout.
    for node in (each for each in graph if each.op_type not in READS_ONLY_SIZES):
        read = values_read_by(node)
        for value in node.outputs:
            shape = facts[value].shape or ()
            if any(map(dims.mentions_batch, shape[:1])):
                continue
            starts = node.op_type in _RESHAPING and shape[:1] == (1,) and any(map(dims.mentions_batch, shape))
            causes = moved if dims.BATCH in shape else joined
            if (cause := next((causes[each] for each in read if each in causes), node if starts else None)) is not None:
                causes[value] = cause
    for value, declared in zip(graph.outputs, prepared.source.outputs, strict=True):
        # An export that intends the batch to be a later axis declares that axis as dynamic.
        sizes = list(declared.shape or ())
        is_intended = not sizes or (isinstance(sizes[0], int) and not all(isinstance(size, int) for size in sizes))
        if (cause := joined.get(value, None if is_intended else moved.get(value))) is not None:
            return prepared.origins()[cause]
    return None
