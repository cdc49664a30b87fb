import itertools

import numpy as np
import pytest

from tests.support import RELU, build, floats, model, reference, run, save
from trtserve import Engine, InputError, ModelError
from trtserve.core import machine

PAIR = "(float[N,L] a, float[N,L] b) => (float[N,L] y) { y = Add(a, b) }"


def ranges(engine):
    return {name: str(limits) for name, limits in engine.info.shape_ranges.items()}


@pytest.fixture
def image_model(tmp_path):
    source = model("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }")
    source.graph.input[0].name = source.graph.node[0].input[0] = "serving/in:0"
    return save(tmp_path / "m.onnx", source)


@pytest.mark.parametrize("shapes", ["serving/in:0:1x3x8x8", "'serving/in:0':1x3x8x8", "serving/in:0:[1,3,8,8]"])
def test_field_case_5_spellings(cli, image_model, shapes):
    built = cli("build", image_model, "-o", "m.engine", "--shapes", shapes, "--json").json
    assert built["inputs"][0]["shape"] == built["outputs"][0]["shape"] == [1, 3, 8, 8]


def test_field_case_5_an_unknown_name_lists_the_real_inputs(cli, image_model):
    assert "'serving/in:0'" in cli("build", image_model, "-o", "m.engine", "--shapes", "input:1x3x8x8").refusal


def test_field_case_5_without_shapes_nothing_becomes_1(cli, image_model):
    assert cli("build", image_model, "-o", "m.engine", "--json").json["inputs"][0]["shape"] == [-1, 3, -1, -1]
    assert Engine.load("m.engine").create_context().run({"serving/in:0": floats(2, 3, 5, 7)})["y"].shape == (2, 3, 5, 7)
    assert "--shapes serving/in:0:1x3xHxW" in cli("profile", "m.engine").refusal


BAKED_IN = {
    "reshape": model("(float[N,4] x) => (float[N,4] y) { fault = Reshape(x, s)  y = Relu(fault) }", s=[1, 4]),
    "flatten, then dense": model(
        "(float[N,4] x) => (float[N,2] y) { a = Reshape(x, s)  fault = Gemm(a, w)  y = Relu(fault) }",
        s=[1, -1],
        w=floats(4, 2),
    ),
    "class token": model(
        "(float[N,4] x) => (float[N,5] y) { fault = Concat<axis=1>(c, x)  y = Relu(fault) }", c=floats(1, 1)
    ),
}


@pytest.mark.parametrize("kind", BAKED_IN)
def test_field_case_6_a_range_that_the_graph_cannot_run_is_refused(cli, tmp_path, kind):
    options = "--min-shapes", "x:1x4", "--opt-shapes", "x:1x4", "--max-shapes", "x:8x4"
    message = cli("build", save(tmp_path / "m.onnx", BAKED_IN[kind]), "-o", "m.engine", *options).refusal
    assert "node 'fault'" in message
    assert "--max-batch" in message
    assert (
        kind != "reshape"
        or "(Reshape) fails: it reshapes [8, 4] to [1, 4], which fixes the first dimension at 1" in message
    )
    assert not (tmp_path / "m.engine").exists()


@pytest.mark.parametrize("kind", BAKED_IN)
def test_field_case_6_max_batch_frees_the_batch(kind):
    x = floats(3, 4)
    alone = np.concatenate([reference(BAKED_IN[kind], x=row[None])["y"] for row in x])
    np.testing.assert_allclose(run(build(BAKED_IN[kind], max_batch=8), x=x)["y"], alone, atol=1e-6)


@pytest.mark.parametrize("kind", BAKED_IN)
def test_field_case_6_by_default_the_batch_is_what_the_graph_fixes(kind):
    engine = build(BAKED_IN[kind])
    assert engine.inputs[0].shape == (1, 4)
    assert (engine.info.batching.mergeable, engine.info.batching.node) == (False, "fault")
    assert any("fixes the batch at 1" in note for note in engine.info.notes)


