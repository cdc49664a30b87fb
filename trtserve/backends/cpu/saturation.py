"""Detect whether this CPU's fast INT8 kernels saturate on weights that use all 8 bits."""

from functools import cache

import numpy as np

from trtserve.backends.cpu.library import INTEGER_PRODUCT, load_onnxruntime

_WIDTH = 64
SAFE_WEIGHT = 64  # 2 x 255 x 64 still fits in 16 bits.
# The (weight, zero point) input indices of each operator. DequantizeLinear is fused into the others.
WEIGHT_SLOTS = {
    "ConvInteger": [(1, 3)],
    "DequantizeLinear": [(0, 2)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "MatMulIntegerToFloat": [(1, 5)],
    "QAttention": [(1, 7)],
    "QGemm": [(3, 5)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
}


@cache
def saturates() -> bool:
    """Run a test product. On x86 without VNNI, the kernels add pairs of uint8 x int8 products in 16 bits."""
    ort = load_onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(INTEGER_PRODUCT, options, providers=["CPUExecutionProvider"])
    (sums,) = session.run(
        None, {"x": np.full((8, _WIDTH), 255, np.uint8), "w": np.full((_WIDTH, _WIDTH), 127, np.int8)}
    )
    return bool((sums != 255 * 127 * _WIDTH).any())
