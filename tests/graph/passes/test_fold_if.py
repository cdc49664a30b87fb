import numpy as np

from tests.support import build, floats, model, run


def squeeze_if_one(axis_1):
    return model(
        f"""(float[N,{axis_1},4] x) => (float[] y) {{
            shape = Shape(x)
            size = Gather(shape, one)
            single = Equal(size, one)
            y = If(single) <then_branch = t () => (float[] r) {{ r = Squeeze(x, axes) }},
                            else_branch = e () => (float[] r) {{ r = Identity(x) }}>
        }}""",
        one=1,
        axes=[1],
    )


def test_field_case_7_a_known_condition_is_folded():
    engine = build(squeeze_if_one(1))
    x = floats(2, 1, 4)
    np.testing.assert_array_equal(run(engine, x=x)["y"], x[:, 0])
    assert engine.outputs[0].shape == (-1, 4)
    assert engine.info.batching.mergeable
    assert "If 'y' always takes its then branch, so it was folded" in engine.info.notes
    assert [layer.nodes for layer in engine.create_context().profile().layers] == [("y",), ("shape", "size", "single")]


def test_field_case_7_an_open_condition_is_decided_by_each_run():
    engine = build(squeeze_if_one("M"))
    assert [run(engine, x=floats(2, size, 4))["y"].shape for size in (1, 3)] == [(2, 4), (2, 3, 4)]
    assert not engine.info.batching.mergeable


def test_shapes_given_to_the_build_decide_it():
    engine = build(squeeze_if_one("M"), shapes="x:2x3x4")
    assert engine.outputs[0].shape == (2, 3, 4)
    assert any("else branch" in note for note in engine.info.notes)


def test_nested_ifs_whose_branches_reuse_names():
    source = model(
        """(float[2] x) => (float[2] y) {
            a = If(yes) <then_branch = t () => (float[2] r) {
                             r = If(no) <then_branch = tt () => (float[2] s) { s = Abs(x) },
                                         else_branch = te () => (float[2] s) <float k = {3}> { s = Mul(x, k) }> },
                         else_branch = e () => (float[2] r) { r = Neg(x) }>
            y = If(no) <then_branch = t () => (float[2] r) { r = Neg(a) },
                        else_branch = e () => (float[2] r) <float k = {1}> { r = Add(a, k) }>
        }""",
        yes=True,
        no=False,
    )
    engine, x = build(source), floats(2)
    np.testing.assert_allclose(run(engine, x=x)["y"], 3 * x + 1)
    assert [layer.nodes for layer in engine.create_context().profile().layers] == [("a",), ("y",)]


def test_an_if_on_an_inputs_value_is_not_folded():
    source = model(
        """(float[2] x, int64 k) => (float[2] y) {
            c = Equal(k, minus)
            y = If(c) <then_branch = t () => (float[2] a) { a = Abs(x) },
                       else_branch = e () => (float[2] b) { b = Neg(x) }>
        }""",
        minus=-1,
    )
    engine, x = build(source), np.ones(2, np.float32)
    assert [run(engine, x=x, k=np.array(k))["y"][0] for k in (-1, 5)] == [1, -1]
