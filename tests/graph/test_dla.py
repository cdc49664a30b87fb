import numpy as np
import onnx_ir as ir
import pytest

from tests.support import f32, model, real_model
from trtserve.graph.dla.placement import count_segments, generation_of, predict
from trtserve.graph.importers import onnx_importer
from trtserve.graph.passes.prepare import prepare, remove_dead_nodes
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.precision.lowering.fp16 import lower_fp16

JETPACK_6_0, JETPACK_6_2 = (8, 6, 2), (10, 3, 0)
IMAGE = "1,4,8,8"
CASE_17 = """a = Conv<pads=[1,1,1,1]>(x, w)  joined = Concat<axis=2>(a, a)
             b = Conv<pads=[1,1,1,1]>(joined, w)  y = ConvTranspose<pads=[1,1,1,1]>(b, w)"""


def zeros(*shape):
    return np.zeros(shape, np.float32)


def graph(body, shape=IMAGE, opset=17, **weights):
    made = model(f"(float[{shape}] x) => (y) {{ {body} }}", opset, **weights)
    return ir.serde.deserialize_model(made)


def place(made, generation="orin", *tensorrt, precision="fp16"):
    return predict(made, {node.name: precision for node in made.graph}, generation, *tensorrt)


def on_dla(prediction):
    return [name for name, reasons in prediction.reasons.items() if not reasons]


def test_field_case_17_keeps_the_convolutions_in_two_segments():
    prediction = place(graph(CASE_17, "1,16,32,32", w=zeros(16, 16, 3, 3)))
    assert on_dla(prediction) == ["a", "b"]
    assert prediction.reasons["joined"] == (
        "it joins along axis 2 of a 4-D tensor, and the DLA takes only the channel axis: "
        "that is the third from the end",
    )
    assert prediction.reasons["y"] == (
        "its padding is [1, 1, 1, 1], and the DLA takes only 0: remove the padding and crop the result with a Slice",
    )
    assert (prediction.segments, prediction.crossings) == (2, 3)


def test_field_case_17_has_nothing_on_the_dla_with_a_batch_range():
    prediction = place(graph(CASE_17, "N,16,32,32", w=zeros(16, 16, 3, 3)))
    assert (on_dla(prediction), prediction.segments, prediction.crossings) == ([], 0, 0)
    assert "[?, 16, 32, 32], and the DLA takes only fixed shapes" in prediction.reasons["a"][0]


def test_a_typed_graph_converts_on_the_gpu_at_its_ends():
    made = graph("a = Conv(x, w)  y = Clip(a, low, high)", w=zeros(4, 4, 1, 1), low=f32(0), high=f32(6))
    lower_fp16(made, {"a", "y"}, ShapeInference(made), emulate=False)
    remove_dead_nodes(made.graph)
    prediction = predict(made, {"a": "fp16", "y": "fp16"}, "orin")
    assert (on_dla(prediction), prediction.segments, prediction.crossings) == (["a", "y"], 1, 2)
    casts = [reasons[0].split(",")[0] for reasons in prediction.reasons.values() if reasons]
    assert casts == ["it converts FP32 to FP16", "it converts FP16 to FP32"]


def conv(settings="", kernel=(1, 1), shape="1,1,80,80", operator="Conv", maps=1):
    channels = int(shape.split(",")[1])
    return graph(f"y = {operator}{settings and f'<{settings}>'}(x, w)", shape, w=zeros(maps, channels, *kernel))


def deconv(settings="", kernel=(1, 1)):
    return conv(settings, kernel, "1,1,4,4", "ConvTranspose")


def pool(settings, shape="1,1,40,40"):
    return graph(f"y = MaxPool<{settings}>(x)", shape)


def clip(low, high):
    return graph("y = Clip(x, low, high)", low=f32(low), high=f32(high))


def resize(scales=(1, 1, 2, 2), settings='mode="nearest"'):
    return graph(f'y = Resize<{settings}>(x, "", scales)', scales=f32(scales))


