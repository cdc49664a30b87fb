"""One ONNX operator on arrays. ONNX Runtime computes in FP32, and the result is rounded to its true type."""

import functools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
FLOATS = (np.dtype(np.float32), *HALVES)


def compute(node, opset, arrays):
    """`arrays` has None for an omitted input."""
    integers = node.op in INTEGER_KERNELS and arrays[0].dtype.kind == "i"
    if kernel := (INTEGER_KERNELS if integers else KERNELS).get(node.op):
        return [np.asarray(kernel(node.attributes, *arrays))]
    given = {f"i{place}": array for place, array in enumerate(arrays) if array is not None}
    feed = {name: array.astype(np.float32) if array.dtype in HALVES else array for name, array in given.items()}
    session = _session(node.anonymous, opset, tuple((name, array.dtype) for name, array in feed.items()))
    floating = next((array.dtype for array in given.values() if array.dtype in FLOATS), np.float32)
    results = iter(
        each.astype(floating, copy=False) if each.dtype == np.float32 else each for each in session.run(None, feed)
    )
    return [next(results) if name else None for name in node.outputs]


def placeholders(node, opset, arrays, known):
    """Zeros of the outputs' shapes, at no cost. None where ONNX cannot tell. `known` inputs have true values."""
    if node.op in ("Reshape", "Shape", "Size") or node.attributes.get("ceil_mode"):
        return None
    given = {name: array for name, array in zip(node.inputs, arrays, strict=True) if name}
    types = {name: helper.make_tensor_type_proto(_element(array.dtype), array.shape) for name, array in given.items()}
    data = {name: numpy_helper.from_array(array) for name, array in given.items() if name in known}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op, opset), node.proto, types, data
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
        return None
    results = []
    for name in node.outputs:
        tensor = inferred.get(name, onnx.TypeProto()).tensor_type
        if not tensor.HasField("shape") or not all(
            dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim
        ):
            return None
        results.append(
            zeros([dim.dim_value for dim in tensor.shape.dim], helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        )
    return results


def zeros(shape, dtype):
    return np.broadcast_to(np.zeros((), dtype), shape)


def _element(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


@functools.cache
def _session(serialized_node, opset, types):
    node = onnx.NodeProto.FromString(serialized_node)
    inputs = [helper.make_tensor_value_info(name, _element(dtype), None) for name, dtype in types]
    graph = helper.make_graph([node], "layer", inputs, [onnx.ValueInfoProto(name=name) for name in node.output if name])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _reshape(attributes, x, shape):
    keep = not attributes.get("allowzero")
    sizes = [x.shape[axis] if size == 0 and keep else size for axis, size in enumerate(shape.tolist())]
    try:
        return x.reshape(sizes)
    except ValueError:
        raise ValueError(f"reshape would change volume {x.size} to {abs(np.prod(sizes))}") from None


def _gather(attributes, x, indices):
    """TensorRT stores zeros for an index that is out of bounds."""
    axis = attributes.get("axis", 0) % x.ndim
    inside = (-x.shape[axis] <= indices) & (indices < x.shape[axis])
    taken = np.array(np.take(x, np.where(inside, indices, 0), axis))
    if not inside.all():
        taken[(slice(None),) * axis + (~inside,)] = 0
    return taken


def _along(attributes, x, parameter):
    parameter, axis = parameter.astype(np.float32), attributes.get("axis", 1)
    if block := attributes.get("block_size"):
        return np.repeat(parameter, block, axis).take(range(x.shape[axis]), axis)
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape([-1 if each == axis % x.ndim else 1 for each in range(x.ndim)])


def _quantize(attributes, x, scale, zero=None):
    if zero is None:
        zero = np.zeros(
            scale.shape, helper.tensor_dtype_to_np_dtype(attributes.get("output_dtype") or onnx.TensorProto.INT8)
        )
    scaled = x.astype(np.float32) / _along(attributes, x, scale)
    if "int" in zero.dtype.name:
        scaled, limits = np.rint(scaled) + _along(attributes, x, zero), ml_dtypes.iinfo(zero.dtype)
    else:
        limits = ml_dtypes.finfo(zero.dtype)
    return np.clip(scaled, float(limits.min), float(limits.max)).astype(zero.dtype)


def _dequantize(attributes, x, scale, zero=None):
    centered = x.astype(np.float32) - (0 if zero is None else _along(attributes, x, zero))
    return (centered * _along(attributes, x, scale)).astype(scale.dtype)


KERNELS = {
    "Cast": lambda attributes, x: x.astype(helper.tensor_dtype_to_np_dtype(attributes["to"])),
    "CastLike": lambda _, x, like: x.astype(like.dtype),
    "DequantizeLinear": _dequantize,
    "Gather": _gather,
    "Identity": lambda _, x: x,
    "QuantizeLinear": _quantize,
    "Reshape": _reshape,
    "Shape": lambda attributes, x: np.array(x.shape[attributes.get("start") : attributes.get("end")], np.int64),
    "Size": lambda _, x: np.int64(x.size),
}
# A GPU does not trap on a division, as the processor would.
INTEGER_KERNELS = {
    "Div": lambda _, a, b: (a - np.fmod(a, b)) // b,
    "Mod": lambda attributes, a, b: np.fmod(a, b) if attributes.get("fmod") else np.mod(a, b),
}
