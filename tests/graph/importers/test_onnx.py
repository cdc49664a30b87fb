import hashlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import RELU, build, counting_model, f32, floats, model, reference, run, save
from trtserve import ModelError, Network


def test_field_case_1_unnamed_and_duplicate_nodes():
    source = model("(float[2] x) => (float[2] y) { a = Relu(x)  b = Neg(a)  c = Abs(b)  y = Relu(c) }")
    for node, name in zip(source.graph.node, ("", "n", "n", ""), strict=True):
        node.name = name
    engine = build(source)
    np.testing.assert_array_equal(run(engine, x=f32([-1, 2]))["y"], [0, 2])
    names = Network.from_onnx(source).node_names
    assert names == ("Relu_0", "n", "n_2", "Relu_3")
    assert tuple(engine.info.precisions) == names
    assert sorted(node for layer in engine.create_context().profile().layers for node in layer.nodes) == sorted(names)


def test_a_new_name_never_takes_a_users():
    source = model("(float[2] x) => (float[2] y) { a = Relu(x)  y = Neg(a) }")
    source.graph.node[0].name, source.graph.node[1].name = "", "Relu_0"
    assert Network.from_onnx(source).node_names == ("Relu_0_1", "Relu_0")


@pytest.mark.parametrize("batch", ["2", "N"])
def test_field_case_2_old_opset_with_weights_as_inputs(batch):
    text = f"(float[{batch}] x, float[2] w) => (float[{batch}] y) {{ y = Add<broadcast=1>(x, w) }}"
    engine = build(model(text, opset=6, ir=3, w=f32([1, 2])), shapes="x:2")
    assert [spec.name for spec in engine.inputs] == ["x"]
    assert engine.info.weight_bytes == 8
    assert "opset 6 was upgraded to 7" in engine.info.notes
    np.testing.assert_array_equal(run(engine, x=f32([1, 1]))["y"], [2, 3])


def test_an_old_opset_keeps_its_open_batch_its_weights_and_its_names():
    w, bias, x = floats(64, 8), floats(64, seed=1), floats(3, 8, 1, 1)
    text = """(float[N,8,1,1] x) => (float[N,64,1,1] y) {
        conv = Conv(x, w)
        y = Add<broadcast=1, axis=1>(conv, bias)
    }"""
    engine = build(model(text, opset=6, ir=3, w=w.reshape(64, 8, 1, 1), bias=bias))
    assert engine.info.batching.mergeable
    np.testing.assert_allclose(run(engine, x=x)["y"][..., 0, 0], x[..., 0, 0] @ w.T + bias, atol=1e-5)
    assert [node for layer in engine.create_context().profile().layers for node in layer.nodes] == ["conv", "y"]


def test_the_newest_opset_and_ir_version_build():
    engine = build(model(RELU, opset=onnx.defs.onnx_opset_version(), ir=onnx.IR_VERSION))
    np.testing.assert_array_equal(run(engine, x=f32([[-1, 1, 2, 3]]))["y"], [[0, 1, 2, 3]])


def test_nodes_out_of_order_and_dead_nodes():
    source = model("(float[2] x) => (float[2] y) { y = Neg(a)  dead = local.Unknown(a)  a = Relu(x) }")
    engine = build(source)
    np.testing.assert_array_equal(run(engine, x=f32([-1, 2]))["y"], [0, -2])
    assert engine.create_context().profile().layers[-1].nodes == ("dead",)


def test_stale_recorded_shapes_do_not_reach_the_answer():
    source = model(
        "(float[N,4] x) => (int64[2] size, float[1,4] a) <float[1,4] b> { a = Relu(x)  b = Neg(a)  size = Shape(b) }"
    )
    engine = build(source)
    assert run(engine, x=floats(3, 4))["size"].tolist() == [3, 4]
    assert engine.outputs[1].shape == (-1, 4)


def test_minus_one_and_placeholder_names_are_open_sizes():
    source = model("(float[A,B,C] x) => (float[A,B,C] y) { y = Relu(x) }")
    first, second, third = source.graph.input[0].type.tensor_type.shape.dim
    first.dim_value, second.dim_param, third.dim_param = -1, "?", "?"
    engine = build(source)
    assert engine.info.batching.mergeable
    assert run(engine, x=floats(2, 3, 5))["y"].shape == (2, 3, 5)


def test_unknown_rank():
    engine = build("(float[] x) => (float[] y) { y = Relu(x) }")
    assert engine.inputs[0].shape is None
    assert [run(engine, x=floats(*shape))["y"].shape for shape in ((), (2, 3))] == [(), (2, 3)]


def test_loop():
    assert run(build(counting_model()), steps=np.int64(5))["total"] == 5