def cut(axis=1, step=1, shape="2,4,8,8"):
    return graph("y = Slice(x, start, end, axis, step)", shape, start=[0], end=[1], axis=[axis], step=[step])


def reshape(*target):
    return graph("y = Reshape(x, target)", target=target)


def relu(shape):
    return graph("y = Relu(x)", shape)


def softmax(shape, axis=1, opset=17):
    return graph(f"y = Softmax<axis={axis}>(x)", shape, opset)


LINEAR, ASYMMETRIC = 'mode="linear"', 'coordinate_transformation_mode="asymmetric"'
# What the one reason says, a node at the bound, and one just past it.
BOUNDS = [
    ("batch is 4097, and the DLA takes 1 to 4096", relu("4096,1,1,1"), relu("4097,1,1,1")),
    ("batch is 4160", relu("64,64,1,1,1"), relu("64,65,1,1,1")),
    ("dimension of 8193, and the DLA takes 1 to 8192", relu("1,1,1,8192"), relu("1,1,1,8193")),
    ("dimension of 8193", conv(maps=8192), conv(maps=8193)),
    ("it is 1-D", conv(), conv(kernel=(1,), shape="1,1,8")),
    ("it is 3-D", conv(), conv(kernel=(1, 1, 1), shape="1,1,8,8,8")),
    ("kernel is [1, 33], and the DLA takes 1 to 32", conv(kernel=(32, 32)), conv(kernel=(1, 33))),
    ("stride is [9, 1], and the DLA takes 1 to 8", conv("strides=[8,8]"), conv("strides=[9,1]")),
    ("3 on a kernel of 3", conv("pads=[0,4,2,0]", (3, 5)), conv("pads=[0,4,3,0]", (3, 5))),
    (
        "3 on a kernel of 3",
        conv('auto_pad="SAME_UPPER", dilations=[2,2]', (3, 3)),
        conv('auto_pad="SAME_UPPER", dilations=[3,3]', (3, 3)),
    ),
    ("dilation is [1, 33]", conv("dilations=[32,32]"), conv("dilations=[1,33]")),
    # 256 channels in FP16 are 16 atoms, so 4 entries a pixel; three rows of 320 pixels fill 15 banks, and weights 1.
    ("needs 17 banks", conv(kernel=(3, 3), shape="1,256,8,320"), conv(kernel=(3, 3), shape="1,256,8,321")),
    ("needs 17 banks", conv("", (2, 1), "1,256,8,321"), conv("dilations=[2,1]", (2, 1), "1,256,8,321")),
    # Eight weights of 8192 channels fill 4 banks and nine start a fifth; 24 pixels fill 12.
    ("needs 17 banks", conv("", (1, 8), "1,8192,1,24"), conv("", (1, 9), "1,8192,1,24")),
    ("weights are computed", conv(), graph("y = Conv(x, x)")),
    ("second input is computed", graph("y = MatMul(x, w)", "1,4", w=zeros(4, 4)), graph("y = MatMul(x, x)", "4,4")),
    ("rank is 3", graph("y = Gemm(x, w)", "1,4", w=zeros(4, 4)), graph("y = MatMul(x, w)", "1,4", w=zeros(2, 4, 4))),
    ("kernel is [33, 1]", deconv(kernel=(32, 1)), deconv(kernel=(33, 1))),
    ("kernel is [2, 64]", deconv(kernel=(1, 64)), deconv(kernel=(2, 64))),
    ("stride is [127, 1]", deconv("strides=[128,1]"), deconv("strides=[127,1]")),
    ("kernel is [23, 23]", deconv(kernel=(22, 22)), deconv(kernel=(23, 23))),
    ("stride is [32, 32]", deconv("strides=[32,31]"), deconv("strides=[32,32]")),
    (
        "padding is [0, 0, 1, 1]",
        deconv('auto_pad="SAME_UPPER", strides=[2,2]', (2, 2)),
        deconv('auto_pad="SAME_UPPER", strides=[2,2]', (3, 3)),
    ),
    ("padding is [1, 1, 0, 0]", deconv("output_shape=[6,6]", (3, 3)), deconv("output_shape=[5,5]", (3, 3))),
    ("output padding is [1, 1]", deconv("strides=[2,2]"), deconv("strides=[2,2], output_padding=[1,1]")),
    ("group count is 4", deconv("group=1"), graph("y = ConvTranspose<group=4>(x, w)", w=zeros(4, 1, 2, 2))),
    ("dilation is [2, 2]", deconv("dilations=[1,1]"), deconv("dilations=[2,2]")),
    ("window is [9, 8]", pool("kernel_shape=[8,8]"), pool("kernel_shape=[9,8]")),
    ("stride is [16, 17]", pool("kernel_shape=[2,2], strides=[16,16]"), pool("kernel_shape=[2,2], strides=[16,17]")),
    ("0 to 7", pool("kernel_shape=[8,8], pads=[7,7,7,7]"), pool("kernel_shape=[8,8], pads=[7,7,7,8]")),
    ("dilation is [2, 1]", pool("kernel_shape=[2,2]"), pool("kernel_shape=[2,2], dilations=[2,1]")),
    ("it is 1-D", pool("kernel_shape=[2,2]"), pool("kernel_shape=[2]", "1,1,8")),
    ("INT64 values", pool("kernel_shape=[2,2]"), graph("y, i = MaxPool<kernel_shape=[2,2]>(x)")),
    ("upper bound is 127.5", clip(0, 127), clip(0, 127.5)),
    ("upper bound is 0.5", clip(0, 1), clip(0, 0.5)),
    ("lower bound is -1", graph("y = Clip<min=0.0, max=6.0>(x)", opset=10), clip(-1, 6)),
    ("upper bound is inf", clip(0, 6), graph("y = Clip(x, low)", low=f32(0))),
    ("weights are computed", graph("y = PRelu(x, slope)", slope=zeros(1)), graph("y = PRelu(x, x)")),
    ("window is 11, and the DLA takes 3, 5, 7 or 9", graph("y = LRN<size=9>(x)"), graph("y = LRN<size=11>(x)")),
    ("window is 4", graph("y = LRN<size=3>(x)"), graph("y = LRN<size=4>(x)")),
    ("axis 3 of a 4-D", graph("y = Concat<axis=-3>(x, x)"), graph("y = Concat<axis=-1>(x, x)")),
    ("has 1 input", graph("y = Concat<axis=1>(x, x)"), graph("y = Concat<axis=1>(x)")),
    ("nearest scales are [33, 1]", resize((1, 1, 32, 32)), resize((1, 1, 33, 1))),
    ("linear scales are [4, 5]", resize((1, 1, 4, 4), LINEAR), resize((1, 1, 4, 5), LINEAR)),
    ("scales are [1.5, 2]", resize(), resize((1, 1, 1.5, 2))),
    ("channel scales are [1, 2]", resize(), resize((1, 2, 2, 2))),
    ("output sizes", resize(), graph('y = Resize(x, "", "", sizes)', sizes=[1, 4, 16, 16])),
    (
        "by nearest/asymmetric/round_prefer_floor",
        resize(settings=f'{ASYMMETRIC}, nearest_mode="floor"'),
        resize(settings=ASYMMETRIC),
    ),
    ("by linear/asymmetric", resize(settings=LINEAR), resize(settings=f"{LINEAR}, {ASYMMETRIC}")),
    ("by cubic", graph("y = Resize(x, s)", opset=10, s=f32([1, 1, 2, 2])), resize(settings='mode="cubic"')),
    ("dimension of 8193", softmax("2,8192,1,1"), softmax("2,8193,1,1")),
    ("over 1025 values", softmax("1,1024,2,1"), softmax("1,1025,2,1")),
    ("over 1056 values", softmax("1,2,32,33", 2), softmax("1,2,32,33", 2, opset=11)),
    ("along the batch", softmax("2,10"), softmax("2,10", 0)),
    ("steps are [2]", cut(), cut(step=2)),
    ("batch from 2 to 1", cut(axis=3), cut(axis=0)),
    ("rank is 3", cut(), cut(shape="2,4,8")),
    ("batch from 2 to 1", graph("y, z = Split<axis=1>(x)"), graph("y, z = Split<axis=0>(x)", "2,4,8,8")),
    ("are [4, 2]", reshape(1, 16, 4, 4), reshape(1, 256)),
    ("batch from 1 to 4", reshape(1, 1, 16, 16), reshape(4, 1, 8, 8)),
    ("as [1, 0, 2, 3]", graph("y = Transpose<perm=[0,2,3,1]>(x)"), graph("y = Transpose<perm=[1,0,2,3]>(x)")),
    ("no GlobalAveragePool: use AveragePool", graph("y = GlobalMaxPool(x)"), graph("y = GlobalAveragePool(x)")),
    ("no local.Relu", relu(IMAGE), graph("y = local.Relu(x)")),
]


