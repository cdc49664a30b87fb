"""Normalize a graph's inputs and outputs, so that TensorRT's parser neither renames them nor guesses their types."""

from collections import defaultdict

import onnx_ir as ir

from trtserve.core import dtypes
from trtserve.core.info import EngineInfo
from trtserve.graph.edit import Editor
from trtserve.graph.passes.prepare import PreparedGraph, remove_dead_nodes
from trtserve.graph.shape_inference.inference import ShapeInference


def normalize_io(graph: PreparedGraph, info: EngineInfo, *, casts_on_host: bool) -> PreparedGraph:
    """Return a copy whose outputs are distinct, typed, and each produced by a node.

    With `casts_on_host`, an input or output that is only cast to or from FP16 becomes FP16, because a DLA cannot cast.
    """
    graph = graph.copy()
    nodes, editor = graph.model.graph, Editor(graph.model)
    distinct = {spec.name: (value, spec) for value, spec in zip(nodes.outputs, info.outputs, strict=True)}
    nodes.outputs.clear()
    nodes.outputs.extend(value for value, _ in distinct.values())
    for index, (value, spec) in enumerate(distinct.values()):
        if value.producer() is None:
            alias = ir.node("Identity", [value], name=editor.new_name(f"{value.name}/output"))
            nodes.append(alias)
            nodes.outputs[index] = value = alias.outputs[0]
            value.name = alias.name
            graph.stands_for[alias.name or ""] = ("",)
        value.type = ir.TensorType(ir.DataType(dtypes.BY_NAME[spec.dtype].onnx))
    drop_ambiguous_dim_names(nodes, info)
    if casts_on_host:
        _drop_io_casts(graph, editor)
    return graph


def _drop_io_casts(graph: PreparedGraph, editor: Editor) -> None:
    nodes, half, facts = graph.model.graph, ir.TensorType(ir.DataType.FLOAT16), ShapeInference(graph.model)

    def is_cast(node: ir.Node | None) -> bool:
        ends = {facts[value].dtype for value in (*node.inputs, *node.outputs) if value} if node else set()
        is_ours = node is not None and node.op_type == "Cast" and not graph.stands_for[node.name or ""][0]
        return is_ours and ends == {ir.DataType.FLOAT, ir.DataType.FLOAT16}

    inputs = [value for value in nodes.inputs if value.consumers() and all(map(is_cast, value.consumers()))]
    outputs = [value for value in nodes.outputs if is_cast(value.producer()) and not value.uses()]
    for value in inputs:
        for cast in value.consumers():
            cast.outputs[0].replace_all_uses_with(value)
        value.type = half
    for value in outputs:
        last = value.producer()
        if last is not None and (result := last.inputs[0]) is not None and result.producer() is not None:
            editor.take_over(value, result)
            result.type = half
    remove_dead_nodes(nodes)


def drop_ambiguous_dim_names(graph: ir.Graph, info: EngineInfo) -> None:
    """Remove dimension names that are used with different ranges: TensorRT requires same-named axes to be equal."""
    spans = defaultdict(set)
    for spec in info.inputs:
        if (limits := info.shape_ranges.get(spec.name)) is not None:
            for label, *span in zip(spec.dim_names, limits.min, limits.opt, limits.max, strict=False):
                spans[label].add(tuple(span))
    for value in graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                [size if isinstance(size, int) or len(spans[size.value or ""]) == 1 else None for size in value.shape]
            )
