"""Whether this processor's quick INT8 kernels can take weights that use all 8 bits."""

from functools import cache

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from trtserve.backends.cpu.session import open_session

_WIDTH = 64


@cache
def saturates() -> bool:
    """On x86 without VNNI they add two uint8 x int8 products in 16 bits. Trying it is surer than a list of flags."""
    weights = numpy_helper.from_array(np.full((_WIDTH, _WIDTH), 127, np.int8), "w")
    x, y = (helper.make_tensor_value_info(*each, None) for each in (("x", TensorProto.UINT8), ("y", TensorProto.INT32)))
    graph = helper.make_graph([helper.make_node("MatMulInteger", ["x", "w"], ["y"])], "probe", [x], [y], [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    (sums,) = open_session(model.SerializeToString(), options).run(None, {"x": np.full((8, _WIDTH), 255, np.uint8)})
    return bool((sums != 255 * 127 * _WIDTH).any())
