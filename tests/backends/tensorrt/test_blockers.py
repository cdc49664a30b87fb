"""What stops a build is listed at once. "real" is TensorRT-RTX itself."""

import numpy as np
import pytest

from tests.backends.tensorrt.models import VERSIONS
from tests.precision.models import images
from tests.precision.rtx import plan_of, require_rtx
from tests.precision.test_fp16 import LOOP
from tests.support import build, counting_model, f32, floats, model, run, save
from trtserve import InputError, ModelError


@pytest.fixture(params=[*VERSIONS, "real"])
def backend(request, machine):
    return require_rtx().release.backend if request.param == "real" else machine.install(request.param).backend


def blockers(source, backend, **options):
    with pytest.raises(ModelError, match="cannot build this model") as refusal:
        build(source, backend=backend, **options)
    return str(refusal.value).split("\n  - ")[1:]


def test_every_blocker_is_listed_before_any_calibration(backend):
    source = model(
        """(float[1,3,H,W] x) => (float[] a, float[] b, float[] c, float[] d) {
            features = Conv(x, w)
            a = Det(features)
            b = local.Mystery(features)
            c = local.Mystery(features)
            d = local.Relu(features)
        }""",
        w=floats(4, 3, 1, 1),
    )
    found = blockers(source, backend, int8=True, calib="absent.npy")
    assert "Give opt_shapes='x:1x3xTYPICAL_HxTYPICAL_W' and max_shapes='x:1x3xLARGEST_HxLARGEST_W' with a" in found[0]
    assert any(line.startswith("node 'a' (Det): it lacks this operator. Export") for line in found)
    assert any(line.startswith("node 'b', 'c' (Mystery): it lacks this operator.") for line in found)
    assert any(line.startswith("node 'd' (Relu): it ignores domains") for line in found)
    assert len(found) == 4


def test_field_case_5_sizes_are_asked_for_and_never_assumed(backend, cli, tmp_path):
    source = model("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }")
    source.graph.input[0].name = source.graph.node[0].input[0] = "serving/in:0"
    command = "build", save(tmp_path / "m.onnx", source), "-o", "m.engine", "--backend", backend
    assert "--max-shapes serving/in:0:32x3xLARGEST_HxLARGEST_W" in cli(*command).refusal
    assert cli(*command, "--shapes", "'serving/in:0':1x3x8x8", "--json").json["inputs"][0]["shape"] == [1, 3, 8, 8]


def test_field_case_7_branches_of_different_rank(backend):
    text = """(float[N,{},4] x) => (float[] y) {{
        sizes = Shape(x)  middle = Gather(sizes, one)  is_one = Equal(middle, one)
        y = If(is_one) <
            then_branch = a () => (float[] s) {{ s = Squeeze(x, axes) }},
            else_branch = b () => (float[] t) {{ t = Identity(x) }}>
    }}"""
    (line,) = blockers(model(text.format("M"), one=1, axes=[1]), backend, max_shapes="x:2x3x4")
    assert line.startswith("node 'y' (If): its branches give results of different rank")
    assert plan_of(build(model(text.format(1), one=1, axes=[1]), backend=backend))


def test_an_input_that_decides_a_shape_needs_bounds(backend):
    source = "(float[4] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }"
    assert "as in shape_values='s:1x1..64x64'" in blockers(source, backend)[0]
    with pytest.raises(InputError, match="names 'x', which is not a shape tensor"):
        build(source, backend=backend, shape_values="s:2x2,x:1")
    assert build(source, backend=backend, shape_values="s:2x2").info.shape_values["s"].opt == (2, 2)


def test_field_case_14_quantization_that_cannot_be_converted(backend):
    source = model(
        "(float[1,3,16,16] x, float s) => (float[] y) { q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s) }"
    )
    assert "(QuantizeLinear): its scale must be constant" in blockers(source, backend)[0]


@pytest.mark.parametrize(
    "source",
    [
        LOOP,
        counting_model(),
        model("(float[2] x, float[2] idle) => (float[2] y, float[2] x, float[2] w) { y = Dropout(x) }", w=f32([5, 6])),
        model("(float[N,4] a, float[N,4] b) => (float[] y) { y = Concat<axis=0>(a, b) }"),
    ],
    ids=["loop", "counted loop", "echoes", "loose names"],
)
def test_the_real_parser_takes_what_was_smoothed_for_it(source):
    require_rtx()
    shapes = {"max_shapes": "a:4x4,b:9x4"} if source.graph.input[0].name == "a" else {}
    assert plan_of(build(source, backend="tensorrt-rtx", **shapes)).startswith(b"vtrt")


def test_what_real_rtx_lacks():
    require_rtx()
    assert "use backend='tensorrt'" in blockers("(float[4] x) => (int64[] y) { y = NonZero(x) }", "tensorrt-rtx")[0]
    (line,) = blockers("(uint8[4] x) => (uint8[4] y) { y = Add(x, x) }", "tensorrt-rtx")
    assert line.startswith("node 'y' (Add): y: ElementWiseOperation SUM requires inputs")
    assert "But type is UInt8. Export" in line


def test_8_6_would_ignore_an_attribute_of_a_newer_opset(machine):
    machine.install("8.6")
    text = '(float[1,3,16,16] x) => (float[] y) {{ y = Resize<mode="linear", antialias={}>(x, "", scales) }}'
    scales = f32([1, 1, 0.5, 0.5])
    (line,) = blockers(model(text.format(1), opset=18, scales=scales), "tensorrt")
    assert line.startswith("node 'y' (Resize): it would ignore 'antialias', and give wrong answers")
    engine = build(model(text.format(0), opset=18, scales=scales), backend="tensorrt")
    assert np.shape(engine.create_context().run({"x": images(1)})["y"]) == (1, 3, 8, 8)


def test_8_6_refuses_constants_past_int32_and_arithmetic_that_could_pass_it(machine):
    machine.install("8.6")
    line, _ = blockers(model("(int64[1] k) => (int64[1] y) { y = Mul(k, wide) }", wide=[2**33]), "tensorrt")
    assert line.startswith("node 'y' (Mul): it has no int64, and a constant here is past int32")
    squaring = "(int32[1] k) => (int64[1] y) { wide = Cast<to=7>(k)  y = Mul(wide, wide) }"
    assert "allow_narrowing=True" in blockers(model(squaring), "tensorrt")[0]
    assert run(build(squaring), k=np.int32([2**20]))["y"].tolist() == [2**40]
    info = build(squaring, allow_narrowing=True).info
    assert (info.precisions["y"], "narrows 'y'" in info.warnings[0]) == ("int32", True)
    indexing = model("(float[4] x) => (int64[1] y) { i = ArgMax(x)  y = Mul(i, one) }", one=[1])
    assert not build(indexing, backend="tensorrt").info.warnings
    text = "(float[N] x) => (float[] y, int64[1] n) { y = Slice(x, one, end)  size = Shape(x)  n = Add(size, one) }"
    assert not build(model(text, one=[1], end=[2**63 - 1]), backend="tensorrt", max_shapes="x:4").info.warnings
