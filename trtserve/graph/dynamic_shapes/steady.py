"""Whether a run's work is set by its input shapes alone. Only then does one quick run say that the next will be."""

import onnx_ir as ir

from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.inference import Inference
from trtserve.graph.walk import subgraphs_of


def is_steady(graph: ir.Graph, facts: Inference) -> bool:
    """Not with a loop or a branch, with strings, or with any tensor whose size comes from data or is unknown."""
    for node in graph:
        if subgraphs_of(node):
            return False
        for fact in (facts[value] for value in (*node.inputs, *node.outputs) if value is not None and value.name):
            if fact.shape is None or fact.dtype == ir.DataType.STRING or any(map(dims.is_unforeseen, fact.shape)):
                return False
    return True
