"""Groups of ONNX operators that several passes treat alike, and the limits that they share."""

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT = ("GRU", "LSTM", "RNN")
HEAVY = (*WEIGHTED, *RECURRENT, "Attention", "DeformConv", "Einsum")  # Most of a model's compute time.
READS_ONLY_SIZES = ("Shape", "Size")
KEEPS_EVERY_ELEMENT = ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")
# Operators that only move data: each output element is a copy of an input element.
MOVEMENT = (
    *KEEPS_EVERY_ELEMENT,
    *("Compress", "Concat", "Gather", "GatherElements", "GatherND", "Pad", "Slice", "Split", "Where"),
    *("DepthToSpace", "ReverseSequence", "SpaceToDepth"),
)
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
LARGEST_TOP_K = 3840  # TensorRT's limit on the K of a TopK.
