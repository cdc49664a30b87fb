"""Groups of operators, shared by the cost, fusion and memory rules."""

import onnx_ir as ir

from trtserve.graph.shape_inference.efficient_nms import is_efficient_nms

# Convolutions and matrix products, with the input indices of their weights and bias.
MATRIX_OPS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("CausalConvWithState", "Conv", "ConvTranspose", "FusedConv", "FusedGemm", "Gemm"), (1, 2)),
    **dict.fromkeys(("ConvInteger", "FusedMatMul", "MatMul", "MatMulInteger"), (1, None)),
    **dict.fromkeys(("DeformConv", "GroupedMatMul"), (1, 3)),
    "DynamicQuantizeMatMul": (1, 4),
    "MatMulIntegerToFloat": (1, 6),
    "MatMulNBits": (1, 5),
    "QGemm": (3, 6),
    "QLinearConv": (3, 8),
    "QLinearMatMul": (3, None),
}
RECURRENT = ("DynamicQuantizeLSTM", "GRU", "LSTM", "RNN")
ACTIVATIONS = frozenset(
    ("Celu", "Clip", "Elu", "FastGelu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "QuickGelu")
) | {"Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Swish", "Tanh", "ThresholdedRelu"}
ELEMENTWISE = ACTIVATIONS | {
    *("Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "BiasGelu", "BitShift", "BitwiseAnd"),
    *("BitwiseNot", "BitwiseOr", "BitwiseXor", "Cast", "CastLike", "Ceil", "Cos", "Cosh", "DequantizeLinear", "Div"),
    *("Equal", "Erf", "Exp", "Floor", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Log"),
    *("Max", "Mean", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "QLinearAdd", "QLinearLeakyRelu", "QLinearMul"),
    *("QLinearSigmoid", "QuantizeLinear", "Reciprocal", "Round", "Shrink", "Sign", "Sin", "Sinh", "Sqrt", "Sub", "Sum"),
    *("Tan", "Where", "Xor", "Expm1", "Log1p", "QLinearWhere", "Binarizer", "Imputer"),
    *("ImageScaler", "ParametricSoftplus", "ScaledTanh"),
}
WINDOW_POOLS = ("AveragePool", "LpPool", "MaxPool")
GLOBAL_POOLS = ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "QLinearGlobalAveragePool")
VIEWS = ("Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")  # The same bytes under another shape.
DATA_MOVEMENT = {
    *("CenterCropPad", "Compress", "Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Expand", "EyeLike"),
    *("Gather", "GatherElements", "GatherND", "OneHot", "Pad", "QLinearConcat", "Range", "ReverseSequence", "Scatter"),
    *("ScatterElements", "ScatterND", "Shape", "Size", "Slice", "SpaceToDepth", "Split", "TensorScatter", "Tile"),
    *("Transpose", "Trilu", "MaxUnpool", "BitCast", *VIEWS),
    *("ConcatFromSequence", "Optional", "OptionalGetElement", "OptionalHasElement", "SequenceAt", "SequenceConstruct"),
    *("SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength", "SplitToSequence"),
    *("ArrayFeatureExtractor", "FeatureVectorizer"),
}
CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")


def known_op_type(node: ir.Node) -> str:
    """Return the operator type, or "" for a custom domain, where a standard name may mean anything."""
    return node.op_type if node.domain in ("", "ai.onnx.ml", "com.microsoft") or is_efficient_nms(node) else ""