@pytest.mark.parametrize(("words", "within", "past"), BOUNDS, ids=[case[0] for case in BOUNDS])
def test_a_limit_admits_its_bound_and_explains_the_next_value(words, within, past):
    assert place(within).reasons["y"] == ()
    (reason,) = place(past).reasons["y"]
    assert words in reason


def test_every_broken_limit_is_listed():
    assert place(conv("pads=[31,31,31,31]", (32, 32))).reasons["y"] == ()
    reasons = place(conv("pads=[32,0,0,0]", (33, 1))).reasons["y"]
    assert [reason.split(",")[0] for reason in reasons] == ["its kernel is [33", "its padding is [32"]


def test_int8_halves_what_a_convolution_needs_of_the_buffer():
    assert on_dla(place(conv(kernel=(3, 3), shape="1,256,8,640"), precision="int8")) == ["y"]
    assert on_dla(place(conv(kernel=(3, 3), shape="1,256,8,641"), precision="int8")) == []


def test_a_node_without_a_precision_is_fp32_and_leaves():
    prediction = predict(graph("a = Relu(x)  y = Relu(a)"), {"a": "int8"}, "orin")
    assert on_dla(prediction) == ["a"]
    assert "planned in FP32, and the DLA takes FP16 or INT8" in prediction.reasons["y"][0]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = Softmax<axis=1>(x)", "Xavier's DLA has no Softmax"),
        ("y = Div(x, x)", "Xavier's DLA has no Div"),
        ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "Xavier's DLA takes only averages that count it"),
    ],
)
def test_orin_takes_what_xavier_does_not(body, words):
    assert place(graph(body), "orin").reasons["y"] == ()
    assert words in place(graph(body), "xavier").reasons["y"][0]


