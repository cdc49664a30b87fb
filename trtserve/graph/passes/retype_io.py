"""Change the types of a model's inputs and outputs by inserting Casts."""

from collections.abc import Mapping

import onnx_ir as ir

from trtserve.core.dtypes import DType
from trtserve.core.errors import ModelError
from trtserve.graph.edit import Editor
from trtserve.graph.shape_inference.inference import ShapeInference


def retype_io(model: ir.Model, facts: ShapeInference, wanted: Mapping[str, DType]) -> None:
    graph, editor = model.graph, Editor(model)
    if bare := [each.name for each in graph.outputs if each.name in wanted and each.producer() is None]:
        raise ModelError(f"no node computes the output {bare[0]!r}, so its type cannot be changed: keep it")
    for value in [each for each in graph.inputs if each.name in wanted]:
        inner = editor.add(graph[0], "Cast", [None], f"{value.name}/Cast", to=int(facts[value].dtype))
        value.replace_all_uses_with(inner)
        graph[0].replace_input_with(0, value)
        value.dtype = ir.DataType(wanted[value.name or ""].onnx)
    for value in dict.fromkeys(each for each in graph.outputs if each.name in wanted):
        readers, dtype = list(value.uses()), wanted[value.name or ""].onnx
        editor.follow(value, "inner", "Cast", to=int(dtype)).dtype = ir.DataType(dtype)
        for node, index in readers:
            node.replace_input_with(index, value)
