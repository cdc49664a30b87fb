"""Make the CPU payload. ONNX Runtime's optimised graph is tied to its version and processor, so it is left out."""

from collections import defaultdict
from functools import cache

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper

from trtserve.backends.cpu import payload
from trtserve.backends.cpu.session import ORT_ERRORS, open_session, session_options
from trtserve.core.blob import Files, MemoryBlob
from trtserve.core.errors import ModelError
from trtserve.core.text import listed, quoted
from trtserve.graph import lineage
from trtserve.graph.facts import operator_of
from trtserve.graph.legacy_opsets import FIRST_MODERN_OPSET
from trtserve.graph.prepare import Prepared
from trtserve.graph.weights import WEIGHTS_FILE, WeightFile, large_weights, without_weights

# Later IR versions add only element types and metadata, and older ONNX Runtimes refuse the number alone.
_IR_VERSION = 10


def compile_model(prepared: Prepared, weights: WeightFile) -> Files:
    model = prepared.model
    _refuse_unknown_operators(prepared)
    offsets = weights.offsets_in(model)
    proto = without_weights(model, offsets)
    proto.ir_version = _IR_VERSION
    index = [
        payload.Weight(name, int(tensor.dtype), tuple(tensor.shape.numpy()), WEIGHTS_FILE, offsets[name], tensor.nbytes)
        for name, tensor in large_weights(model).items()
    ]
    return {
        payload.MODEL: MemoryBlob(proto.SerializeToString()),
        payload.WEIGHT_INDEX: MemoryBlob(payload.WEIGHTS_JSON.dump_json(index)),
        payload.LINEAGE: MemoryBlob(payload.LINEAGE_JSON.dump_json(lineage.record(prepared))),
        WEIGHTS_FILE: weights.blob,
    }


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


def _refuse_unknown_operators(prepared: Prepared) -> None:
    """List them all at once. ONNX Runtime would stop at the first."""
    unknown: dict[str, list[str]] = defaultdict(list)
    for top, origin in reversed(prepared.origins().items()):
        for node in ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[top])):
            if (node.domain, node.op_type) not in _known_operators():
                unknown[operator_of(node)].append(origin)
    if unknown:
        lines = (f"{operator!r} in node {quoted(nodes, limit=5)}" for operator, nodes in unknown.items())
        raise ModelError(
            f"the CPU backend (ONNX Runtime {ort.__version__}) lacks these operators. Export the model without them "
            f"(a TensorRT plugin runs only on TensorRT), or upgrade onnxruntime if they are new:{listed(lines)}"
        )
