"""The table of the DLA's operators and limits. It is a prediction: only a build on the device is certain.

One limit is missing, since a graph does not show it: INT8 pooling, Concat and elementwise layers need equal ranges.
"""

import math

from trtserve.core.option_names import option
from trtserve.graph.dla import measures as m
from trtserve.graph.dla.limits import Between, Limit, OneOf, Only, OperatorSupport, Remedy, RuleSource

NEWEST_TENSORRT = (11, 4, 1)
JETPACK_6 = (10, 3)  # An export does not know its device, and predicts for an Orin with this TensorRT.
LOADABLES_PER_CORE = 16
MAX_BATCH = 4096
MANY_SEGMENTS = 2  # A build with more loadables than this gets a warning.
GENERATION_BY_CAPABILITY = {(7, 2): "xavier", (8, 7): "orin"}

_HEADER, _GUIDE, _OPERATORS, _ASSUMED = RuleSource.HEADER, RuleSource.GUIDE, RuleSource.OPERATORS, RuleSource.ASSUMED
_ORIN = ("orin",)
_MORE_OPERATORS = (8, 6, 12)  # Later than the 8.6.2 of JetPack 6.0.
STRONGLY_TYPED = (11, 4)


def _per_tensor() -> str:
    return f"build the float model with {option('int8', True)}, which gives the DLA a range for each tensor"


SHAPE_LIMITS = (
    Limit("a tensor's shape is {}", m.dynamic_shape, Only("fixed shapes"), _GUIDE),
    Limit("its batch is {}", m.batch, Between(1, MAX_BATCH), _GUIDE, "use a smaller batch"),
    Limit("a tensor has a dimension of {}", m.largest_dimension, Between(1, 8192), _GUIDE, "split the layer"),
)
TYPE_LIMITS = (
    Limit("it is planned in {}", m.precision, OneOf("FP16", "INT8"), _GUIDE),
    Limit("it works on {} values", m.other_data_type, Only("FP16 and INT8"), _GUIDE),
    Limit(
        "it reads the DequantizeLinear {}",
        m.dequantized_input,
        Only("graphs without Q/DQ before TensorRT 11.4.1"),
        _OPERATORS,
        _per_tensor,
        lifted_in=STRONGLY_TYPED,
    ),
)

_TWO_SPATIAL_AXES = Limit("it is {}-D", m.spatial_axes, OneOf(2), _HEADER, "use the 2-D form of the layer")
_FOUR_AXES = Limit("its input's rank is {}", m.rank, OneOf(4), _HEADER)
_CONSTANT_WEIGHTS = Limit("its weights are {}", m.computed(1, 2, 3, 4), Only("constant ones"), _OPERATORS)
_SAME_BATCH = Limit("it changes the batch from {}", m.changed_batch, Only("an unchanged batch"), _HEADER)