def test_large_constants_in_nodes_branches_and_functions():
    constant = helper.make_node("Constant", [], ["c"], "c", value=numpy_helper.from_array(floats(512)))
    source = model(
        """(float[512] x, bool flag) => (float[512] y) {
            a = Add(x, c)
            b = local.Shift(a)
            y = If(flag) <then_branch = t () => (float[512] r) { r = Mul(b, w) },
                          else_branch = e () => (float[512] r) { r = Sub(b, w) }>
        }""",
        functions='<domain: "local", opset_import: ["": 17]> Shift (p) => (q) { q = Add(p, c) }',
    )
    source.graph.node.insert(0, constant)
    source.functions[0].node.insert(0, constant)
    for seed, branch in enumerate(source.graph.node[-1].attribute, start=1):
        branch.g.initializer.append(numpy_helper.from_array(floats(512, seed=seed), "w"))
    engine = build(source)
    assert engine.info.weight_bytes == 4 * 2048
    for flag in (True, False):
        inputs = {"x": floats(512, seed=9), "flag": np.array(flag)}
        np.testing.assert_array_equal(run(engine, **inputs)["y"], reference(source, **inputs)["y"])


def test_sparse_weights():
    source = model("(float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(f32([5]), "w"), numpy_helper.from_array(np.array([[1, 0]]))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert run(build(source), x=np.zeros((2, 2), np.float32))["y"].tolist() == [[0, 0], [5, 0]]


def test_the_hash_of_a_single_file_is_sha256sums(tmp_path):
    path = save(tmp_path / "m.onnx", RELU)
    assert build(path).info.source_sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(float[2] x) => (float[2] y) { y = Add(x, ghost) }", "node 'y' reads 'ghost'"),
        ("(float[2] x) => (float[2] z) { y = Neg(x) }", "output 'z'"),
        ("(float[2] x) => (float[2] y) { a = Add(x, y)  y = Neg(a) }", "cycle"),
        ("(float[2] x) => (float[2] y) { y = Neg(x)  y = Abs(x) }", "not valid ONNX"),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "output 'y' is a sequence"),
        ("(float[2] x, int64[2] k) => (float[2] y) { y = Add(x, k) }", "cannot load this model"),
        (
            '(string[2] x) => (string[2] y) { y = StringNormalizer<case_change_action="LOWER", locale="xx_XX">(x) }',
            "needs the locale xx_XX",
        ),
    ],
)
def test_faulty_graphs(text, words):
    with pytest.raises(ModelError, match=words):
        build(text)


def test_a_weight_with_too_few_bytes():
    source = model("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=f32([1, 2]))
    source.graph.initializer[0].raw_data = bytes(4)
    with pytest.raises(ModelError, match="'w' holds 4 bytes"):
        build(source)


def test_every_unknown_operator_is_listed_at_once():
    with pytest.raises(ModelError, match=r"(?s)'local.First' in node 'a'.*'BatchedNMS_TRT' in node 'y'"):
        build("(float[2] x) => (float[2] y) { a = local.First(x)  y = BatchedNMS_TRT(a) }")


def test_a_classifier_that_ends_in_zipmap_gives_its_scores_as_a_tensor():
    make, types = onnx.helper, onnx.TensorProto
    classes = {"classlabels_strings": ["cat", "dog"], "domain": "ai.onnx.ml"}
    weights = {"coefficients": [1.0, 0.0, 0.0, 1.0], "intercepts": [0.0, 0.0]}
    nodes = [
        make.make_node("LinearClassifier", ["x"], ["label", "scores"], **weights, **classes),
        make.make_node("ZipMap", ["scores"], ["probabilities"], **classes),
    ]
    maps = make.make_sequence_type_proto(
        make.make_map_type_proto(types.STRING, make.make_tensor_type_proto(types.FLOAT, []))
    )
    outputs = [make.make_tensor_value_info("label", types.STRING, [None]), make.make_value_info("probabilities", maps)]
    graph = make.make_graph(nodes, "g", [make.make_tensor_value_info("x", types.FLOAT, [None, 2])], outputs)
    source = make.make_model(graph, opset_imports=[make.make_opsetid("ai.onnx.ml", 1)], ir_version=8)
    engine = build(source)
    answer = run(engine, x=f32([[1, 3], [5, 2]]))
    assert (answer["label"].tolist(), answer["probabilities"].tolist()) == (["dog", "cat"], [[1, 3], [5, 2]])
    assert any("'cat', 'dog'" in note for note in engine.info.notes)
    source.graph.input[0].type.CopyFrom(maps.sequence_type.elem_type)
    with pytest.raises(ModelError, match="'x' holds a map"):
        build(source)
