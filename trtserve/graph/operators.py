"""Groups of ONNX operators that several passes treat alike."""

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT = ("GRU", "LSTM", "RNN")
HEAVY = (*WEIGHTED, *RECURRENT, "Attention", "DeformConv", "Einsum")  # They take most of a model's time.
READS_ONLY_SIZES = ("Shape", "Size")
KEEPS_EVERY_ELEMENT = ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")
# Each element of the result is a copy of an element of an operand.
MOVEMENT = (
    *KEEPS_EVERY_ELEMENT,
    *("Compress", "Concat", "Gather", "GatherElements", "GatherND", "Pad", "Slice", "Split", "Where"),
    *("DepthToSpace", "ReverseSequence", "SpaceToDepth"),
)
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
