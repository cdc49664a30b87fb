"""Models that arrive with 8-bit weights, on which the quick kernels of x86 without VNNI saturate."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests.support import build, f32, floats, model, run, save
from trtserve import Network
from trtserve.backends.cpu.unsigned import with_unsigned_operands


@pytest.fixture(autouse=True)
def _as_if_without_vnni(monkeypatch):
    monkeypatch.setattr("trtserve.backends.cpu.session.saturates", lambda: True)


def pair(name, source, scale, zero):
    return f"{name}q = QuantizeLinear({source}, {scale}, {zero})  {name} = DequantizeLinear({name}q, {scale}, {zero})"


def pairs(products, zero="u0"):
    ends = f"{pair('ad', 'a', 'step', zero)}  {pair('bd', 'b', 'step', zero)}"
    return f"{pair('d', 'x', 'one', zero)}  {products}  {ends}  y = Add(ad, bd)"


def two_weights(rest):
    return f"""wd = DequantizeLinear<axis=1>(w, {rest})  a = MatMul(d, wd)
        vd = DequantizeLinear<axis=1>(v, {rest})  b = MatMul(d, vd)"""


def operators(zero):
    return f"""q = QuantizeLinear(x, one, {zero})
        aq = QLinearMatMul(q, one, {zero}, w, one, s0, step, {zero})  a = DequantizeLinear(aq, step, {zero})
        bq = com.microsoft.QGemm(q, one, {zero}, w, one, s0, , step, {zero})  b = DequantizeLinear(bq, step, {zero})
        y = Add(a, b)"""


def convolutions(zero):
    return f"""u = Unsqueeze(x, last)  q = QuantizeLinear(u, one, {zero})
        aq = QLinearConv(q, one, {zero}, k, one, s0, step, {zero})  a = DequantizeLinear(aq, step, {zero})
        s = Add(a, a)  y = Squeeze(s, last)"""


def integers(first, zero="u0"):
    return f"""q = QuantizeLinear(x, one, {zero})  {first}
        b = MatMulInteger(q, v, {zero}, s0)  s = Add(a, b)  y = Cast<to=1>(s)"""


def branch(name):
    return f"{name}_branch = {name} () => (int32[2,?] {name}) {{ {name} = MatMulInteger(q, w, u0, s0) }}"


BODIES = {
    "one weight, two readers": pairs(
        "wd = DequantizeLinear(w, one, s0)  a = MatMul(d, wd)  e = Abs(d)  b = MatMul(e, wd)"
    ),
    "one zero point, two weights": pairs(two_weights("one, s0")),
    "signed activations": pairs(two_weights("one, s0"), "low"),
    "no zero point": pairs(two_weights("one")),
    "no zero point, per channel": pairs(two_weights("ones")),
    "float weights": pairs(f"f = Cast<to=1>(w)  {pair('wd', 'f', 'one', 's0')}  a = MatMul(d, wd)  b = Gemm(d, wd)"),
    "operators": operators("u0"),
    "signed operators": operators("low"),
    "convolutions": convolutions("u0"),
    "signed convolutions": convolutions("low"),
    "integers": integers("a = MatMulInteger(q, w)"),
    "signed integers": integers("a = MatMulInteger(q, w, low, s0)", "low"),
    "computed weights": integers(
        "t = Transpose(x)  m = MatMul(t, x)  c = QuantizeLinear(m, one, s0)  a = MatMulInteger(q, c)"
    ),
    "weights outside a branch": integers(
        f"top = ReduceMax<keepdims=0>(x)  c = Greater(top, one)  a = If(c) <{branch('then')}, {branch('else')}>"
    ),
}


def largest_weights(body, size, weight=127):
    """Each body adds two products of 255s and the weights."""
    w, total = np.full((size, size), weight, np.int8), 255 * weight * size
    v = w.copy()
    v[0, 0] -= 1
    zeros = {"u0": np.uint8(0), "s0": np.int8(0), "low": np.int8(-128)}
    scales = {"one": f32(1), "ones": np.ones(size, np.float32), "step": f32(total / 250)}
    text = f"(float[2,{size}] x) => (float[2,{size}] y) {{ {body} }}"
    return model(text, w=w, v=v, k=w[..., None, None], last=np.array([2, 3]), **zeros, **scales), 2 * total


@pytest.mark.parametrize("size", [4, 64], ids=["small", "stored beside the graph"])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_the_largest_weights_give_right_sums(body, size):
    source, expected = largest_weights(body, size)
    np.testing.assert_allclose(run(build(source), x=np.full((2, size), 255, np.float32))["y"], expected, rtol=0.01)


@pytest.mark.parametrize(("weight", "kind"), [(64, onnx.TensorProto.INT8), (65, onnx.TensorProto.UINT8)])
def test_only_weights_that_can_saturate_lose_the_quick_kernels(weight, kind):
    source, _ = largest_weights(BODIES["weights outside a branch"], 4, weight)
    changed = onnx.ModelProto.FromString(with_unsigned_operands(source.SerializeToString(), {})[0])
    assert [each.data_type for each in changed.graph.initializer if len(each.dims) == 2] == [kind, kind]


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, w)", {"w": floats(64, 64)}),
        ("y = Conv(x, w)", {"w": floats(64, 64, 1)}),
        ("all, y = LSTM<hidden_size=16>(x, w, r)", {"w": floats(1, 64, 64) / 8, "r": floats(1, 64, 16) / 8}),
    ],
    ids=["shared weights", "convolution", "LSTM"],
)
def test_a_dynamically_quantized_model_keeps_its_answers_and_its_layers(tmp_path, body, weights):
    source = model(f"(float[2,64,64] x) => (float[?,?,?] y) {{ {body} }}", **weights)
    quantization.quantize_dynamic(save(tmp_path / "float.onnx", source), tmp_path / "q.onnx", per_channel=True)
    arrived = onnx.load(tmp_path / "q.onnx")
    engine, x = build(arrived), np.abs(floats(2, 64, 64, seed=1)).clip(0, 1)
    expected = run(build(source), x=x)["y"]
    assert np.linalg.norm(run(engine, x=x)["y"] - expected) < 0.02 * np.linalg.norm(expected)
    layers = engine.create_context().profile(runs=1).layers
    assert sorted(node for layer in layers for node in layer.nodes) == sorted(Network.from_onnx(arrived).node_names)
