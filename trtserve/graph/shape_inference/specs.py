"""Describe a graph's inputs and outputs as TensorSpecs."""

import onnx_ir as ir

from trtserve.core import dtypes
from trtserve.core.errors import ModelError
from trtserve.core.shapes import DYNAMIC
from trtserve.core.tensors import TensorSpec
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.facts import TensorInfo


def input_spec(value: ir.Value) -> TensorSpec:
    dtype = _dtype_name("input", value, TensorInfo())
    if value.shape is None:
        return TensorSpec(value.name or "", dtype, None)
    shape = tuple(size if isinstance(size, int) else DYNAMIC for size in value.shape)
    names = tuple("" if isinstance(size, int) else size.value or "" for size in value.shape)
    return TensorSpec(value.name or "", dtype, shape, names)


def output_spec(declared: ir.Value, fact: TensorInfo, *, trust_declared_sizes: bool) -> TensorSpec:
    """Describe an output. Inferred sizes win, since declared ones are often left over from the exporter's example."""
    dtype = _dtype_name("output", declared, fact)
    recorded = None if declared.shape is None else list(declared.shape)
    if fact.shape is None and recorded is None:
        return TensorSpec(declared.name or "", dtype, None)
    inferred = [None] * len(recorded or ()) if fact.shape is None else list(fact.shape)
    hints = recorded if recorded is not None and len(recorded) == len(inferred) else [DYNAMIC] * len(inferred)
    shape, names = [], []
    for axis, (size, hint) in enumerate(zip(inferred, hints, strict=True)):
        trusted = (trust_declared_sizes and not (size and dims.is_data_dependent(size))) or (
            fact.shape is None and axis > 0
        )
        shape.append(
            size if isinstance(size, int) else max(hint, DYNAMIC) if isinstance(hint, int) and trusted else DYNAMIC
        )
        names.append("" if isinstance(hint, int) or shape[-1] != DYNAMIC else hint.value or "")
    return TensorSpec(declared.name or "", dtype, tuple(shape), tuple(names))


def _dtype_name(role: str, value: ir.Value, fact: TensorInfo) -> str:
    if fact.other_type is not None or not isinstance(value.type, ir.TensorType | None):
        raise ModelError(
            f"{role} {value.name!r} is a sequence, a map or an optional, and an engine takes and returns only "
            "tensors: export the model with tensors there"
        )
    code = fact.dtype or (int(value.dtype) if value.dtype else 0)
    if code not in dtypes.BY_ONNX:
        found = f"the type {ir.DataType(code).name}, which no backend runs" if code else "no type"
        raise ModelError(f"{role} {value.name!r} has {found}: export the model with a numeric, bool or string type")
    return dtypes.BY_ONNX[code].name
