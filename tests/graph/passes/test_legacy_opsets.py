import numpy as np
import pytest

from tests.support import build, f32, floats, model, reference, run

X, B = floats(3, 3, 3, 3), f32([1, 2, 3])  # Equal sizes, so that a wrong axis is a wrong answer and not an error.
PER_CHANNEL = B[:, None, None]


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Add<broadcast=1, axis=1>(x, b)", X + PER_CHANNEL),
        (6, "y = Mul<broadcast=1, axis=0>(x, b)", X * PER_CHANNEL[..., None]),
        (6, "y = Sub<broadcast=1>(x, b)", X - B),
        (6, "a = Relu(x)  y = Div<broadcast=1, axis=2>(a, b)", np.maximum(X, 0) / B[:, None]),
        (6, "y = PRelu(x, b)", np.where(X < 0, X * PER_CHANNEL, X)),
        (1, 'g = Greater<broadcast=1, axis=1>(x, b)  y = Cast<to="FLOAT">(g)', X > PER_CHANNEL),
        (1, "a = Relu<consumed_inputs=[0]>(x)  y = Concat(a, x)", np.concatenate([np.maximum(X, 0), X], 1)),
        (4, "y = Reshape<shape=[0,-1]>(x)", X.reshape(3, -1)),
        (1, "y = Pad<paddings=[0,0,0,1,0,0,0,0]>(x)", np.pad(X, [(0, 0), (0, 0), (0, 0), (1, 0)])),
        (1, "y = Upsample<height_scale=2.0, width_scale=1.0>(x)", X.repeat(2, 2)),
        (1, "y = GlobalLpPool<p=1.0>(x)", np.abs(X).sum((2, 3), keepdims=True)),
        (6, "y = Dropout<is_test=1>(x)", X),
        (
            5,
            "y = BatchNormalization<is_test=1, epsilon=0.0, consumed_inputs=[0,0,0,1,1]>(x, b, b, b, b)",
            (X - PER_CHANNEL) * PER_CHANNEL**0.5 + PER_CHANNEL,
        ),
    ],
)
def test_old_operators_keep_their_meaning(opset, body, expected):
    engine = build(model(f"(float[N,3,3,3] x) => (float[] y) {{ {body} }}", opset=opset, ir=3, b=B), shapes="x:3x3x3x3")
    np.testing.assert_allclose(run(engine, x=X)["y"], expected, atol=1e-5)


def test_the_first_ir_version_has_no_opset_and_no_attribute_types():
    body = "s = Add<broadcast=1, axis=1>(x, b)  t = LeakyRelu<alpha=0.5>(s)  y = Transpose<perm=[0,2,3,1]>(t)"
    source = model(f"(float[1,2,1,1] x) => (float[1,1,1,2] y) {{ {body} }}", ir=1, b=f32([10, -20]))
    del source.opset_import[:]
    for node in source.graph.node:
        for attribute in node.attribute:
            attribute.ClearField("type")
    assert run(build(source), x=f32([1, 2]).reshape(1, 2, 1, 1))["y"].ravel().tolist() == [11, -9]


SCALES = {
    "constant": "scales = Identity(wanted)",
    "computed": "scales = Mul(wanted, one)",
    "from a size": "n = Size(x)  f = Cast<to=1>(n)  g = Div(f, f)  scales = Mul(wanted, g)",
    "from the data": "m = ReduceMax<keepdims=0>(x)  g = Div(m, m)  scales = Mul(wanted, g)",
}


@pytest.mark.parametrize("scales", SCALES.values(), ids=SCALES)
@pytest.mark.parametrize("factors", [(0.7, 0.7), (1.5, 2), (0.7, 1.5)], ids=str)
def test_an_old_nearest_resize_keeps_its_rounding_in_int8(scales, factors):
    text = f"(float[1,3,10,10] x) => (float[1,3,H,W] y) {{ c = Conv(x, w)  {scales}  y = Resize(c, scales) }}"
    source = model(text, opset=10, w=floats(3, 3, 1, 1), wanted=f32([1, 1, *factors]), one=f32(1))
    engine = build(source, int8=True, calib=floats(8, 3, 10, 10))
    assert max(each.relative_error for each in engine.info.evidence) < 0.03


@pytest.mark.parametrize("operator", ["Hardmax", "Hardmax<axis=2>", "Hardmax<axis=3>", "Softmax", "LogSoftmax<axis=2>"])
def test_an_old_axis_still_stands_for_all_that_follow_it_in_int8(operator):
    text = f"(float[3,3,3,3] x) => (float[3,3,3,3] c, float[3,3,3,3] y) {{ c = Conv(x, w)  y = {operator}(x) }}"
    source = model(text, opset=11, w=floats(3, 3, 1, 1))
    np.testing.assert_allclose(run(build(source, int8=True, calib=X), x=X)["y"], reference(source, x=X)["y"], atol=1e-6)