@pytest.mark.parametrize("settings", ["", ", pads=[1,1,1,1], count_include_pad=1"])
def test_xavier_averages_where_no_padding_is_left_out(settings):
    assert on_dla(place(graph(f"y = AveragePool<kernel_shape=[3,3]{settings}>(x)"), "xavier")) == ["y"]


@pytest.mark.parametrize("call", ["Div(x, x)", "Pow(x, x)", "Sin(x)", "Cos(x)", "Atanh(x)", "GlobalMaxPool(x)"])
def test_some_operators_came_after_jetpack_6_0(call):
    made = graph(f"y = {call}")
    assert on_dla(place(made, "orin", (8, 6, 12))) == on_dla(place(made, "orin", JETPACK_6_2)) == ["y"]
    assert "from TensorRT 8.6.12, and this is 8.6.2" in place(made, "orin", JETPACK_6_0).reasons["y"][0]


def test_a_comparison_stays_in_int8_if_it_is_cast_at_once():
    made = graph("same = Equal(x, x)  y = Cast<to=10>(same)")
    assert on_dla(place(made, precision="int8")) == ["same", "y"]
    assert on_dla(place(made, precision="fp16")) == []
    chosen = place(graph("same = Equal(x, x)  y = Where(same, x, x)"), precision="int8")
    assert "its result goes to Where" in chosen.reasons["same"][0]


