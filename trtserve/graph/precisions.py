"""The type that each of the user's nodes computes in."""

from collections import Counter

import onnx_ir as ir

from trtserve.core import dtypes
from trtserve.graph.inference import Inference
from trtserve.graph.prepare import Prepared

_SHORT_NAMES = {"float32": "fp32", "float16": "fp16", "float64": "fp64", "bfloat16": "bf16"}
_ANSWER_TYPES = (ir.DataType.BOOL, ir.DataType.INT64)  # What a comparison or an ArgMax returns, whatever it reads.


def node_precisions(prepared: Prepared, facts: Inference) -> dict[str, str]:
    found: dict[str, str] = {}
    for node, origin in prepared.origins().items():  # From the last node to the first.
        code = facts[node.outputs[0]].dtype
        first = node.inputs[0] if node.inputs else None
        if code in _ANSWER_TYPES and first is not None and node.op_type not in ("Shape", "Size"):
            code = facts[first].dtype
        if code in dtypes.BY_ONNX:
            name = dtypes.BY_ONNX[code].name
            found.setdefault(origin, _SHORT_NAMES.get(name, name.replace("float", "fp")))
    # A node that never runs, or whose type only the backend knows, is listed with the model's usual float type.
    usual = Counter(name for name in found.values() if name in _SHORT_NAMES.values()).most_common(1)
    return {node.name or "": found.get(node.name or "", usual[0][0] if usual else "fp32") for node in prepared.source}
