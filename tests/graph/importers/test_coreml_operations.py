"""Each MIL operation, as coremltools writes it in both forms, against coremltools' own evaluation or PyTorch."""

from functools import partial

import numpy as np
import pytest

from tests.graph.importers.coreml_files import answers, close, converted
from tests.support import floats
from trtserve import ModelError

torch = pytest.importorskip("torch")
ct = pytest.importorskip("coremltools")
mb, F = ct.converters.mil.Builder, torch.nn.functional
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]

X, W, C = floats(2, 4, 6, 9), floats(4, 2, 3, 2, seed=1), floats(4, 4, seed=2)
INDICES = np.random.default_rng(0).integers(0, 2, (2, 4, 3, 9), np.int32)
T = torch.from_numpy


def op(name, of=lambda x: x, **settings):
    return lambda x: getattr(mb, name)(x=of(x), **settings)


def both(name, of=lambda x: x):
    return lambda x: getattr(mb, name)(
        x=of(x), y=of(mb.transpose(x=mb.reshape(x=x, shape=X.T.shape), perm=[3, 2, 1, 0]))
    )


def small(x):
    return mb.tanh(x=mb.mul(x=x, y=0.4))


def positive(x):
    return mb.exp(x=small(x))


def whole(x):
    """Odd integers, so that none is 0."""
    return mb.add(x=mb.mul(x=mb.cast(x=mb.mul(x=x, y=3.0), dtype="int32"), y=2), y=1)


def flags(x):
    return mb.greater(x=x, y=0.2)


def last_size(x):
    return mb.slice_by_index(x=mb.shape(x=x), begin=[3], end=[4])


def padded(x, pads):
    return F.pad(x, pads[2:] + pads[:2])


