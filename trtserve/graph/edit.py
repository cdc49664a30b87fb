"""Look up a node's operands and neighbors, and add nodes and constants to a model under unique names."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from trtserve.core.tensors import Array
from trtserve.core.text import unique_name
from trtserve.graph.walk import tensor_names


def constant_of(value: ir.Value | None) -> Array | None:
    """Return the content of an initializer or of a Constant node's output, or None for any other value."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def constant_value(name: str, tensor: ir.TensorProtocol) -> ir.Value:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def producer_of(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the node that computes `value`, if there is one and it has one of these operator types."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def only_consumer(value: ir.Value) -> ir.Node | None:
    """Return the value's only consumer, for fusion. None if it has other uses, is an output, or a subgraph reads it."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node


class _Named(Protocol):
    name: str | None

    @property
    def op_type(self) -> str: ...


def name_nodes(nodes: Sequence[_Named]) -> int:
    """Name unnamed nodes after their operator and position, and rename duplicates. Return how many changed.

    The first node with a name keeps it, and a generated name never collides with a later node's.
    """
    taken = {node.name for node in nodes if node.name}
    kept: set[str] = set()
    for position, node in enumerate(nodes):
        if node.name and node.name not in kept:
            kept.add(node.name)
        else:
            node.name = unique_name(f"{node.name or node.op_type}_{position}", taken)
    return len(nodes) - len(kept)


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = tensor_names(model.graph) | {node.name or "" for node in model.graph.all_nodes()}

    def new_name(self, wanted: str) -> str:
        return unique_name(wanted, self._taken)

    def constant(self, name: str, content: Array | np.generic | ir.TensorProtocol) -> ir.Value:
        is_array = isinstance(content, np.ndarray | np.generic)
        tensor: Any = ir.Tensor(np.array(content, order="C")) if is_array else content
        value = constant_value(self.new_name(name), tensor)
        self.model.graph.register_initializer(value)
        return value

    def set_input(self, node: ir.Node, index: int, value: ir.Value) -> None:
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, value)

    def add(
        self, anchor: ir.Node, operator: str, inputs: Sequence[ir.Value | None], name: str, **attributes: Any
    ) -> ir.Value:
        """Insert a single-output node before `anchor`. `operator` may have a domain prefix, as "com.microsoft.Gelu"."""
        assert anchor.graph is not None
        node = self._node(operator, inputs, name, attributes)
        anchor.graph.insert_before(anchor, node)
        return node.outputs[0]

    def follow(self, value: ir.Value, suffix: str, operator: str, *others: ir.Value, **attributes: Any) -> ir.Value:
        """Insert a node after a value's producer. It takes the value's name and uses; the value gets `suffix`."""
        producer = value.producer()
        assert producer is not None
        assert producer.graph is not None
        node = self._node(operator, [None, *others], f"{value.name}/{operator}", attributes)
        producer.graph.insert_after(producer, node)
        self.take_over(value, node.outputs[0], suffix)
        node.replace_input_with(0, value)
        return node.outputs[0]

    def take_over(self, old: ir.Value, new: ir.Value, suffix: str = "replaced") -> None:
        """Give `new` the name, the declared type and the uses of `old`, which is renamed with `suffix`."""
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        name, old.name = old.name, self.new_name(f"{old.name}/{suffix}")
        new.name = name
        if new.const_value is None:
            new.type, new.shape = old.type, old.shape
        old.type = old.shape = None

    def _node(self, operator: str, inputs: Sequence[ir.Value | None], name: str, attributes: dict[str, Any]) -> ir.Node:
        domain, _, op_type = operator.rpartition(".")
        self.model.opset_imports.setdefault(domain, 1)
        node = ir.node(op_type, inputs, attributes, domain=domain, name=self.new_name(name))
        node.outputs[0].name = node.name
        return node