# SHAPE_LIMITS already limits the channels, and so the groups, to 8192.
_CONVOLUTION = (
    _TWO_SPATIAL_AXES,
    _CONSTANT_WEIGHTS,
    Limit("its kernel is {}", m.kernel, Between(1, 32), _HEADER, "stack smaller kernels"),
    Limit("its stride is {}", m.strides, Between(1, 8), _HEADER, "spread the stride over two layers"),
    Limit("its padding is {}", m.padding, Between(0, 31), _HEADER),
    Limit("its padding is {}", m.padding_beyond_kernel, Only("padding smaller than the kernel"), _HEADER),
    Limit("its dilation is {}", m.dilations, Between(1, 32), _HEADER),
    Limit(
        "it needs {} banks of the convolution buffer",
        m.buffer_banks,
        Between(1, 16),
        _GUIDE,
        "use a narrower input, fewer input channels or a lower kernel",
    ),
)
_PRODUCT = (
    Limit("its second input is {}", m.computed(1), Only("a constant one"), _OPERATORS, "keep such products on the GPU"),
    Limit("its weights' rank is {}", m.weight_rank, OneOf(2), _GUIDE),
)
_OR_A_STRIP = "64, 96 and 128 also pass, on one axis with 1 on the other"
_NO_SLOW_SQUARE = Only("squares up to 22")
_DECONVOLUTION = (
    _TWO_SPATIAL_AXES,
    _CONSTANT_WEIGHTS,
    Limit("its kernel is {}", m.unless_long_strip(m.kernel), Between(1, 32), _HEADER, _OR_A_STRIP),
    Limit("its stride is {}", m.unless_long_strip(m.strides), Between(1, 32), _HEADER, _OR_A_STRIP),
    Limit("its kernel is {}", m.if_slow_square(m.kernel), _NO_SLOW_SQUARE, _GUIDE),
    Limit("its stride is {}", m.if_slow_square(m.strides), _NO_SLOW_SQUARE, _GUIDE),
    Limit("its padding is {}", m.padding, OneOf(0), _HEADER, "remove the padding and crop the result with a Slice"),
    Limit("its output padding is {}", m.output_padding, OneOf(0), _ASSUMED),
    Limit("its group count is {}", m.attribute("group", 1), OneOf(1), _HEADER, "use Resize and a grouped Conv"),
    Limit("its dilation is {}", m.dilations, OneOf(1), _GUIDE),
)
_POOLING = (
    _TWO_SPATIAL_AXES,
    Limit("its window is {}", m.kernel, Between(1, 8), _HEADER, "chain smaller windows"),
    Limit("its stride is {}", m.strides, Between(1, 16), _HEADER),
    Limit("its padding is {}", m.padding, Between(0, 7), _HEADER),
    Limit("its dilation is {}", m.dilations, OneOf(1), _HEADER),
)
_INCLUDES_PADDING = Limit(
    "it leaves its padding of {} out of the average",
    m.excluded_padding,
    Only("averages that count it"),
    _HEADER,
    "train and export with count_include_pad=1",
    generations=("xavier",),
)
_CLIP = (
    Limit("its lower bound is {}", m.clip_bound(1, "min", -math.inf), OneOf(0), _GUIDE),
    Limit("its upper bound is {}", m.clip_bound(2, "max", math.inf), Between(1, 127), _GUIDE),
)
_COMPARISON = (
    Limit("it compares in {}", m.precision, OneOf("INT8"), _GUIDE),
    Limit("its result goes to {}", m.non_cast_consumer, Only("a comparison that is cast at once"), _GUIDE),
)
_CAST = Limit(
    "it converts {}",
    m.unsupported_cast,
    Only("the Cast after one of its own comparisons"),
    _GUIDE,
    "keep both sides in one type",
)
_CONCAT = (
    Limit("it joins along {}", m.concat_axis, OneOf(m.CHANNEL_AXIS), _HEADER, "that is the third from the end"),
    Limit("it has {} input", m.input_count, Only("two or more"), _GUIDE, "remove the node"),
)
_SAMPLINGS = OneOf(
    "nearest/asymmetric/floor",
    "nearest/half_pixel/round_prefer_floor",
    "nearest/half_pixel/round_prefer_ceil",
    "linear/half_pixel",
)
_RESIZE = (
    _FOUR_AXES,
    Limit("it is given {}", m.resize_sizes, Only("constant scales"), _HEADER, "export with scale_factor, not size"),
    Limit("its batch and channel scales are {}", m.batch_and_channel_scales, OneOf(1), _HEADER),
    Limit("its scales are {}", m.fractional_scales, Only("whole numbers"), _HEADER),
    Limit("its nearest scales are {}", m.spatial_scales("nearest"), Between(1, 32), _HEADER),
    Limit("its linear scales are {}", m.spatial_scales("linear"), Between(1, 4), _HEADER),
    Limit("it samples by {}", m.sampling, _SAMPLINGS, _HEADER),
)
_SOFTMAX = (
    Limit("it runs along the batch (axis {})", m.softmax_batch_axis, Only("the other axes"), _HEADER),
    Limit(
        "it runs over {} values at several positions",
        m.repeated_softmax_length,
        Between(1, 1024),
        _HEADER,
        "up to 8192 pass where every other dimension but the batch is 1",
    ),
)
_SPLIT = (_FOUR_AXES, _SAME_BATCH, Limit("its bounds are {}", m.computed(1, 2, 3, 4), Only("constant ones"), _HEADER))
_RESHAPE = (
    Limit("the ranks of its input and result are {}", m.ranks, OneOf(4), _ASSUMED, "keep tensors 4-D"),
    Limit("it changes the batch from {}", m.changed_batch, Only("an unchanged batch"), _ASSUMED),
)
_TRANSPOSE = (
    Limit("its input's rank is {}", m.rank, OneOf(4), _ASSUMED, "keep tensors 4-D"),
    Limit("it orders the axes as {}", m.moved_batch, Only("orders that keep the batch first"), _ASSUMED),
)

