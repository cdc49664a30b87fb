"""Convert tensors of the types that ONNX Runtime's NumPy bridge lacks: bfloat16, 8-bit floats and packed integers."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from trtserve.core import dtypes
from trtserve.core.dtypes import DType
from trtserve.core.tensors import Array

OrtValue = Any


def raw_value(content: Array, onnx_type: int, shape: Sequence[int]) -> OrtValue:
    """Wrap bytes that are in ONNX's raw layout in an OrtValue."""
    count = math.prod(shape)
    if content.size < count:  # A packed type. The bridge takes the shape from the array, so pad to a byte each.
        content = np.concatenate([content, np.zeros(count - content.size, np.uint8)])
    width = content.size // count if count else dtypes.BY_ONNX[onnx_type].numpy.itemsize
    carrier = content.view(f"u{width}").reshape(shape)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(carrier, onnx_type)


def to_value(array: Array, dtype: DType) -> OrtValue:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if bits := dtype.packed_bits:
        padded = np.concatenate([content, np.zeros(-content.size % (8 // bits), np.uint8)]) & ((1 << bits) - 1)
        content = np.bitwise_or.reduce(padded.reshape(-1, 8 // bits) << _shifts(bits), axis=1)
    return raw_value(content, dtype.onnx, array.shape)


def from_value(value: OrtValue) -> Array:
    dtype, shape = dtypes.BY_ONNX[value.element_type()], value.shape()
    if dtype.native:
        return np.array(value.numpy())
    content = np.empty(value.tensor_size_in_bytes(), np.uint8)
    if content.size:
        ctypes.memmove(content.ctypes.data, value.data_ptr(), content.size)
    if bits := dtype.packed_bits:
        content = ((content[:, None] >> _shifts(bits)) & ((1 << bits) - 1)).reshape(-1)[: math.prod(shape)]
    return content.view(dtype.numpy).reshape(shape)


def _shifts(bits: int) -> Array:
    return np.arange(0, 8, bits, dtype=np.uint8)