def test_a_batch_fixed_at_another_size():
    assert build(model("(float[N,4] x) => (float[6,4] y) { y = Reshape(x, s) }", s=[6, 4])).inputs[0].shape == (6, 4)


@pytest.mark.parametrize(
    "source",
    [
        model("(float[N,4] x) => (float[M,8] y) { y = Reshape(x, s) }", s=[-1, 8]),
        model("(float[N,4] x) => (float[3,4] y) { y = Add(x, w) }", w=floats(3, 4)),
        model("(float[N,4] x) => (float[4] y) { y = ReduceMax<axes=[0], keepdims=0>(x) }"),
    ],
)
def test_a_first_axis_that_is_no_batch_stays_open(source):
    assert ranges(build(source)) == {"x": "[any, 4]"}


def test_the_default_batch(monkeypatch):
    engine = build(RELU)
    assert (ranges(engine), engine.info.shape_ranges["x"].opt) == ({"x": "[1..32, 4]"}, (1, 4))
    with pytest.raises(InputError, match=r"\[33, 4\], expected \[1..32, 4\].*max_batch=33"):
        run(engine, x=floats(33, 4))
    monkeypatch.setattr(machine, "is_jetson", lambda: True)
    assert build(RELU).info.max_batch == 8


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "[1..32, any]"),
        ({"max_batch": 4}, "[1..4, any]"),
        ({"shapes": "a:2x8"}, "[2, 8]"),
        ({"shapes": {"a": (2, 8)}, "max_batch": 4}, "[1..4, 8]"),
        ({"max_shapes": "a:4x8"}, "[1..4, 1..8]"),
        ({"min_shapes": "a:2x3"}, "[2..32, 3..]"),
        ({"min_shapes": "a:1x2", "opt_shapes": "a:2x4", "max_shapes": "a:4x8"}, "[1..4, 2..8]"),
    ],
)
def test_options_reach_inputs_whose_axes_are_named_alike(config, expected):
    assert ranges(build(PAIR, **config)) == {"a": expected, "b": expected}


@pytest.mark.parametrize(
    ("source", "config", "words"),
    [
        (RELU, {"shapes": "x:1x5"}, "declares Nx4"),
        (RELU, {"shapes": "x:4"}, "declares Nx4"),
        (RELU, {"min_shapes": "x:4x4", "max_shapes": "x:2x4"}, "out of order"),
        (RELU, {"max_shapes": "x:2x4", "max_batch": 8}, "disagrees"),
        ("(float[2,4] x) => (float[2,4] y) { y = Relu(x) }", {"max_batch": 8}, "dynamic batch axis"),
        ("(float[1,4] x, float k) => (float[1,4] y) { y = Mul(x, k) }", {"max_batch": 8}, "of 1 in every input"),
        ("(float[1,4] x) => (float[1,4] y) { y = Relu(x) }", {"shapes": "x:2x4"}, "free its batch with `max_batch`"),
    ],
)
def test_options_that_do_not_fit(source, config, words):
    with pytest.raises(InputError, match=words):
        build(source, **config)


def test_other_axes_are_checked_too():
    text = """(float[N,L,2] x) => (float[N,L,2] y) {
        length = Shape<start=1, end=2>(x)  p = Slice(table, zero, length)  y = Add(x, p)
    }"""
    source = model(text, table=floats(16, 2), zero=np.array([0]))
    assert build(source, max_shapes="x:4x16x2").info.batching.mergeable
    with pytest.raises(ModelError, match=r"shapes x:4x17x2: node 'y'"):
        build(source, max_shapes="x:4x17x2")


