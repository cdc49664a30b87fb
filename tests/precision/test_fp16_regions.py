"""What stays in FP32 with no calibration data: indices, coordinates, and arithmetic outside the heavy layers."""

import numpy as np
import pytest

from tests.precision.models import exported
from tests.precision.test_fp16 import EYE, in_true_fp16
from tests.support import build, f32, floats, model, reference, run

PEAK = np.zeros((1, 4000), np.float32)
PEAK[0, 3001] = 1
INDEX_MOVES = {
    "concatenated": "y = Concat<axis=1>(v, c)",
    "through a Relu": "r = Relu(c)  y = Concat<axis=1>(v, r)",
    "selected": "p = Greater(v, zero)  w = Where(p, c, v)  y = Concat<axis=1>(v, w)",
    "beside a layer that reads it too": "y = Concat<axis=1>(v, c)  t = Tile(y, four)  z = MatMul(t, eye)  u = Relu(z)",
    "bounded first": "j = Concat<axis=1>(v, c)  y = Max(j, zero)  t = Tile(y, four)  u = MatMul(t, eye)",
    "looked up in a table": "g = Gather(table, i)  y = Concat<axis=1>(v, g)",
}


@pytest.mark.parametrize("body", INDEX_MOVES.values(), ids=INDEX_MOVES)
@pytest.mark.parametrize("scores", ["s = Identity(x)", "a = Unsqueeze(x, k)  b = Conv(a, one)  s = Squeeze(b, k)"])
@pytest.mark.parametrize("calib", [None, PEAK], ids=["uncalibrated", "calibrated"])
def test_an_index_stays_exact_wherever_it_is_moved(tmp_path, body, scores, calib):
    outputs = "float[N,2] y" + ", float[N,8] u" * ("u =" in body)
    source = model(
        f"(float[N,4000] x) => ({outputs}) {{ {scores}  v, i = TopK(s, k)  c = Cast<to=1>(i)  {body} }}",
        k=[1],
        four=[1, 4],
        zero=f32(0),
        one=f32([[[1]]]),
        eye=EYE,
        table=np.arange(4000, dtype=np.float32),
    )
    engine = build(source, fp16=True, calib=calib)
    assert run(engine, x=PEAK)["y"].tolist() == [[1, 3001]]
    assert in_true_fp16(exported(engine, tmp_path), x=PEAK).tolist() == [[1, 3001]]
    assert engine.info.precisions.get("b", "fp16") == "fp16"


IOU = """
    aw, ah = Split<axis=1>(a)  bw, bh = Split<axis=1>(b)
    first = Mul(aw, ah)  second = Mul(bw, bh)
    w = Min(aw, bw)  h = Min(ah, bh)  both = Mul(w, h)
    total = Add(first, second)  either = Sub(total, both)  iou = Div(both, either)
"""
FROM_INPUTS = "a = Identity(p)  b = Identity(q)"
FROM_A_LAYER = """
    j = Concat<axis=1>(p, q, p, q)  m = MatMul(j, eye)  a, b, unused, spare = Split<axis=1>(m)
"""


@pytest.mark.parametrize("start", [FROM_INPUTS, FROM_A_LAYER], ids=["inputs", "a layer"])
@pytest.mark.parametrize("end", ["y = Identity(iou)", "t = Tile(iou, eight)  y = MatMul(t, eye)"])
def test_the_areas_of_boxes_do_not_overflow(start, end):
    source = model(f"(float[N,2] p, float[N,2] q) => (float[N,K] y) {{ {start} {IOU} {end} }}", eye=EYE, eight=[1, 8])
    found = run(build(source, fp16=True), p=f32([[300, 300]]), q=f32([[300, 270]]))["y"]
    np.testing.assert_allclose(found, 0.9, atol=1e-3)


AREAS = {
    "times a reciprocal": ("r = Reciprocal(first)  z = Mul(second, r)", 0.9),
    "its root": ("z = Sqrt(first)", 300),
    "over a constant": ("z = Div(first, thousand)", 90),
    "against a threshold": ("g = Greater(first, second)  z = Cast<to=1>(g)", 1),
}


@pytest.mark.parametrize(("body", "wanted"), AREAS.values(), ids=AREAS)
def test_other_uses_of_an_area_between_layers(body, wanted):
    areas = FROM_A_LAYER + IOU.partition("w = Min")[0]
    text = (
        f"(float[N,2] p, float[N,2] q) => (float[N,8] y) {{ {areas} {body}  t = Tile(z, eight)  y = MatMul(t, eye) }}"
    )
    engine = build(model(text, eye=EYE, eight=[1, 8], thousand=f32(1000)), fp16=True)
    np.testing.assert_allclose(run(engine, p=f32([[300, 300]]), q=f32([[300, 270]]))["y"], wanted, rtol=1e-3)


@pytest.mark.parametrize("body", ["y = MatMul(x, eye)", "t = Transpose(x)  y = MatMul(x, t)"])
def test_products_of_points_are_no_heavy_layers(body):
    source, x = model(f"(float[5,3] x) => (float[5,K] y) {{ {body} }}", eye=EYE[:3, :3]), np.full((5, 3), 3001, "f")
    np.testing.assert_allclose(run(build(source, fp16=True), x=x)["y"], reference(source, x=x)["y"], rtol=1e-6)