UNARY = "abs ceil floor erf exp exp2 sign relu sigmoid softplus softsign atan cos cosh sin sinh tanh square identity"
COMPARISONS = "equal not_equal greater greater_equal less less_equal"
REDUCTIONS = "max mean min prod sum sum_square l1_norm l2_norm log_sum_exp"
# coremltools computes these for a constant input.
EVALUATED = {
    **{name: op(name) for name in UNARY.split()},
    **{name: op(name, small) for name in ("acos", "asin", "tan")},
    **{name: op(name, positive, epsilon=0.25) for name in ("inverse", "rsqrt")},
    **{name: both(name) for name in ("add", "sub", "mul", "maximum", "minimum")},
    **{name: both(name, positive) for name in ("pow", "real_div")},
    **{name: both(name, whole) for name in (*COMPARISONS.split(), "floor_div")},
    **{f"logical_{name}": both(f"logical_{name}", flags) for name in ("and", "or", "xor")},
    **{f"reduce_{name}": op(f"reduce_{name}", axes=[-1, 1], keep_dims=False) for name in REDUCTIONS.split()},
    **{name: op(name, alpha=0.3) for name in ("elu", "leaky_relu", "threshold", "thresholded_relu")},
    **{
        name: op(name, alpha=0.3, beta=0.6)
        for name in ("clip", "sigmoid_hard", "clamped_relu", "linear_activation", "scaled_tanh")
    },
    **{mode: op("gelu", mode=mode) for mode in ("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION")},
    "sqrt": op("sqrt", positive),
    "log": op("log", positive),
    "relu6": op("relu6", op("mul", y=5.0)),
    "logical_not": op("logical_not", flags),
    "a mean of all": op("reduce_mean", keep_dims=True),
    "reduce_argmax": op("reduce_argmax", axis=-2, keep_dims=True),
    "reduce_argmin": op("reduce_argmin", axis=1),
    "select": lambda x: mb.select(cond=flags(x), a=x, b=C[0].reshape(4, 1, 1)),
    "prelu": op("prelu", alpha=C[0]),
    "softmax": op("softmax", axis=-2),
    "linear": op("linear", op("reshape", shape=[2, 24, 9]), weight=floats(5, 9), bias=floats(5)),
    "a product with weights": op("matmul", y=floats(5, 9), transpose_y=True),
    "matmul": lambda x: mb.matmul(x=x, y=small(x), transpose_x=True),
    "layer_norm": op("layer_norm", axes=[-2, 3], gamma=floats(6, 9), beta=floats(6, 9, seed=1), epsilon=0.1),
    "one of channels": op("layer_norm", axes=[1], gamma=C[0], beta=C[1], epsilon=0.1),
    "l2_norm": op("l2_norm", epsilon=9.0),
    "reshape": op("reshape", shape=[0, -1, 0, 3]),
    "flatten2d": op("flatten2d", axis=-2),
    "squeeze": op("squeeze", op("expand_dims", axes=[-2]), axes=[3]),
    "transpose": op("transpose", perm=[0, -1, 1, 2]),
    "tile": op("tile", reps=[1, 2, 1, 3]),
    "concat": lambda x: mb.concat(values=[x, small(x)], axis=-2),
    "stack": lambda x: mb.stack(values=[x, small(x)], axis=-2),
    "split": lambda x: mb.split(x=x, num_splits=3, axis=-1)[1],
    "an uneven one": lambda x: mb.split(x=x, split_sizes=[1, 3], axis=1)[1],
    "a slice": op("slice_by_index", begin=[0, 0, -5, 0], end=[2, 4, -1, 9], stride=[1, 1, 2, 1]),
    "a masked one": op(
        "slice_by_index",
        begin=[1, -1, 1, 7],
        end=[0, 0, 2, 1],
        stride=[1, 1, -2, -3],
        begin_mask=[True, False, True, False],
        end_mask=[True, False, True, False],
        squeeze_mask=[False, True, False, False],
    ),
    "gather": op("gather", indices=np.int32([[3, 0], [1, 1]]), axis=-2),
    "gather_along_axis": op("gather_along_axis", indices=INDICES, axis=2),
    "a constant pad": op("pad", pad=[1, 0, 0, 2, 3, 1], constant_val=0.5),
    **{mode: op("pad", pad=[1, 2, 3, 0], mode=mode) for mode in ("reflect", "replicate")},
    "fill": lambda x: mb.fill(shape=mb.shape(x=x), value=2.0),
}
EVALUATED_IN_PROGRAMS = {
    "atanh": op("atanh", small),
    "round": op("round"),
    "mod": both("mod", whole),
    "a float mod": op("mod", y=-0.7),
    "reduce_log_sum": op("reduce_log_sum", positive, axes=[2]),
    "a select of flags": lambda x: mb.select(cond=flags(x), a=both("less")(x), b=mb.less(x=x, y=-1.0)),
    "softplus_parametric": op("softplus_parametric", alpha=C[0], beta=C[1]),
    "slice_by_size": op("slice_by_size", begin=[0, 1, -4, 2], size=[-1, 2, 3, -1]),
    "reverse": op("reverse", axes=[1, -1]),
    "topk": lambda x: mb.topk(x=x, k=3, axis=-2, ascending=True)[1],
    "cumsum": op("cumsum", axis=-1, exclusive=False, reverse=True),
}
CONV, WINDOW = {"weight": W, "groups": 2}, {"kernel_sizes": [3, 2], "strides": [2, 2]}
CEILING = {"kernel_sizes": [3, 4], "strides": [2, 3], "pad_type": "custom", "pad": [1, 1, 1, 1], "ceil_mode": True}
SIZE = {"target_size_height": 11, "target_size_width": 5}
# These have no evaluation in coremltools, so each comes with what PyTorch calls it.
COMPARED = {
    "conv": (
        op("conv", **CONV, bias=C[0], strides=[2, 1], dilations=[1, 3], pad_type="custom", pad=[1, 2, 0, 3]),
        lambda x: F.conv2d(padded(x, (1, 2, 0, 3)), T(W), T(C[0]), (2, 1), 0, (1, 3), 2),
    ),
    **{
        kind: (
            op("conv", **CONV, strides=[2, 2], pad_type=kind),
            lambda x, pads=pads: F.conv2d(padded(x, pads), T(W), stride=2, groups=2),
        )
        for kind, pads in (("same", (0, 1, 0, 1)), ("same_lower", (1, 0, 1, 0)))
    },
    "a stride over the kernel": (
        op("conv", weight=C[..., None, None], strides=[6, 5], pad_type="same"),
        lambda x: F.conv2d(x, T(C[..., None, None]), stride=(6, 5)),
    ),
    "conv_transpose": (
        op("conv_transpose", **CONV, bias=C[0], strides=[2, 3], pad_type="custom", pad=[1, 1, 0, 0]),
        lambda x: F.conv_transpose2d(x, T(W), T(C[0]), (2, 3), (1, 0), groups=2),
    ),
    "a same one": (
        op("conv_transpose", **CONV, strides=[2, 2], pad_type="same"),
        lambda x: F.conv_transpose2d(x, T(W), stride=2, groups=2)[:, :, :-1],
    ),
    "max_pool": (op("max_pool", **CEILING), lambda x: F.max_pool2d(x, (3, 4), (2, 3), 1, ceil_mode=True)),
    "a same pool": (
        op("max_pool", kernel_sizes=[2, 2], strides=[2, 2], pad_type="same"),
        lambda x: F.max_pool2d(x, 2, ceil_mode=True),
    ),
    **{
        f"avg_pool {counts}": (
            op("avg_pool", **CEILING, exclude_padding_from_average=not counts),
            partial(
                F.avg_pool2d, kernel_size=(3, 4), stride=(2, 3), padding=1, ceil_mode=True, count_include_pad=counts
            ),
        )
        for counts in (True, False)
    },
    "l2_pool": (op("l2_pool", **WINDOW, pad_type="valid"), lambda x: F.lp_pool2d(x, 2, (3, 2), 2)),
    "nearest": (
        op("upsample_nearest_neighbor", scale_factor_height=2, scale_factor_width=3),
        partial(F.interpolate, scale_factor=(2, 3)),
    ),
    **{
        f"bilinear {corners}": (
            op("upsample_bilinear", scale_factor_height=1.5, scale_factor_width=2.5, align_corners=corners),
            partial(F.interpolate, size=(9, 22), mode="bilinear", align_corners=corners),
        )
        for corners in (True, False)
    },
    "resize_bilinear": (
        op("resize_bilinear", **SIZE, sampling_mode="STRICT_ALIGN_CORNERS"),
        partial(F.interpolate, size=(11, 5), mode="bilinear", align_corners=True),
    ),
    "its default": (
        op("resize_bilinear", target_size_height=12, target_size_width=3),
        lambda x: torch.stack([x, (x + x[:, :, [1, 2, 3, 4, 5, 5]]) / 2], 3).flatten(2, 3)[..., ::3],
    ),
    "crop": (op("crop", crop_height=[1, 0], crop_width=[2, 3]), lambda x: x[:, :, 1:, 2:-3]),
    "batch_norm": (
        op("batch_norm", mean=C[0], variance=C[1] ** 2, gamma=C[2], beta=C[3], epsilon=0.1),
        lambda x: F.batch_norm(x, T(C[0]), T(C[1] ** 2), T(C[2]), T(C[3]), eps=0.1),
    ),
    "instance_norm": (op("instance_norm", gamma=C[0], epsilon=0.1), partial(F.instance_norm, weight=T(C[0]), eps=0.1)),
    "local_response_norm": (
        op("local_response_norm", size=3, alpha=0.5, beta=0.6, k=2.0),
        lambda x: F.local_response_norm(x, 3, 0.5, 0.6, 2),
    ),
    "interleaved": (
        lambda x: mb.concat(values=[x, mb.relu(x=x)], axis=1, interleave=True),
        lambda x: torch.stack([x, x.relu()], 2).flatten(1, 2),
    ),
    "silu": (op("silu"), F.silu),
    "pixel_shuffle": (
        op("pixel_shuffle", op("tile", reps=[1, 2, 1, 1]), upscale_factor=2),
        lambda x: F.pixel_shuffle(x.repeat(1, 2, 1, 1), 2),
    ),
    "space_to_depth": (
        op("space_to_depth", block_size=3),
        lambda x: x.reshape(2, 4, 2, 3, 3, 3).permute(0, 3, 5, 1, 2, 4).flatten(1, 3),
    ),
    "depth_to_space": (op("depth_to_space", op("space_to_depth", block_size=3), block_size=3), lambda x: x),
    "range_1d": (
        lambda x: mb.range_1d(start=1, end=mb.squeeze(x=last_size(x)), step=3),
        lambda x: torch.arange(1, 9, 3),
    ),
}
COMPARED_IN_PROGRAMS = {
    "a dilated conv_transpose": (
        op("conv_transpose", **CONV, strides=[2, 2], dilations=[2, 1]),
        lambda x: F.conv_transpose2d(x, T(W), stride=2, groups=2, dilation=(2, 1)),
    ),
    "a fraction": (
        op(
            "upsample_nearest_neighbor",
            op("tile", reps=[1, 1, 7, 1]),
            scale_factor_height=1 / 7 + 1e-6,
            scale_factor_width=1.0,
        ),
        lambda x: F.interpolate(x.repeat(1, 1, 7, 1), (6, 9)),
    ),
    "a multiple": (
        op("resize_nearest_neighbor", target_size_height=18, target_size_width=63),
        partial(F.interpolate, size=(18, 63)),
    ),
    "half pixels": (
        op("resize_bilinear", **SIZE, sampling_mode="UNALIGN_CORNERS"),
        partial(F.interpolate, size=(11, 5), mode="bilinear"),
    ),
    "an exclusive cumsum": (op("cumsum", axis=2, exclusive=True), lambda x: x.cumsum(2) - x),
    "pixel_unshuffle": (op("pixel_unshuffle", downscale_factor=np.uint32(3)), lambda x: F.pixel_unshuffle(x, 3)),
    "gather_nd": (op("gather_nd", indices=np.int32([[1, 3], [0, 2]])), lambda x: x[[1, 0], [3, 2]]),
    "fill_like": (lambda x: mb.fill_like(ref_tensor=x, value=3.0), lambda x: torch.full_like(x, 3)),
    "quantize": (
        lambda x: mb.dequantize(
            input=mb.quantize(
                input=x, scale=abs(C[0]) / 99, zero_point=np.int8([0, 9, -9, 1]), axis=1, output_dtype="int8"
            ),
            scale=abs(C[0]) / 99,
            zero_point=np.int8([0, 9, -9, 1]),
            axis=1,
        ),
        lambda x: torch.fake_quantize_per_channel_affine(
            x, T(abs(C[0]) / 99), T(np.int32([0, 9, -9, 1])), 1, -128, 127
        ),
    ),
    "attention": (
        lambda x: mb.scaled_dot_product_attention(query=x, key=small(x), value=x, attn_mask=np.tri(6, dtype=bool)),
        lambda x: F.scaled_dot_product_attention(x, (0.4 * x).tanh(), x, is_causal=True),
    ),
}
FIXED = ("reshape", "interleaved", "attention", "a fraction", "a multiple")  # These are refused on a flexible size.


