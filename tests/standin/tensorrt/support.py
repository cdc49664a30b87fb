"""What the parser of each release refuses."""

import onnx

from . import dtypes
from .graph import QDQ

NEVER = """
    AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer Unique
"""
NOT_YET = {
    "8.6": "CastLike Gelu Hardmax Mish DeformConv STFT Attention RMSNormalization RotaryEmbedding Swish",
    "10.3": "DeformConv STFT Attention RMSNormalization RotaryEmbedding Swish",
    "10.13": "Attention RotaryEmbedding Swish",
    "11.4": "",
    "rtx": "NonZero",
}
ARITHMETIC = ("Add", "Sub", "Mul", "Div")
ASYMMETRIC = "ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA"


def has_importer(op, version):
    return onnx.defs.has(op) and op not in f"{NEVER} {NOT_YET[version]}".split()


def fault_of(node, graph, library, strong, flags):
    """The error code and description for a node that does not parse."""
    if node.op in library.plugins:
        return None
    if not has_importer(node.op, library.version):
        if onnx.defs.has(node.op) and library.version != "8.6":
            return "UNSUPPORTED_NODE", "false"  # The whole of NVIDIA's description.
        code = "UNSUPPORTED_NODE" if library.version == "8.6" else "INVALID_NODE"
        return code, 'creator && "Plugin not found, are the plugin name, version, and namespace correct?"'
    if node.op == "Cast" and not dtypes.from_onnx(node.attributes["to"], library.version):
        return "INVALID_NODE", "Unsupported data type for the Cast operator!"
    if node.op == "Loop" and not node.inputs[1]:
        body = node.bodies["body"]
        if any(body.inputs[1] in each.reads for each in body.nodes):
            return (
                "INVALID_GRAPH",
                "Assertion failed: (ctx->tensors().count(inputName)): Node input was not registered.",
            )
    if node.op in QDQ:
        return _quantization_fault(node, graph, library, flags)
    if node.op in ARITHMETIC and graph.value(node.inputs[0]).element == onnx.TensorProto.UINT8:
        return "INVALID_NODE", f"Invalid Node - {node.name}\n{node.op} does not take inputs of type UInt8."
    inner = (graph.value(name).element for name in node.outputs if name not in graph.outputs)
    if library.version in ("8.6", "10.3") and onnx.TensorProto.UINT8 in inner:
        return "UNSUPPORTED_NODE", "TensorRT does not support UINT8 types for intermediate tensors!"
    return _mixed_types(node, graph, library.version) if strong else None


def _quantization_fault(node, graph, library, flags):
    data, scale, zero = (graph.weights.get(name) for name in [*node.inputs, ""][:3])
    if scale is not None and not (scale > 0).all():
        return "INVALID_NODE", "Scale coefficients must all be positive"
    if node.op == "DequantizeLinear" and data is not None and data.dtype == "int32":
        return "INVALID_NODE", "IDequantizeLayer can only run in INT8, FP8 or INT4 precision"
    if zero is None or ASYMMETRIC in flags:
        return None
    if zero.astype(float).any():
        return "INVALID_NODE", "TensorRT only supports symmetric quantization. The zero point must be all zeros."
    if zero.dtype == "uint8":
        if library.version in ("8.6", "10.3"):
            return "INVALID_NODE", "Found unsupported input type of UINT8"
        library.log("WARNING", "TensorRT doesn't support UINT8 zero points. Converting them to INT8.")
    return None


def _mixed_types(node, graph, version):
    if node.bodies:
        return None
    formal, seen = onnx.defs.get_schema(node.op, max(graph.opset, 13)).inputs, {}
    for place, name in enumerate(node.inputs):
        if name in graph.values:
            dtype = dtypes.from_onnx(graph.values[name].element, version) or "UNKNOWN"
            first = seen.setdefault(formal[min(place, len(formal) - 1)].type_str, dtype)
            if first != dtype:
                types = f"But they are of types {first.title()} and {dtype.title()}."
                return "INVALID_NODE", f"Invalid Node - {node.name}\n{node.op} must have same input types. {types}"
    return None
