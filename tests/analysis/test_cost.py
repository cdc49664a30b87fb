"""Parameters, arithmetic and weights."""

import csv
import math

import numpy as np
import onnx
import pytest

from tests.analysis.analyzed import analyzed
from tests.support import SHARED, f32, floats, model, real_model, reference
from trtserve import InputError, ModelError


def test_mobilenet_reproduces_sts_table_and_totals():
    found = analyzed(real_model("mobilenetv2-7"), ram=6 << 20, flash=16 << 20)
    rows = list(csv.DictReader((SHARED / "reference/mobilenetv2-7-stm32ai.csv").read_text().splitlines()))
    expected = {
        row["layer"]: [int(row[key]) for key in ("params", "macc", "rom_bytes")] for row in rows if int(row["macc"])
    }
    expected["mobilenetv20_output_pred_fwd"][2] -= 4000  # ST gives it a bias of zeros.
    assert {each.name: [each.params, each.macc, each.weight_bytes] for each in found.layers if each.macc} == expected
    totals = found.totals
    assert (totals.params, totals.macc, totals.weight_bytes) == (3_487_872, 437_721_664, 13_951_488)
    assert 96 * 112 * 112 * 4 <= totals.overlapped_activation_bytes <= 4_882_176 and found.verdict.fits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("resnet50", {"input": floats(1, 3, 224, 224)}),
        ("minilm", dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((2, 48), np.int64))),
    ],
)
def test_macs_agree_with_a_count_over_the_tensors_of_a_real_run(name, inputs):
    source = onnx.load(real_model(name))
    products = [node for node in source.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    shapes = {each.name: tuple(each.dims) for each in source.graph.initializer}
    seen = {each for node in products for each in (*node.input[:2], node.output[0])} - shapes.keys() - inputs.keys()
    del source.graph.output[:]
    source.graph.output.extend(onnx.ValueInfoProto(name=each) for each in seen)
    shapes |= {each: array.shape for each, array in (reference(source, **inputs) | inputs).items()}
    depths = [
        math.prod(shapes[node.input[1]][1:]) if node.op_type == "Conv" else shapes[node.input[0]][-1]
        for node in products
    ]
    expected = sum(math.prod(shapes[node.output[0]]) * depth for node, depth in zip(products, depths, strict=True))
    assert analyzed(real_model(name), {each: array.shape for each, array in inputs.items()}).totals.macs == expected


W = {"k": floats(6, 2, 3, 3), "d": floats(4, 5), "b": floats(5), "c": floats(6), "half": f32(0.5)}


@pytest.mark.parametrize(
    ("shape", "nodes", "layers", "params", "macs", "others"),
    [
        ("1,4,8,8", "y = Conv<group=2, strides=[2,2]>(x, k, c)", 1, 114, 54 * 18, 6),
        ("1,6,4,4", "y = ConvTranspose(x, k)", 1, 108, 96 * 18, 0),
        (
            "1,2,4,4",
            "a = Conv(x, k)  n = BatchNormalization(a, c, c, c, c)  r = Relu(n)  y = GlobalMaxPool(r)",
            1,
            114,
            24 * 18,
            6 + 24 + 24,
        ),
        ("1,2,4,4", "a = Conv(x, k)  r = Relu(a)  y = Add(a, r)", 3, 108, 24 * 18, 48),
        ("3,7,4", "a = MatMul(x, d)  s = Add(b, a)  y = Tanh(s)", 1, 25, 105 * 4, 5 + 105),
        ("4,3", "y = Gemm<transA=1>(x, d, b)", 1, 25, 15 * 4, 5),
        ("3,4", "a = MatMul(x, d)  t = Transpose(d)  y = MatMul(a, t)", 2, 20, 120, 0),
        ("2,3,4", 't = Transpose<perm=[0,2,1]>(x)  y = Einsum<equation="...ij,...jk->...ik">(x, t)', 2, 0, 72, 0),
        ("2,3", 'y = Einsum<equation="ij,ij->ij">(x, x)', 1, 0, 0, 6),
        ("1,1,4,4", "a = Mul(x, half)  y = AveragePool<kernel_shape=[2,2]>(a)", 2, 0, 0, 16 + 36),
        ("2,5", "s = Shape(x)  r = Reshape(x, s)  y = Softmax(r)", 2, 0, 0, 30),
    ],
)
def test_rules(shape, nodes, layers, params, macs, others):
    found = analyzed(model(f"(float[{shape}] x) => (float[] y) {{ {nodes} }}", **W))
    totals = found.totals
    assert (len(found.layers), totals.params, totals.macs, totals.macc - macs) == (layers, params, macs, others)
    assert totals.weight_bytes == 4 * params


def test_attention():
    text = "(float[2,4,10,8] q, float[2,4,12,8] k, float[2,4,12,6] v) => (float[] y) { y = Attention(q, k, v) }"
    assert analyzed(model(text, opset=23, ir=11)).totals.macs == 2 * 4 * 10 * 12 * (8 + 6)


def test_field_case_8_an_lstm_and_an_operator_with_no_rule():
    source = model(
        "(float[10,1,8] x) => (float[] y) { y = LSTM<hidden_size=16>(x, w, r) }",
        w=floats(1, 64, 8),
        r=floats(1, 64, 16),
    )
    (layer,) = analyzed(source).layers
    assert (layer.macs, layer.params, layer.macc) == (15_360, 1_536, 15_360 + 1_440)
    assert "gates take 1,440 operations" in layer.reasons[0]
    found = analyzed("(float[3,3] x) => (float y) { r = Relu(x)  y = local.Custom(r) }")
    assert (found.layers[1].macc, found.totals.macc, found.totals.macs, found.totals.known_macc) == (
        None,
        None,
        None,
        9,
    )
    assert "no rule for local.Custom" in found.layers[1].reasons[0] and "unknown" in found.warnings[0]


def loop(trips, condition="still = Identity(going)", step="next = Add(sum, u)"):
    body = f"body (int64 i, bool going, float[] sum) => (bool still, float[] next) {{ {condition}  {step} }}"
    nodes = f'f = Cast<to=1>(x)  u = Resize(f, "", scales)  y = Loop({trips}, "", u) <body = {body}>'
    text = f"(int64[1,1,2,2] x, int64 n) => (float[] y) {{ {nodes} }}"
    return analyzed(model(text, scales=f32([1, 1, 2, 2]), three=3, w=floats(4, 4)))


def test_field_case_11_a_loops_body_is_counted_for_each_iteration():
    found = loop("three")
    assert (found.layers[-1].macc, found.layers[-1].output_shapes, found.totals.params) == (48, ((1, 1, 4, 4),), 0)
    assert found.totals.is_memory_complete and "counted 3 times" in found.layers[-1].reasons[0]
    weighted = loop("three", step="next = MatMul(sum, w)").totals
    assert (weighted.macs, weighted.params) == (3 * 64, 16)
    assert "at most" in loop("three", "still = Less(i, n)").layers[-1].reasons[0]


def test_a_data_dependent_loop_has_an_unknown_cost():
    assert loop("n").layers[-1].macc is None and "each of 16 MACC" in loop("n").layers[-1].reasons[0]
    growing = loop("three", step="next = Concat<axis=0>(sum, u)")
    assert growing.totals.is_memory_complete and growing.layers[-1].output_shapes == ((4, 1, 4, 4),)
    endless = loop("n", step="next = Concat<axis=0>(sum, u)")
    assert not endless.totals.is_memory_complete and endless.layers[-1].output_shapes == (None,)


def test_an_if_counts_its_costlier_branch_and_the_weights_of_both_and_a_scan_its_steps():
    branches = (
        "then_branch = a () => (float[] p) { p = MatMul(x, v) }, else_branch = b () => (float[] q) { q = MatMul(x, w) }"
    )
    found = analyzed(
        model(f"(float[2,4] x, bool c) => (float[] y) {{ y = If(c) <{branches}> }}", v=floats(4, 3), w=floats(4, 9))
    )
    assert (found.totals.macs, found.totals.params, found.layers[0].output_shapes) == (72, 48, ((2, -1),))
    body = "body = b (float[] state, float[] row) => (float[] next, float[] out) "
    body += "{ next = Add(state, row)  out = MatMul(next, w) }"
    text = f"(float[4] s, float[7,4] x) => (float[] e, float[] y) {{ e, y = Scan<num_scan_inputs=1, {body}>(s, x) }}"
    (scan,) = analyzed(model(text, w=floats(4, 9))).layers
    assert (scan.macs, scan.macc, scan.output_shapes) == (7 * 36, 7 * 40, ((4,), (7, 9)))


def test_field_case_18_a_data_dependent_size_is_named_and_bounded():
    text = "(float[N,4] x) => (int64[K,2] y) { big = Greater(x, half)  found = NonZero(big)  y = Transpose(found) }"
    found = analyzed(model(text, half=f32(0.5)), "x:3x4")
    assert [each.output_shapes for each in found.layers] == [((3, 4),), ((2, -1),), ((-1, 2),)]
    assert all("data-dependent" in each.reasons[0] for each in found.layers[1:])
    assert found.totals.is_memory_complete and found.totals.activation_bytes == 16 + 2 * 12 * 8


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantized_graph_has_the_products_of_its_source_and_smaller_weights(tmp_path, form):
    from onnxruntime import quantization

    text = "(float[1,8,8,8] x) => (float[1,10] y) { a = Conv(x, k, c)  b = Conv(x, l, c)  s = Add(a, b)  "
    text += "p = GlobalAveragePool(s)  f = Flatten(p)  y = MatMul(f, d) }"
    source = model(text, k=floats(32, 8, 3, 3), l=floats(32, 8, 3, 3, seed=1), c=floats(32), d=floats(32, 10))
    onnx.save(source, tmp_path / "m.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(tmp_path / "m.onnx", tmp_path / "q.onnx")
    else:
        samples = iter([{"x": floats(1, 8, 8, 8)}])
        reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
        quantization.quantize_static(tmp_path / "m.onnx", tmp_path / "q.onnx", reader, quantization.QuantFormat[form])
    plain, found = analyzed(source).totals, analyzed(tmp_path / "q.onnx").totals
    assert found.macs == plain.macs and abs(found.params - plain.params) <= 32
    assert 0.25 < found.weight_bytes / plain.weight_bytes < 0.28
    assert form == "dynamic" or found.activation_bytes == plain.activation_bytes // 4


def test_a_classical_models_weights_are_in_its_attributes():
    source = model("(float[1,100] x) => (float[1,1] y) { y = ai.onnx.ml.LinearRegressor(x) }")
    source.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    source.graph.node[0].attribute.append(onnx.helper.make_attribute("coefficients", [0.5] * 100))
    found = analyzed(source, flash=399)
    assert (found.totals.params, found.totals.weight_bytes, found.verdict.fits) == (100, 400, False)


def test_int8_is_not_assumed_for_weights_on_the_left_which_no_build_quantizes():
    source = model("(float[8,9] x) => (float[] y) { a = MatMul(w, x)  y = Neg(a) }", w=floats(8, 8))
    assert analyzed(source, int8=True).totals == analyzed(source).totals


def test_constants_that_a_model_or_a_branch_returns_are_weights():
    branches = "then_branch = a () => (float[] p) { p = Identity(v) }, else_branch = b () => (float[] q) { q = Neg(w) }"
    text = f"(bool c) => (float[] y, float[] anchors) {{ y = If(c) <{branches}>  anchors = Identity(k) }}"
    totals = analyzed(model(text, v=floats(10), w=floats(10, seed=1), k=floats(100))).totals
    assert (totals.params, totals.weight_bytes) == (120, 480)


def test_what_other_precisions_and_compression_would_give():
    text = "(float[1,8,8,8] x) => (float[1,100] y) { a = Conv(x, k, c)  f = Flatten(a)  y = MatMul(f, d) }"
    source = model(text, k=floats(16, 8, 1, 1), c=floats(16), d=floats(1024, 100))

    def sizes(**options):
        totals = analyzed(source, **options).totals
        return totals.weight_bytes, totals.activation_bytes, totals.input_output_bytes

    assert sizes() == (4 * (128 + 16 + 102_400), 4096, 2448)
    assert sizes(fp16=True) == (2 * (128 + 16 + 102_400), 2048, 2448)
    assert sizes(int8=True) == (128 + 4 * 16 + 4 * 16 + 102_400 + 4 * 100, 1024, 2448)
    assert [sizes(compression=each)[0] - 576 for each in (4, 8)] == [102_400 + 4 * 256, 51_200 + 4 * 16]


def test_field_cases_1_and_5_names_and_shapes():
    source = model("(float[N,3,H,W] x) => (float[] y) { a = Relu(x)  b = Neg(a)  c = Abs(b)  y = Relu(c) }")
    for node, name in zip(source.graph.node, ("", "n", "n", ""), strict=True):
        node.name = name
    with pytest.raises(InputError, match="shapes='x:1x3xHxW'"):
        analyzed(source)
    layers = analyzed(source, "x:1x3x2x2").layers
    assert len({each.name for each in layers}) == 4 and layers[2].connected_to == (layers[1].name,)
    with pytest.raises(ModelError, match="cannot run"):
        analyzed(model("(float[N,4] x) => (float[] y) { y = Reshape(x, to) }", to=[2, 4]), "x:3x4")


def test_a_quantized_embedding_holds_parameters():
    source = "(int64[4] ids) => (float[4,8] y) { rows = Gather(table, ids)  y = DequantizeLinear(rows, scale) }"
    totals = analyzed(model(source, table=np.ones((100, 8), np.uint8), scale=np.float32(0.1))).totals
    assert (totals.params, totals.weight_bytes) == (800, 804)
