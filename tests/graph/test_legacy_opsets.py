import numpy as np
import pytest

from tests.support import build, f32, floats, model, run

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
