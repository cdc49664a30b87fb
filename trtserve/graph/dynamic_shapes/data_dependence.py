"""Find how a run depends on its inputs' values: data-dependent work, and inputs that index tables."""

import onnx_ir as ir

from trtserve.graph.operators import KEEPS_EVERY_ELEMENT
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.graph.walk import subgraphs_of


def has_static_cost(graph: ir.Graph, facts: ShapeInference) -> bool:
    """Whether a run's work depends only on the input shapes: no control flow, strings, or data-dependent shapes."""
    for node in graph:
        if subgraphs_of(node):
            return False
        for fact in (facts[value] for value in (*node.inputs, *node.outputs) if value is not None and value.name):
            if fact.shape is None or fact.dtype == ir.DataType.STRING or any(map(dims.is_data_dependent, fact.shape)):
                return False
    return True


_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_REARRANGING = (*KEEPS_EVERY_ELEMENT, "Gather", "GatherElements", "Slice", "Split")
_ACCEPT_ANY_VALUE = ("Equal", "Greater", "Less", "Shape", "Size")
_FUSED_TABLES = {0: 2, 1: 4}  # EmbedLayerNormalization's inputs: from each index input to its table.


def index_limits(graph: ir.Graph, facts: ShapeInference) -> dict[str, int]:
    """Return, by input, the size of the smallest table that it indexes, unless its values also have other uses."""
    limits = {}
    for value in graph.inputs:
        if value.dtype in _INDEX_TYPES:
            sizes = _table_sizes(value, facts, _REARRANGING)
            known = [size for size in sizes if size]
            if known and (len(known) == len(sizes) or min(known) == 1):
                limits[value.name or ""] = min(known)
    return limits


def strict_index_limits(model: ir.Model) -> dict[str, int]:
    """Return, by input, the size of the smallest table that all its values index. Larger values are invalid."""
    if not (inputs := [value for value in model.graph.inputs if value.dtype in _INDEX_TYPES]):
        return {}
    facts = ShapeInference(model)
    sizes = {value.name or "": list(filter(None, _table_sizes(value, facts, KEEPS_EVERY_ELEMENT))) for value in inputs}
    return {name: min(known) for name, known in sizes.items() if known}


def _table_sizes(start: ir.Value, facts: ShapeInference, followed: tuple[str, ...]) -> list[int | None]:
    """Return the sizes of the tables that `start` indexes via the `followed` operators, and None for any other use."""
    sizes: list[int | None] = []
    seen, waiting = {start}, [start]
    while waiting:
        for node, operand in waiting.pop().uses():
            op = node.op_type if node.graph is start.graph else ""
            is_index_cast = op == "Cast" and node.attributes["to"].value in _INDEX_TYPES
            if op == "Concat" or (operand == 0 and (op in followed or is_index_cast)):
                waiting += set(node.outputs) - seen
                seen.update(node.outputs)
            elif op in ("Gather", "GatherElements") and operand == 1:
                sizes.append(_size(node.inputs[0], node.attributes.get_int("axis") or 0, facts))
            elif op == "EmbedLayerNormalization" and operand in _FUSED_TABLES:
                sizes.append(_size(node.inputs[_FUSED_TABLES[operand]], 0, facts))
            elif op not in _ACCEPT_ANY_VALUE:
                sizes.append(None)
    return sizes


def _size(table: ir.Value | None, axis: int, facts: ShapeInference) -> int | None:
    shape = () if table is None else facts[table].shape or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None
