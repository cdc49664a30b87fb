"""Run a graph in ONNX Runtime to read its intermediate tensors."""

from collections.abc import Iterable

import onnx_ir as ir

from trtserve.backends.cpu.library import load_onnxruntime
from trtserve.backends.cpu.operators import unsupported_nodes
from trtserve.core.errors import ExecutionError, ModelError
from trtserve.core.tensors import Array
from trtserve.data.dataset import Request
from trtserve.graph.passes.prepare import remove_dead_nodes
from trtserve.graph.walk import values_read_by


def unrunnable_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes that ONNX Runtime cannot run, such as TensorRT plugins, and all nodes downstream of them."""
    nodes = set(unsupported_nodes(graph))
    for node in graph if nodes else ():
        if any(value.producer() in nodes for value in values_read_by(node)):
            nodes.add(node)
    return nodes


def measurable_outputs(graph: ir.Graph) -> list[ir.Value]:
    """Return the graph's outputs that ONNX Runtime can compute, and the inputs of the nodes that it cannot run."""
    unrunnable = unrunnable_nodes(graph)
    handed_over = [value for node in graph if node in unrunnable for value in values_read_by(node)]
    computed = [value for value in handed_over if (node := value.producer()) is not None and node.op_type != "Constant"]
    return [value for value in dict.fromkeys([*graph.outputs, *computed]) if value.producer() not in unrunnable]


class TensorProbe:
    """A session that returns the `wanted` tensors. `names` lists those that exist and can be computed.

    With `exact`, Q/DQ nodes are not fused into integer kernels, so the arithmetic is exactly the graph's.
    """

    def __init__(self, model: ir.Model, wanted: Iterable[str], *, exact: bool = False) -> None:
        load_onnxruntime()  # Imported late, so that a build without data works without ONNX Runtime.
        from trtserve.backends.cpu.compiler import open_model
        from trtserve.backends.cpu.session import ORT_ERRORS, plain_message, session_options

        model = model.clone()
        graph, unrunnable = model.graph, unrunnable_nodes(model.graph)
        values = {value.name: value for node in graph if node not in unrunnable for value in node.outputs}
        values.update({value.name: value for value in (*graph.inputs, *graph.initializers.values())})
        self.names = [name for name in dict.fromkeys(wanted) if name in values]
        graph.outputs.clear()
        graph.outputs.extend(values[name] for name in self.names)
        for value in graph.outputs:
            value.shape = value.shape if value.producer() is None else None
        remove_dead_nodes(graph)
        # Idle threads must not spin: NumPy and other sessions need the cores between runs.
        options = session_options(None, shares_cores=True)
        try:
            self._session = open_model(model, options, literal_qdq=exact) if self.names else None
        except ORT_ERRORS as error:
            raise ModelError(
                f"cannot measure this model, because ONNX Runtime does not load it: {plain_message(error)}. "
                "Export it with other types or another opset, or upgrade onnxruntime"
            ) from None

    def run(self, request: Request) -> dict[str, Array]:
        from trtserve.backends.cpu.session import ORT_ERRORS, plain_message

        if self._session is None:
            return {}
        try:
            return dict(zip(self.names, self._session.run(self.names, request.arrays), strict=True))
        except ORT_ERRORS as error:
            raise ExecutionError(
                f"the model failed on {request.origins[0]}: {plain_message(error)}. Give it inputs that it can run"
            ) from None
