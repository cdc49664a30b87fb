"""Replace each If whose condition is known with the branch that it takes."""

import onnx_ir as ir

from trtserve.core.text import unique_name
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.graph.walk import tensor_names


def fold_ifs(model: ir.Model) -> list[str]:
    """Fold the Ifs in place, and return a note for each."""
    notes: list[str] = []
    # A folded If may reveal the shape that decides the next one.
    while candidates := [node for node in model.graph if operator_of(node) == "If"]:
        facts, before = ShapeInference(model), len(notes)
        for node in candidates:
            condition = node.inputs[0] if node.inputs else None
            known = None if condition is None else facts[condition].elements
            if known is None or known.size != 1 or not isinstance(known.item(), int):
                continue
            branch = "then" if known.item() else "else"
            attribute = node.attributes.get(f"{branch}_branch")
            if attribute is not None and len(attribute.as_graph().outputs) == len(node.outputs):
                notes.append(f"If {node.name!r} always takes its {branch} branch, so it was folded")
                _inline_branch(model.graph, node, attribute.as_graph())
        if len(notes) == before:
            break
    return notes


def _inline_branch(graph: ir.Graph, node: ir.Node, branch: ir.Graph) -> None:
    taken = tensor_names(graph)
    results, inner = list(branch.outputs), list(branch)
    branch.outputs.clear()
    # Prefix the names: two branches may use the same ones, which would collide in the outer graph.
    for value in [branch.initializers.pop(name) for name in list(branch.initializers)]:
        value.name = unique_name(f"{node.name}/{value.name}", taken)
        graph.register_initializer(value)
    for each in inner:
        each.name = f"{node.name}/{each.name}"
        for value in each.outputs:
            value.name = value.name and unique_name(f"{node.name}/{value.name}", taken)
    branch.remove(inner)
    aliases = [ir.node("Identity", [result], name=f"{node.name}/result") for result in results]
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], inner + aliases, node.outputs, [alias.outputs[0] for alias in aliases]
    )
