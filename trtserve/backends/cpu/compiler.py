"""Make the CPU payload. ONNX Runtime's optimised graph is tied to its version and processor, so it is left out."""

from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper

from trtserve.backends.cpu import payload
from trtserve.backends.cpu.guard_division import guard_division
from trtserve.backends.cpu.session import (
    ORT_ERRORS,
    Session,
    SessionOptions,
    open_session,
    open_with_weights,
    session_options,
)
from trtserve.backends.cpu.values import raw_value
from trtserve.core.blob import Files, MemoryBlob
from trtserve.core.errors import ModelError
from trtserve.core.text import listed, quoted
from trtserve.graph import lineage
from trtserve.graph.facts import operator_of
from trtserve.graph.legacy_opsets import FIRST_MODERN_OPSET
from trtserve.graph.prepare import Prepared
from trtserve.graph.walk import proto_graphs
from trtserve.graph.weights import WeightFile, large_weights, serialise, without_weights

# Later IR versions add only element types and metadata, and older ONNX Runtimes refuse the number alone.
_IR_VERSION = 10


def compile_model(prepared: Prepared, weights: WeightFile) -> Files:
    prepared = guard_division(prepared)
    model = prepared.model
    offsets = weights.offsets_in(model)
    proto = _for_onnx_runtime(serialise(model, weights))
    index = [
        payload.Weight(name, int(tensor.dtype), tuple(tensor.shape.numpy()), weights.name, offsets[name], tensor.nbytes)
        for name, tensor in large_weights(model).items()
    ]
    return {
        payload.MODEL: MemoryBlob(proto.SerializeToString()),
        payload.WEIGHT_INDEX: MemoryBlob(payload.WEIGHTS_JSON.dump_json(index)),
        payload.LINEAGE: MemoryBlob(payload.LINEAGE_JSON.dump_json(lineage.record(prepared))),
        payload.SETTINGS: MemoryBlob(payload.SETTINGS_JSON.dump_json(payload.Settings(prepared.literal_qdq))),
        weights.name: weights.blob,
    }


def open_model(model: ir.Model, options: SessionOptions, *, literal_qdq: bool = False) -> Session:
    """A session on a hoisted model in memory, with no payload made."""
    proto = _for_onnx_runtime(without_weights(model))
    values = {
        name: raw_value(np.frombuffer(tensor.tobytes(), np.uint8), int(tensor.dtype), tensor.shape.numpy())
        for name, tensor in large_weights(model).items()
    }
    return open_with_weights(proto.SerializeToString(), values, options, literal_qdq=literal_qdq)


def _for_onnx_runtime(proto: onnx.ModelProto) -> onnx.ModelProto:
    """It shares a buffer between tensors whose axes are named alike, and exporters give unequal axes one name."""
    proto.ir_version = _IR_VERSION
    values = (value for graph in proto_graphs(proto.graph) for value in (*graph.input, *graph.output))
    named = (axis for value in values for axis in value.type.tensor_type.shape.dim if axis.dim_param)
    for number, axis in enumerate(named):
        axis.dim_param += f"#{number}"
    return proto


@cache
def newest_opset() -> int:
    """ONNX Runtime does not tell which opset is its newest, so try them."""
    value = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy"]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", value[:1], value[1:])
    for opset in range(onnx.defs.onnx_opset_version(), FIRST_MODERN_OPSET, -1):
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=_IR_VERSION)
        try:
            open_session(model.SerializeToString(), session_options(threads=1))
        except ORT_ERRORS:
            continue
        return opset
    return FIRST_MODERN_OPSET


@cache
def _known_operators() -> frozenset[tuple[str, str]]:
    schemas = ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    # It knows some TensorRT plugins by name, but cannot run them.
    return frozenset((schema.domain, schema.name) for schema in schemas if not schema.name.endswith("_TRT"))


def lacking_nodes(graph: ir.Graph) -> dict[ir.Node, list[str]]:
    """The top-level nodes that ONNX Runtime cannot run, each with the operators that it lacks there."""
    lacking = defaultdict(list)
    for top in graph:
        for node in ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[top])):
            if (node.domain, node.op_type) not in _known_operators():
                lacking[top].append(operator_of(node))
    return lacking


def refuse_unknown_operators(prepared: Prepared) -> None:
    """List them all at once. ONNX Runtime would stop at the first."""
    unknown: dict[str, list[str]] = defaultdict(list)
    origins = prepared.origins()
    for node, operators in lacking_nodes(prepared.model.graph).items():
        for operator in operators:
            unknown[operator].append(origins[node])
    if unknown:
        lines = (f"{operator!r} in node {quoted(nodes, limit=5)}" for operator, nodes in unknown.items())
        raise ModelError(
            f"the CPU backend (ONNX Runtime {ort.__version__}) lacks these operators. Export the model without them "
            "(a TensorRT plugin runs only on TensorRT: build there, or prepare the model with `trtserve export`), "
            f"or upgrade onnxruntime if they are new:{listed(lines)}"
        )
