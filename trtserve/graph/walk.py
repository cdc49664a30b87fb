"""Graph traversals that take subgraphs into account."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            graphs.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            graphs.extend(attribute.as_graphs())
    return graphs


def values_read_by(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, followed by the outer values that its subgraphs capture."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs_of(node):
        own = {*graph.inputs, *graph.initializers.values(), *(value for inner in graph for value in inner.outputs)}
        used = [value for inner in graph for value in values_read_by(inner)] + list(graph.outputs)
        values.extend(value for value in used if value not in own)
    return values


def tensor_names(graph: ir.Graph) -> set[str]:
    names = {
        value.name for each in (graph, *graph.subgraphs()) for value in (*each.inputs, *each.initializers.values())
    }
    names.update(value.name for node in graph.all_nodes() for value in node.outputs)
    return {name for name in names if name}


def every_tensor(graph: ir.Graph) -> list[str]:
    """Return the names of the top-level inputs and node outputs, in order."""
    return [value.name for value in (*graph.inputs, *(each for node in graph for each in node.outputs)) if value.name]


def proto_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a GraphProto, and then every graph nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for nested in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                yield from proto_graphs(nested)
