import numpy as np
import pytest

from tests.support import RELU, floats, model, run
from trtserve import Builder, ModelError, Network


def test_layer_by_layer_matches_numpy(tmp_path):
    kernel, bias, dense, x = floats(8, 3, 1, 1), floats(8), floats(32, 10), floats(2, 3, 4, 4)
    network = Network()
    image = network.add_input("image", "float32", ["batch", 3, 4, 4])
    features = network.add_activation(network.add_convolution(image, kernel, bias, name="conv"), "relu", name="relu")
    pooled = network.add_pooling(features, "max", 2)
    assert (pooled.dtype, pooled.shape) == ("float32", (-1, 8, 2, 2))
    scores = network.add_matrix_multiply(network.add_operator("Flatten", pooled, axis=1), dense)
    network.mark_output(network.add_operator("Mul", scores, 0.5), "scores")
    network.mark_output(network.add_multi_output_operator("TopK", 2, scores, [1])[1], "best")
    Builder().build(network).save(tmp_path / "m.engine")

    engine = Builder().rebuild(tmp_path / "m.engine")
    activated = np.maximum(np.einsum("nchw,oc->nohw", x, kernel[..., 0, 0]) + bias[:, None, None], 0)
    expected = activated.reshape(2, 8, 2, 2, 2, 2).max(axis=(3, 5)).reshape(2, -1) @ dense
    outputs = run(engine, image=x)
    np.testing.assert_allclose(outputs["scores"], expected / 2, atol=1e-4)
    np.testing.assert_array_equal(outputs["best"][:, 0], expected.argmax(1))
    assert engine.info.batching.mergeable
    assert "conv + relu" in [layer.name for layer in engine.create_context().profile().layers]


def test_convolution_and_pooling_settings():
    network = Network()
    x = network.add_input("x", np.float32, [1, 4, 9, 9])
    assert network.add_convolution(x, floats(4, 2, 3, 3), stride=(2, 1), padding=1, dilation=2, groups=2).shape == (
        1,
        4,
        4,
        7,
    )
    assert network.add_pooling(x, "average").shape == (1, 4, 1, 1)
    assert network.add_pooling(x, "average", 3, stride=1, padding=1).shape == (1, 4, 9, 9)


def test_an_imported_network_can_be_extended_and_building_leaves_it_unchanged():
    network = Network.from_onnx(model(RELU))
    plain = Builder().build(network)
    network.mark_output(network.add_activation(network.outputs[0], "softmax"), "chances")
    extended = Builder().build(network)
    np.testing.assert_allclose(run(extended, x=floats(2, 4))["chances"].sum(1), 1, rtol=1e-6)
    assert extended.info.source_sha256 != plain.info.source_sha256
    assert [spec.name for spec in plain.outputs] == ["y"]


def test_weights_are_copied():
    network, weights = Network(), np.ones(4, np.float32)
    network.mark_output(network.add_operator("Add", network.add_input("x", "float32", [4]), weights), "y")
    weights[:] = 9
    assert run(Builder().build(network), x=np.zeros(4, np.float32))["y"].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda n, x: n.add_matrix_multiply(x, floats(5, 2)), "cannot add node"),
        (lambda n, x: n.add_operator("Add", x, np.ones(4)), "cannot add node"),
        (lambda n, x: n.add_operator("Relu", x, slope=1), "slope"),
        (lambda n, x: n.add_operator("Rellu", x), "no operator 'Rellu'"),
        (lambda n, x: n.add_convolution(x, floats(2, 5, 1, 1)), "need 5 input channels"),
        (lambda n, x: n.add_convolution(x, floats(2, 3, 9, 9)), "too small"),
        (lambda n, x: n.add_activation(x, "swoosh"), "'relu'"),
        (lambda n, x: n.add_input("x", "float32", [1]), "taken"),
        (lambda n, x: n.add_activation(Network().add_input("x", "float32", [1]), "relu"), "not a tensor of this"),
        (lambda n, x: Builder().build(n), "mark_output"),
    ],
)
def test_a_mistake_is_refused_at_once_and_leaves_the_network_usable(mistake, words):
    network = Network()
    x = network.add_input("x", "float32", [1, 3, 4, 4])
    with pytest.raises(ModelError, match=words):
        mistake(network, x)
    network.mark_output(network.add_activation(x, "relu", name="only"))
    assert list(Builder().build(network).info.precisions) == ["only"]