def test_a_decomposed_hardswish_is_no_area():
    body = "m = MatMul(x, eye)  a = Add(m, three)  c = Clip(a, zero, six)  p = Mul(m, c)"
    body += "  d = Div(p, six)  y = MatMul(d, eye)"
    source = model(f"(float[1,8] x) => (float[1,8] y) {{ {body} }}", eye=EYE, three=f32(3), zero=f32(0), six=f32(6))
    assert build(source, fp16=True).info.precision == "fp16"


SAMPLERS = {
    "a grid": ("g = Identity(p)  s = GridSample(c, g)", f32([3603 / 1920 - 1, 0]).reshape(1, 1, 1, 2)),
    "a grid in pixels, moved by a layer": (
        "m = ReduceMin(c)  q = Add(p, m)  r = Mul(q, step)  g = Sub(r, shift)  s = GridSample(c, g)",
        f32([1801.5, 0]).reshape(1, 1, 1, 2),
    ),
    "a rotated grid": (
        "g = MatMul(p, swap)  s = GridSample(c, g)",
        f32([0, 3603 / 1920 - 1]).reshape(1, 1, 1, 2),
    ),
    "a region": (
        "m = ReduceMin<keepdims=0>(c)  g = Add(p, m)  s = RoiAlign<sampling_ratio=1>(c, g, first)",
        f32([[1801.1, 0, 1801.9, 1]]),
    ),
}


@pytest.mark.parametrize(("body", "points"), SAMPLERS.values(), ids=SAMPLERS)
def test_coordinates_stay_in_fp32_between_layers(body, points):
    x = np.zeros((1, 1, 1, 1920), np.float32)
    x[..., 1801] = 1
    text = f"(float[1,1,1,1920] x, float{list(points.shape)} p) => (float[1,1,1,1] y)"
    constants = {"step": f32([1 / 960, 0]), "shift": f32([1, 0]), "swap": f32([[0, 1], [1, 0]]), "first": [0]}
    source = model(f"{text} {{ c = Conv(x, one)  {body}  y = Conv(s, one) }}", one=f32([[[[1]]]]), **constants)
    engine = build(source, fp16=True)
    np.testing.assert_allclose(run(engine, x=x, p=points)["y"], 1, atol=1e-3)
    assert (engine.info.precisions["c"], engine.info.precisions["y"]) == ("fp16", "fp16")


OUTSIDE = {
    "a raw input is centered": ("a = Sub(x, large)  y = MatMul(a, eye)", 30001.5),
    "a raw input is normalized": ("t = Transpose(x)  u = Transpose(t)  a = Div(u, large)  y = MatMul(a, eye)", 9e4),
    "a result is scaled": ("m = MatMul(x, eye)  r = Relu(m)  y = Mul(r, large)", 100),
    "a result is offset": ("m = MatMul(x, eye)  y = Add(m, large)", 0.5),
    "an input passes a layer by": ("m = MatMul(x, zeros)  y = Concat<axis=0>(m, x)", 3001),
    "boxes change their format": (
        "m = MatMul(x, eye)  a = Add(m, large)  b = Reshape(a, boxes)  y = MatMul(b, small)",
        0.5,
    ),
    "a branch scales a result": (
        """m = MatMul(x, eye)  s = ReduceMax<keepdims=0>(x)  c = Less(s, large)
        y = If(c) <then_branch = t () => (float[1,8] o) { o = Mul(m, large) },
                   else_branch = e () => (float[1,8] o) { o = Neg(m) }>""",
        100,
    ),
}


@pytest.mark.parametrize(("body", "value"), OUTSIDE.values(), ids=OUTSIDE)
def test_arithmetic_outside_the_heavy_layers_is_exact(body, value):
    constants = {"large": f32(30000), "eye": EYE, "zeros": 0 * EYE, "small": EYE[:4, :4], "boxes": [2, 4]}
    source = model(f"(float[1,8] x) => (float[A,B] y) {{ {body} }}", **constants)
    engine, x = build(source, fp16=True), np.full((1, 8), value, np.float32)
    np.testing.assert_array_equal(run(engine, x=x)["y"], reference(source, x=x)["y"])
    assert engine.info.precisions["m" if "m =" in body else "y"] == "fp16"


def test_embeddings_biases_and_last_activations_are_still_fp16():
    source = model(
        """(int64[N] x) => (float[N,8] y) {
            e = Gather(table, x)  n = LayerNormalization(e, gain)  m = MatMul(n, w)  b = Add(m, gain)  y = Softmax(b)
        }""",
        table=floats(100, 8),
        gain=floats(8),
        w=floats(8, 8),
    )
    assert build(source, fp16=True).info.precision == "fp16"


@pytest.mark.parametrize("fp16", [False, True])
def test_axes_of_one_name_may_differ_in_size(fp16):
    text = """(float[N,L,4] a, float[N,L,4] b) => (float[N,M,4] y) {
        r = Relu(a)  s = Sigmoid(r)  q = Neg(s)  t = Relu(b)  u = Tanh(t)  y = Concat<axis=1>(q, u)
    }"""
    a, b = floats(1, 6, 4), floats(1, 3, 4)
    engine = build(text, fp16=fp16, calib={"a": a, "b": b} if fp16 else None)
    wanted = np.concatenate([-1 / (1 + np.exp(-np.maximum(a, 0))), np.tanh(np.maximum(b, 0))], 1)
    np.testing.assert_allclose(run(engine, a=a, b=b)["y"], wanted, atol=2e-3)
