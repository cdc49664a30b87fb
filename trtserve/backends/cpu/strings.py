"""Run a session on very many strings, without holding the GIL for long.

ONNX Runtime converts a whole array of strings in one call, and has no function that makes an OrtValue of one.
So tiny graphs do that in pieces: constants that are concatenated on the way in, and slices on the way out.
They are written directly as protobuf, since serving an engine imports no graph tooling.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import numpy as np
import onnxruntime as ort

from trtserve.backends.cpu.session import Session, open_session, session_options
from trtserve.backends.cpu.values import OrtValue, from_value, to_value
from trtserve.core import dtypes
from trtserve.core.dtypes import DType
from trtserve.core.pacing import object_array, pause, pieces
from trtserve.core.tensors import Array, Arrays
from trtserve.protocol.wire import field_start, varint

MANY = 1 << 15  # ONNX Runtime converts fewer strings in a few milliseconds.
_PIECE = 4096
_STRING, _INT64 = dtypes.STRING.onnx, dtypes.BY_NAME["int64"].onnx
_IR_VERSION, _OPSET = 8, 17
_string_start = lru_cache(1024)(partial(field_start, 6))  # Of a TensorProto's string_data.


def run_in_pieces(
    session: Session, outputs: Sequence[str], inputs: Arrays, types: Mapping[str, DType], options: ort.RunOptions
) -> list[Array]:
    """As `session.run`. `types` has the type of each input."""
    values = {name: any_to_value(array, types[name]) for name, array in inputs.items()}
    results = session.run_with_ort_values(outputs, values, options)
    del values
    pause()
    return [_from_value(each) if each.element_type() == _STRING else from_value(each) for each in results]


def any_to_value(array: Array, dtype: DType) -> OrtValue:
    """As `to_value`, for strings too."""
    return _to_value(array) if dtype is dtypes.STRING else to_value(array, dtype)


def _to_value(array: Array) -> OrtValue:
    flat, parts = array.reshape(-1), dict[str, OrtValue]()
    for piece in list(pieces(flat.size, _PIECE)) or [slice(0)]:
        strings = [each.encode() for each in flat[piece]]
        tensor = _number(1, len(strings)) + _number(2, _STRING) + _field(8, b"x")
        tensor += b"".join([_string_start(len(each)) + each for each in strings])
        pause()
        parts[f"x{len(parts)}"] = _run(_session(_node("Identity", ["x"]) + _field(5, tensor), {}), {})
        pause()
    whole = _run(_session(_node("Concat", [*parts], axis=0), dict.fromkeys(parts, _STRING)), parts)
    while parts:
        parts.popitem()
        pause()
    return _reshaped(whole, array.shape)


def _from_value(value: OrtValue) -> Array:
    shape = value.shape()
    flat = object_array(math.prod(shape))
    if flat.size:
        whole, inputs = _reshaped(value, [flat.size]), {"x": _STRING, "start": _INT64, "stop": _INT64}
        slicer = _session(_node("Slice", [*inputs]), inputs)
        for piece in pieces(flat.size, _PIECE):
            bounds = {"start": _integers([piece.start]), "stop": _integers([piece.stop])}
            flat[piece] = _run(slicer, {"x": whole, **bounds}).numpy()
    return flat.reshape(shape)


def _reshaped(value: OrtValue, shape: Sequence[int]) -> OrtValue:
    if value.shape() == list(shape):
        return value
    session = _session(_node("Reshape", ["x", "shape"], allowzero=1), {"x": _STRING, "shape": _INT64})
    return _run(session, {"x": value, "shape": _integers(shape)})


def _integers(numbers: Sequence[int]) -> OrtValue:
    return ort.OrtValue.ortvalue_from_numpy(np.array(numbers, np.int64))


def _run(session: Session, inputs: Mapping[str, OrtValue]) -> OrtValue:
    return session.run_with_ort_values(["y"], inputs)[0]


def _session(graph: bytes, inputs: Mapping[str, int]) -> Session:
    """`graph` has the fields of a GraphProto whose output is the strings "y". `inputs` has the type of each."""
    graph += b"".join(_field(11, _value_info(*each)) for each in inputs.items())
    graph += _field(12, _value_info("y", _STRING)) + _field(2, b"strings")
    options = session_options(1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    return open_session(_number(1, _IR_VERSION) + _field(8, _number(2, _OPSET)) + _field(7, graph), options)


def _node(operator: str, inputs: Sequence[str], **integers: int) -> bytes:
    attributes = b"".join(
        _field(5, _field(1, name.encode()) + _number(3, value) + _number(20, 2)) for name, value in integers.items()
    )
    names = b"".join(_field(1, name.encode()) for name in inputs)
    return _field(1, names + _field(2, b"y") + _field(4, operator.encode()) + attributes)


def _value_info(name: str, onnx_type: int) -> bytes:
    return _field(1, name.encode()) + _field(2, _field(1, _number(1, onnx_type)))


def _field(number: int, content: bytes) -> bytes:
    return field_start(number, len(content)) + content


def _number(number: int, value: int) -> bytes:
    return varint(number << 3) + varint(value)
