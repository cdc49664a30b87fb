"""Groups of ONNX operators that several passes treat alike."""

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT = ("GRU", "LSTM", "RNN")
READS_ONLY_SIZES = ("Shape", "Size")
# Each element of the result is a copy of an element of an operand.
MOVEMENT = (
    *("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    *("Compress", "Concat", "Gather", "GatherElements", "GatherND", "Pad", "Slice", "Split", "Where"),
    *("DepthToSpace", "ReverseSequence", "SpaceToDepth"),
)
