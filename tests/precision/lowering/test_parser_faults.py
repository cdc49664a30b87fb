"""Graphs that TensorRT's parser misreads or refuses, as they reach it."""

import numpy as np
import onnx
import pytest

from tests.precision.models import exported
from tests.precision.rtx import build_plan, parsed_constants, parsed_layers
from tests.support import f32, floats, model, reference

WEIGHTS = {
    "w": floats(8, 8) / 4,
    "v": floats(8, 8, seed=1) / 4,
    "state": floats(1, 2, 8),
    "lengths": np.int32([3, 2]),
    **{f"gates{count}": floats(1, 8 * count, 8) / 4 for count in (1, 3, 4)},
}
FAULTY = {
    "Mean": "n = Mean(a, b)",
    "GRU": 's, n = GRU<hidden_size=8>(a, gates3, gates3, "", "", state)',
    "LSTM": "s, n = LSTM<hidden_size=8>(a, gates4, gates4)",
    "LSTM with lengths": 's, n = LSTM<hidden_size=8>(a, gates4, gates4, "", lengths, state, state)',
    "RNN": "s, n = RNN<hidden_size=8>(a, gates1, gates1)",
    "Gemm with alpha": "f = Flatten<axis=2>(a)  g = Flatten<axis=2>(b)  n = Gemm<alpha=0.5, transA=1>(f, g)",
    "Gemm with beta": "f = Flatten<axis=2>(a)  n = Gemm<beta=0.5>(f, w, f)",
    "Celu": "n = Celu(a)",
    "MeanVarianceNormalization": "n = MeanVarianceNormalization<axes=[2]>(a)",
    "IsInf": "i = IsInf<detect_negative=0>(a)  n = Where(i, b, a)",
}


def between_layers(body):
    text = f"(float[3,2,8] x) => (float[] y) {{ a = MatMul(x, w)  b = MatMul(x, v)  {body}  y = MatMul(n, w) }}"
    made = model(text, opset=20, ir=9, **WEIGHTS)
    return onnx.shape_inference.infer_shapes(made)


def first_operand_types(lowered):
    graph = onnx.shape_inference.infer_shapes(lowered, strict_mode=True).graph
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.input, *graph.value_info)}
    return {node.op_type: onnx.TensorProto.DataType.Name(types[node.input[0]]) for node in graph.node if node.input}


@pytest.mark.parametrize(("name", "body"), FAULTY.items(), ids=FAULTY)
@pytest.mark.parametrize("config", [{"fp16": True}, {"layer_precision": "*=fp16"}], ids=["planned", "pinned"])
def test_what_the_parser_cannot_do_in_fp16_reaches_it_in_fp32(tmp_path, name, body, config):
    source, x = between_layers(body), floats(3, 2, 8)
    lowered = exported(source, tmp_path, **config)
    types = first_operand_types(lowered)
    assert (types[name.split()[0]], types["MatMul"]) == ("FLOAT", "FLOAT16")
    np.testing.assert_allclose(reference(lowered, x=x)["y"], reference(source, x=x)["y"], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("body", FAULTY.values(), ids=FAULTY)
@pytest.mark.parametrize("config", [{"fp16": True}, {"layer_precision": "*=fp16"}], ids=["planned", "pinned"])
def test_real_tensorrt_rtx_builds_each(tmp_path, body, config):
    assert build_plan(exported(between_layers(body), tmp_path, **config), {}) == []


def test_an_export_drops_a_name_that_unequal_axes_share(tmp_path):
    source = model("(float[1,L] a, float[1,L] b) => (float[1,M] y) { y = Concat<axis=1>(a, b) }")
    lowered = exported(source, tmp_path, max_shapes="a:1x6,b:1x3")
    assert [each.type.tensor_type.shape.dim[1].dim_param for each in lowered.graph.input] == ["", ""]


def test_an_lstm_with_its_initial_states_keeps_fp16(tmp_path):
    source = between_layers('s, n = LSTM<hidden_size=8>(a, gates4, gates4, "", "", state, state)')
    assert first_operand_types(exported(source, tmp_path, fp16=True))["LSTM"] == "FLOAT16"


@pytest.mark.parametrize(("operands", "factor"), [("a, b", 1 / 2), ("a, b, a", 1 / 3)])
def test_the_real_parser_gets_the_factor_of_a_mean_that_arrived_in_fp16(tmp_path, operands, factor):
    source = model(f"(float16[2] a, float16[2] b) => (float16[2] y) {{ y = Mean({operands}) }}")
    np.testing.assert_allclose(parsed_constants(exported(source, tmp_path)), [factor])


BYTES = {
    "transposed": ("float", "t = Transpose<perm=[0,3,1,2]>(x)  y = Cast<to=1>(t)"),
    "reordered and padded": ("float", "g = Gather<axis=3>(x, bgr)  p = Pad(g, pads, gray)  y = Cast<to=1>(p)"),
    "enlarged": ("float", 'r = Resize(x, "", twice)  y = CastLike(r, share)'),
    "to integers": ("int32", "y = Cast<to=6>(x)"),
    "by its shape": ("float", "s = Shape(x)  r = Reshape(x, s)  y = Cast<to=1>(r)"),
    "passed on": ("uint8", "y = Transpose<perm=[0,3,1,2]>(x)"),
    "made and transposed": ("uint8", "f = Cast<to=1>(x)  m = Mul(f, share)  b = Cast<to=2>(m)  y = Transpose(b)"),
}


@pytest.mark.parametrize(("kind", "body"), BYTES.values(), ids=BYTES)
def test_uint8_is_moved_as_float(tmp_path, kind, body):
    constants = {"bgr": [2, 1, 0], "pads": [0, 1, 1, 0] * 2, "gray": np.uint8(114), "share": f32(0.7)}
    constants["twice"] = f32([1, 1, 2, 2])
    source = model(f"(uint8[1,8,8,3] x) => ({kind}[A,B,C,D] y) {{ {body} }}", **constants)
    lowered, x = exported(source, tmp_path), np.arange(64, 256, dtype=np.uint8).reshape(1, 8, 8, 3)
    np.testing.assert_array_equal(reference(lowered, x=x)["y"], reference(source, x=x)["y"], strict=True)
    assert build_plan(lowered, {}) == []


def test_the_real_parser_rounds_an_old_shrinking_resize_up(tmp_path):
    def rounding(trt, layer):
        if layer.type == trt.LayerType.RESIZE:
            layer.__class__ = trt.IResizeLayer
            return layer.nearest_rounding.name
        return None

    source = model("(float[1,1,10,10] x) => (float[1,1,7,7] y) { y = Resize(x, s) }", opset=10, s=f32([1, 1, 0.7, 0.7]))
    lowered, x = exported(source, tmp_path), floats(1, 1, 10, 10)
    assert ("FLOOR" in parsed_layers(source, rounding), "CEIL" in parsed_layers(lowered, rounding)) == (True, True)
    np.testing.assert_array_equal(reference(lowered, x=x)["y"], reference(source, x=x)["y"])