OPERATORS: dict[str, OperatorSupport] = {
    "Conv": OperatorSupport(_OPERATORS, _CONVOLUTION),
    **dict.fromkeys(("Gemm", "MatMul"), OperatorSupport(_OPERATORS, _PRODUCT)),
    "ConvTranspose": OperatorSupport(_OPERATORS, _DECONVOLUTION),
    "MaxPool": OperatorSupport(_OPERATORS, _POOLING),
    "AveragePool": OperatorSupport(_OPERATORS, (*_POOLING, _INCLUDES_PADDING)),
    **dict.fromkeys(("Abs", "Add", "LeakyRelu", "Max", "Mul", "Relu", "Sub", "Sum"), OperatorSupport(_OPERATORS)),
    **dict.fromkeys(("Sigmoid", "Tanh"), OperatorSupport(_GUIDE)),  # In INT8 they stay on the DLA, and compute in FP16.
    "Min": OperatorSupport(_HEADER),  # NVIDIA's operator list omits it, but the header and the current guide have it.
    **dict.fromkeys(
        ("Atanh", "Cos", "Div", "GlobalMaxPool", "Pow", "Sin"), OperatorSupport(_OPERATORS, (), _ORIN, _MORE_OPERATORS)
    ),
    "Clip": OperatorSupport(_OPERATORS, _CLIP),
    **dict.fromkeys(("BatchNormalization", "PRelu"), OperatorSupport(_OPERATORS, (_CONSTANT_WEIGHTS,))),
    "LRN": OperatorSupport(_OPERATORS, (Limit("its window is {}", m.attribute("size"), OneOf(3, 5, 7, 9), _HEADER),)),
    "Equal": OperatorSupport(_OPERATORS, _COMPARISON),
    **dict.fromkeys(("Greater", "Less"), OperatorSupport(_OPERATORS, _COMPARISON, _ORIN, _MORE_OPERATORS)),
    "Cast": OperatorSupport(_GUIDE, (_CAST,), converts=True),
    **dict.fromkeys(
        ("QuantizeLinear", "DequantizeLinear"),
        OperatorSupport(RuleSource.STRONG_TYPING, (), _ORIN, STRONGLY_TYPED, converts=True),
    ),
    "Concat": OperatorSupport(_OPERATORS, _CONCAT),
    **dict.fromkeys(("Resize", "Upsample"), OperatorSupport(_OPERATORS, _RESIZE)),
    "Softmax": OperatorSupport(_HEADER, _SOFTMAX, _ORIN),
    "Slice": OperatorSupport(_OPERATORS, (*_SPLIT, Limit("its steps are {}", m.steps, OneOf(1), _HEADER))),
    "Split": OperatorSupport(_OPERATORS, _SPLIT),
    "Reshape": OperatorSupport(_OPERATORS, _RESHAPE),
    "Transpose": OperatorSupport(_OPERATORS, _TRANSPOSE),
}

# Workarounds for operators that the DLA lacks.
REPLACEMENTS: dict[str, Remedy] = {
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), "use AveragePool, with windows of up to 8"),
    "GlobalMaxPool": "use MaxPool, with windows of up to 8",
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze"), "keep tensors 4-D, with a 1x1 Conv for a dense layer"),
    "Pad": "move the padding into the next Conv or pool",
    **dict.fromkeys(("HardSigmoid", "HardSwish"), "write it with Add, Clip and Mul"),
    **dict.fromkeys(("Erf", "Gelu"), "use Relu, or GELU's Sigmoid approximation"),
    **dict.fromkeys(
        ("GroupNormalization", "InstanceNormalization", "LayerNormalization"), "train with BatchNormalization"
    ),
    **dict.fromkeys(("Dropout", "Identity"), "remove the node"),
    "Div": "multiply by the reciprocal, if the divisor is constant",
    "Neg": "multiply by -1",
    "Softmax": "apply it after the model, if it is the last layer",
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _per_tensor),
}