def test_declared_output_shapes_are_those_that_come_back():
    assert build("(float[4] x) => (int64[1,3] y) { y = NonZero(x) }").outputs[0].shape == (1, -1)
    for size, kernel, stride, pad in itertools.product((4, 5), (2, 3), (1, 2, 3), (0, 1)):
        pool = f"MaxPool<kernel_shape=[{kernel}], strides=[{stride}], pads=[{pad},{pad}], ceil_mode=1>(x)"
        engine = build(f"(float[1,1,{size}] x) => (float[1,1,W] y) {{ y = {pool} }}")
        assert engine.outputs[0].shape == run(engine, x=floats(1, 1, size))["y"].shape


def test_a_size_that_keeps_an_aspect_ratio_still_depends_on_the_batch():
    resize = 'Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, "", "", sizes)'
    body = f"n = Shape<end=1>(x)  sizes = Concat<axis=0>(n, n)  y = {resize}"
    assert not build(model(f"(float[N,1,4,4] x) => (float[N,1,H,W] y) {{ {body} }}", opset=18)).info.batching.mergeable


def renamed_batch(first, body="y = Reshape(x, target)", target=(1, 3, -1)):
    text = f"(float[{first},3,2,2] x) => (float[] y) {{ {body} }}"
    return model(text, target=list(target), back=[-1, 3, 2, 2], one=[1])


@pytest.mark.parametrize(
    "body",
    [
        "y = Reshape(x, target)",
        "r = Reshape(x, target)  y, i = TopK(r, one)",
        "r = Reshape(x, back)  s = Softmax(r)  y = Reshape(s, target)",
        "y = Flatten<axis=0>(x)",
        "t = Transpose(x)  y = Reshape(t, target)",
    ],
)
def test_a_reshape_that_would_join_samples_fixes_the_batch_at_1(body):
    source = renamed_batch("N", body)
    assert build(source).inputs[0].shape == (1, 3, 2, 2)
    for options in ({"shapes": "x:2x3x2x2"}, {"max_shapes": "x:4x3x2x2"}):
        with pytest.raises(ModelError, match="would join several samples"):
            build(source, **options)
    x = floats(2, 3, 2, 2)
    alone = np.concatenate([reference(source, x=row[None])["y"] for row in x])
    np.testing.assert_allclose(run(build(source, max_batch=4), x=x)["y"], alone, atol=1e-6)


def test_a_stacked_state_keeps_its_batch():
    nodes = "u = Unsqueeze(x, first)  y = Concat<axis=0>(u, u)"
    source = model(f"(float[batch,4] x) => (float[2,batch,4] y) {{ {nodes} }}", first=[0])
    assert build(source, shapes="x:3x4").outputs[0].shape == (2, 3, 4)


def test_a_freed_batch_can_be_fixed_at_one_size():
    engine = build("(float[1,4] x) => (float[1,4] y) { y = Relu(x) }", min_shapes="x:4x4", max_batch=4)
    assert engine.inputs[0].shape == (4, 4)


def test_an_axis_of_frames_is_not_freed_as_a_batch():
    with pytest.raises(ModelError, match="would join several samples"):
        build(renamed_batch("frames"), max_batch=4)


@pytest.mark.parametrize(
    "source",
    [
        renamed_batch("frames"),
        renamed_batch("N", target=(1, -1, 12)),
        renamed_batch("N", target=(-1, 4)),
        renamed_batch("N", "r = Reshape(x, target)  y = Reshape(r, back)"),
    ],
)
def test_a_reshape_that_keeps_samples_apart_or_joins_frames_takes_many(source):
    x = floats(2, 3, 2, 2)
    np.testing.assert_array_equal(run(build(source), x=x)["y"], reference(source, x=x)["y"])


def test_a_batch_that_ends_up_behind_a_1_must_be_declared_there():
    text = "(float[N,3,2,2] x) => (float[{}] y) {{ y = Reshape(x, target) }}"
    assert build(model(text.format("1,N,12"), target=[1, -1, 12]), max_batch=4).inputs[0].shape[0] == -1
    freed = build(model(text.format("N,1,12"), target=[1, -1, 12]), max_batch=4)
    assert run(freed, x=floats(2, 3, 2, 2))["y"].shape == (2, 1, 12)