def model_of(operations, form, shape=X.shape):
    """One model with an output for each operation. No pass runs, so that the file has the operations as written."""
    is_program = form != "network"
    target = ct.target.iOS18 if is_program else None
    sizes = [size or ct.converters.mil.mil.get_new_symbol() for size in shape]

    @mb.program([mb.TensorSpec(sizes)], opset_version=target)
    def program(x):
        return [mb.cast(x=each(x), dtype="fp32", name=f"y{index}") for index, each in enumerate(operations)]

    kind = {"minimum_deployment_target": target} if is_program else {"convert_to": "neuralnetwork"}
    inputs = [ct.TensorType("x", [size or ct.RangeDim(1, 99, default=12) for size in shape], np.float32)]
    return ct.convert(program, inputs=inputs, pass_pipeline=ct.PassPipeline.EMPTY, skip_model_load=True, **kind)


def evaluated(operation):
    with ct.converters.mil.mil.Function({}, opset_version=ct.target.iOS18):
        return operation(mb.const(val=X.copy())).val


@pytest.mark.parametrize("form", ["program", "flexible program", "network"])
def test_each_operation_gives_what_it_is_defined_to(tmp_path, form):
    own = EVALUATED | (EVALUATED_IN_PROGRAMS if form != "network" else {})
    cases = {name: (each, evaluated(each)) for name, each in own.items()}
    compared = COMPARED | (COMPARED_IN_PROGRAMS if form != "network" else {})
    cases |= {name: (each, theirs(T(X)).numpy()) for name, (each, theirs) in compared.items()}
    if form == "flexible program":
        cases = {name: each for name, each in cases.items() if name not in FIXED}
    shape = (None, 4, None, None) if form == "flexible program" else X.shape
    found = answers(converted(model_of([each for each, _ in cases.values()], form, shape), tmp_path), x=X)
    wrong = [
        name
        for (name, (_, expected)), actual in zip(cases.items(), found.values(), strict=True)
        if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=1e-4, atol=1e-4)
    ]
    assert not wrong


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    operations = [
        op("argsort"),
        op("max_pool", kernel_sizes=[2, 2], strides=[5, 5], pad_type="same"),
        op("upsample_nearest_neighbor", scale_factor_height=1.25, scale_factor_width=1.25),
        op("local_response_norm", size=2),
        op("resize_bilinear", **SIZE, sampling_mode="OFFSET_CORNERS"),
    ]
    with pytest.raises(ModelError) as caught:
        converted(model_of(operations, "program", (2, 4, None, 9)), tmp_path)
    assert [line.split(":")[0] for line in str(caught.value).split("\n  - ")[1:]] == [
        "argsort",
        "local_response_norm with an even size",
        "max_pool with same padding and a stride over its kernel size on a flexible size",
        "resize_bilinear with sampling_mode=OFFSET_CORNERS",
        "upsample_nearest_neighbor with a fractional scale that does not give a whole, fixed size",
    ]


def test_compressed_weights_are_expanded(tmp_path):
    from coremltools.optimize import coreml as optimize

    model = model_of([op("linear", op("reshape", shape=[-1, 48]), weight=floats(64, 48))], "program")
    for compress, config in [
        (optimize.palettize_weights, optimize.OpPalettizerConfig(mode="uniform", nbits=4)),
        (optimize.linear_quantize_weights, optimize.OpLinearQuantizerConfig(granularity="per_block", block_size=16)),
    ]:
        compressed = compress(model, optimize.OptimizationConfig(config))
        expanded = answers(converted(optimize.decompress_weights(compressed), tmp_path), x=X)["y0"]
        close(answers(converted(compressed, tmp_path), x=X)["y0"], expanded)
