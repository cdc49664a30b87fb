"""The element types of inputs and outputs, as NumPy, ONNX and the KServe protocol name them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trtserve.core.errors import InputError


@dataclass(frozen=True)
class DType:
    name: str
    onnx: int
    wire: str
    native: bool = True  # False where NumPy needs ml_dtypes for it.
    packed_bits: int = 0  # Set where ONNX packs several elements into a byte.

    @property
    def in_config(self) -> str:
        """The type's name in a config.pbtxt. Triton does not support every one."""
        return "TYPE_STRING" if self.name == "string" else f"TYPE_{self.wire}"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.native:
            return np.dtype(object if self.name == "string" else self.name)
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return extended


_ALL = (
    DType("float32", 1, "FP32"),
    DType("uint8", 2, "UINT8"),
    DType("int8", 3, "INT8"),
    DType("uint16", 4, "UINT16"),
    DType("int16", 5, "INT16"),
    DType("int32", 6, "INT32"),
    DType("int64", 7, "INT64"),
    DType("string", 8, "BYTES"),
    DType("bool", 9, "BOOL"),
    DType("float16", 10, "FP16"),
    DType("float64", 11, "FP64"),
    DType("uint32", 12, "UINT32"),
    DType("uint64", 13, "UINT64"),
    DType("bfloat16", 16, "BF16", native=False),
    # KServe has no names for the remaining types. They are sent as one byte per element.
    DType("float8_e4m3fn", 17, "FP8E4M3FN", native=False),
    DType("float8_e4m3fnuz", 18, "FP8E4M3FNUZ", native=False),
    DType("float8_e5m2", 19, "FP8E5M2", native=False),
    DType("float8_e5m2fnuz", 20, "FP8E5M2FNUZ", native=False),
    DType("uint4", 21, "UINT4", native=False, packed_bits=4),
    DType("int4", 22, "INT4", native=False, packed_bits=4),
    DType("float4_e2m1fn", 23, "FP4E2M1", native=False, packed_bits=4),
    DType("float8_e8m0fnu", 24, "FP8E8M0", native=False),
    DType("uint2", 25, "UINT2", native=False, packed_bits=2),
    DType("int2", 26, "INT2", native=False, packed_bits=2),
)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_ONNX = {dtype.onnx: dtype for dtype in _ALL}
BY_WIRE = {dtype.wire: dtype for dtype in _ALL}
STRING = BY_NAME["string"]


def dtype_of(like: Any) -> DType:
    """Look up a type by its name, or by anything that NumPy accepts as a dtype."""
    if isinstance(like, str) and like in BY_NAME:
        return BY_NAME[like]
    try:
        dtype = np.dtype(like)
        return STRING if dtype.kind in "OUST" else BY_NAME[dtype.name]
    except (TypeError, KeyError):
        raise InputError(f"{like!r} is not a supported element type: use one of {', '.join(BY_NAME)}") from None