def test_qdq_needs_the_strongly_typed_release():
    made = graph(
        "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  k = DequantizeLinear(w, s, z)  y = Conv(d, k)",
        s=f32(1),
        z=np.int8(0),
        w=np.zeros((4, 4, 1, 1), np.int8),
    )
    newest, older = predict(made, {"y": "int8"}, "orin"), predict(made, {"y": "int8"}, "orin", JETPACK_6_2)
    assert (on_dla(newest), newest.folded) == (["q", "d", "y"], {"k"})
    assert on_dla(older) == []
    assert all("build the float model with int8=True" in reason for (reason,) in older.reasons.values())


def test_arithmetic_on_constants_and_fixed_shapes_runs_nowhere():
    body = "a = Relu(x)  s = Shape(a)  e = Exp(w)  r = Reshape(a, s)  n = RandomNormalLike(w)  y = Sum(r, e, n)"
    prediction = place(graph(body, w=zeros(1)))
    assert (prediction.folded, list(prediction.reasons)) == ({"s", "e"}, ["a", "r", "n", "y"])
    assert (on_dla(prediction), prediction.segments, prediction.crossings) == (["a", "r", "y"], 1, 1)
    assert place(graph(body, "N,4,8,8", w=zeros(1))).folded == {"e"}


def test_a_fractional_resize_does_not_make_the_rest_dynamic():
    made = graph('a = Resize(x, "", s)  y = Conv(a, w)', s=f32([1, 1, 0.5, 0.5]), w=zeros(4, 4, 1, 1))
    assert on_dla(place(made)) == ["y"]


@pytest.mark.parametrize(
    ("body", "nodes", "counts"),
    [
        ("a = Relu(x)  b = Relu(a)  y = Add(a, b)", "aby", (1, 0)),
        ("a = Relu(x)  b = Relu(a)  y = Add(a, b)", "ay", (2, 2)),  # The skip must not join them around the GPU.
        ("a = Relu(x)  b = Relu(x)  c = Relu(a)  y = Add(c, b)", "acy", (1, 1)),
        ("a = Relu(x)  b = Relu(a)  c = Relu(x)  y = Add(b, c)", "acy", (2, 2)),  # c waits for y.
        ("a = Relu(x)  b = Relu(a)  c = Relu(a)  y = Add(b, c)", "a", (1, 1)),
        ("a = Relu(x)  y = Add(a, two_rows)", "ay", (2, 0)),
    ],
)
def test_the_segments_of_a_given_placement(body, nodes, counts):
    assert count_segments(graph(body, two_rows=zeros(2, 4, 8, 8)), list(nodes), ()) == counts


def alternating(loadables):
    pairs = (f"on{index} = Relu(off{index})  off{index + 1} = Exp(on{index})" for index in range(loadables))
    return graph(f"off0 = Exp(x)  {'  '.join(pairs)}  y = Exp(off{loadables})")


def test_a_seventeenth_loadable_is_reported():
    full, over = place(alternating(16)), place(alternating(17))
    assert on_dla(full) == on_dla(over) == [f"on{index}" for index in range(16)]
    assert "loadable 17 of 17, and a DLA core holds 16" in over.reasons["on16"][0]
    assert (over.segments, over.crossings) == (16, 32)
    assert count_segments(alternating(17), [f"on{index}" for index in range(17)], ()) == (17, 34)


def test_only_xavier_and_orin_have_a_dla():
    assert [generation_of(each) for each in ((7, 2), (8, 7), (7, 5), (11, 0))] == ["xavier", "orin", None, None]
    with pytest.raises(ValueError, match="thor"):
        predict(relu(IMAGE), {}, "thor")


@pytest.mark.slow
def test_resnet_leaves_the_dla_only_to_pool_and_flatten():
    prepared = prepare(onnx_importer.from_file(real_model("resnet18")).model, 17)
    prepared.pin({prepared.model.graph.inputs[0].name: (1, 3, 224, 224)})
    prediction = place(prepared.model)
    left = [node.op_type for node in prepared.model.graph if prediction.reasons.get(node.name)]
    assert (left, prediction.segments) == (["GlobalAveragePool", "Flatten"], 2)
