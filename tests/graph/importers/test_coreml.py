"""Real models that coremltools converted, and the neural networks that older tools wrote."""

import numpy as np
import pytest

import trtserve
from tests.graph.importers.coreml_files import answers, close, converted
from tests.graph.importers.test_torch import Calls, ResNet18
from tests.support import floats
from trtserve import ModelError

torch = pytest.importorskip("torch")
ct = pytest.importorskip("coremltools")
F = torch.nn.functional
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]

X = floats(2, 3, 4, 6)


def pretrained(name):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return load_file(hf_hub_download(name, "model.safetensors"))


def run(network, **inputs):
    return trtserve.Builder().build(network, trtserve.BuilderConfig(backend="cpu")).create_context().run(inputs)


@torch.no_grad()
def test_resnet18_agrees_with_its_original(tmp_path):
    original, x = ResNet18().eval(), torch.from_numpy(floats(3, 3, 96, 96))
    original.load_state_dict(pretrained("timm/resnet18.a1_in1k"))
    inputs = [ct.TensorType("x", (ct.RangeDim(1, 8), 3, 96, 96))]
    traced = torch.jit.trace(original, x[:1], check_trace=False)
    model = ct.convert(traced, inputs=inputs, outputs=[ct.TensorType("logits")], compute_precision=ct.precision.FLOAT32)
    model.save(str(tmp_path / "m.mlpackage"))
    found = run(trtserve.Network.load(tmp_path / "m.mlpackage"), x=x.numpy())["logits"]
    np.testing.assert_allclose(found, original(x), atol=1e-3)


@torch.no_grad()
def test_minilm_agrees_with_its_original(tmp_path):
    weights = pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, [384], weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"], 1e-12)

    def minilm(ids):
        words, places, kinds = (
            weights[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
        )
        x = F.embedding(ids, words) + F.embedding(torch.ones_like(ids).cumsum(1) - 1, places) + kinds[0]
        x, mask = norm(x, "embeddings"), (ids == 0).float()[:, None, None] * torch.finfo(torch.float32).min
        for layer in (f"encoder.layer.{index}" for index in range(6)):
            heads = (linear(x, f"{layer}.attention.self.{name}") for name in ("query", "key", "value"))
            heads = (torch.stack(each.split(32, 2), 1) for each in heads)
            attended = torch.cat(F.scaled_dot_product_attention(*heads, mask).unbind(1), 2)
            x = norm(x + linear(attended, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            wide = F.gelu(linear(x, f"{layer}.intermediate.dense"))
            x = norm(x + linear(wide, f"{layer}.output.dense"), f"{layer}.output")
        return x

    ids = torch.tensor([[101, 2023, 2003, 2019, 2742, 6251, 102], [101, 7592, 2088, 102, 0, 0, 0]])
    inputs = [ct.TensorType("ids", (ct.RangeDim(1, 8), ct.RangeDim(1, 128, default=4)), np.int32)]
    traced = torch.jit.trace(Calls(minilm).eval(), ids[:1, :4], check_trace=False)
    model = converted(ct.convert(traced, inputs=inputs, outputs=[ct.TensorType("states")]), tmp_path)
    found = run(trtserve.Network.from_onnx(model), ids=ids.int().numpy())["states"]
    np.testing.assert_allclose(found, minilm(ids), atol=0.02)  # The program's weights are FP16.


def network(outputs, **options):
    """A builder of a network as before iOS 13, whose input is `X` without its batch."""
    inputs = [("x", ct.models.datatypes.Array(*X.shape[1:]))]
    return ct.models.neural_network.NeuralNetworkBuilder(inputs, [(name, None) for name in outputs], **options)


def add(builder, kind, name, source="x", **settings):
    getattr(builder, f"add_{kind}")(name=name, input_name=source, output_name=name, **settings)


def declared(builder):
    """Return the specification, with arrays of any shape as the outputs that have no type."""
    for each in builder.spec.description.output:
        if not each.type.WhichOneof("Type"):
            each.type.multiArrayType.dataType = each.type.multiArrayType.FLOAT32
    return builder.spec


def test_the_layers_that_only_older_tools_write(tmp_path):
    last, gain, plane, matrix = X.transpose(0, 2, 3, 1), floats(3, 1, 1), floats(1, 4, 6), floats(5, 72)
    centered, dense = X - X.mean((2, 3), keepdims=True), {"input_channels": 72, "output_channels": 5}
    pool = dict.fromkeys(("height", "width", "stride_height", "stride_width"), 1) | {"padding_type": "VALID"}
    cases = [
        ("flatten", {"mode": 0}, X.reshape(2, -1, 1, 1)),
        ("flatten", {"mode": 1}, last.reshape(2, -1, 1, 1)),
        ("reshape", {"target_shape": (1, 2, 9, 4), "mode": 0}, X.reshape(2, 2, 9, 4)),
        ("reshape", {"target_shape": (2, 9, 4), "mode": 1}, last.reshape(2, 9, 4, 2).transpose(0, 3, 1, 2)),
        ("permute", {"dim": (0, 3, 1, 2)}, X.transpose(0, 3, 1, 2)),
        (
            "scale",
            {"W": gain, "b": plane, "has_bias": True, "shape_scale": [3], "shape_bias": [1, 4, 6]},
            X * gain + plane,
        ),
        ("bias", {"b": gain, "shape_bias": [3]}, X + gain),
        ("reduce", {"axis": "HW", "mode": "avg"}, X.mean((2, 3), keepdims=True)),
        ("reduce", {"axis": "CHW", "mode": "l1"}, abs(X).sum((1, 2, 3), keepdims=True)),
        ("reduce", {"axis": "C", "mode": "argmax"}, X.argmax(1)[:, None]),
        ("softmax", {}, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        ("unary", {"mode": "power", "alpha": 2, "scale": 3, "shift": 1}, (3 * X + 1) ** 2),
        ("mvn", {"across_channels": False, "normalize_variance": False}, centered),
        ("slice", {"axis": "width", "start_index": 1, "end_index": -1, "stride": 2}, X[..., 1:-1:2]),
        ("pooling", pool | {"layer_type": "MAX", "is_global": True}, X.max((2, 3), keepdims=True)),
        (
            "inner_product",
            dense | {"W": matrix, "b": None, "has_bias": False},
            (X.reshape(2, -1) @ matrix.T)[..., None, None],
        ),
    ]
    builder = network([*(f"y{index}" for index in range(len(cases))), "mean", "joined"])
    for index, (kind, settings, _) in enumerate(cases):
        add(builder, kind, f"y{index}", **settings)
    builder.add_load_constant("c", "c", X[0], X.shape[1:])
    builder.add_elementwise("mean", ["x", "c", "x"], "mean", "AVE")
    builder.add_split("split", "x", ["r", "g", "b"])
    builder.add_elementwise("joined", ["b", "g", "r"], "joined", "CONCAT")
    found = answers(converted(declared(builder), tmp_path), x=X)
    close(found["mean"], (2 * X + X[0]) / 3)
    close(found["joined"], X[:, ::-1])
    for index, (_, _, expected) in enumerate(cases):
        close(found[f"y{index}"], expected)


def test_the_layers_that_take_shapes_and_indices_as_tensors(tmp_path):
    x, table, gain, shift = X[0], floats(5, 7), floats(6, seed=1), floats(6, seed=2)
    expected = {
        "embedded": table.T[[3, 4, 6]] + table[:, 0],
        "normalized": (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 0.5) * gain + shift,
        "filled": np.full(x.shape, 2),
        "filled_like": np.full(x.shape, 3),
        "reshaped": x.T.reshape(x.shape),
        "reshaped_like": x.T.reshape(x.shape),
        "sliced": x[1:, :, 2::2],
        "tiled": np.tile(x, x.shape),
        "counted": np.arange(1, 6, 2),
        "tanh": np.tanh(x),
        "most": np.maximum(x, 6),
        "least": np.minimum(x, 6),
    }
    masks = dict.fromkeys(("begin_masks", "end_masks", "squeeze_masks"), [False] * 3)
    builder = network(expected, disable_rank5_shape_mapping=True)
    add(builder, "get_shape", "shape")
    add(builder, "transpose", "turned", axes=[2, 1, 0])
    add(builder, "expand_dims", "ids", "shape", axes=[-1])
    add(builder, "embedding_nd", "embedded", "ids", vocab_size=7, embedding_size=5, W=table, b=table[:, 0])
    add(builder, "layer_normalization", "normalized", normalized_shape=[6], gamma=gain, beta=shift, eps=0.5)
    add(builder, "fill_dynamic", "filled", "shape", value=2)
    add(builder, "fill_like", "filled_like", value=3)
    add(builder, "reduce_max", "longest", "shape", axes=[0])
    builder.add_load_constant_nd("start", "start", np.float32([1, 0, 2]), [3])
    builder.add_reshape_dynamic("reshaped", ["turned", "shape"], "reshaped")
    builder.add_reshape_like("reshaped_like", ["turned", "x"], "reshaped_like")
    builder.add_slice_dynamic("sliced", ["x", "start", "shape"], "sliced", strides=[1, 1, 2], **masks)
    add(builder, "tanh", "tanh")
    builder.add_max_broadcastable("most", ["x", "longest"], "most")
    builder.add_min_broadcastable("least", ["x", "longest"], "least")
    builder.add_tile("tiled", ["x", "shape"], "tiled")
    builder.add_range_dynamic("counted", ["longest"], "counted", start=1, step=2)
    for name, found in answers(converted(declared(builder), tmp_path), x=x).items():
        close(found, expected[name])


def test_an_image_classifier_scales_its_pixels_and_names_its_classes(tmp_path):
    builder = network(["scores"], mode="classifier")
    add(builder, "reduce", "scores", axis="HW", mode="max")
    builder.set_pre_processing_parameters(["x"], is_bgr=True, red_bias=1, green_bias=2, blue_bias=3, image_scale=0.5)
    builder.set_class_labels(["blue", "green", "red"])
    model = converted(builder.spec, tmp_path)
    close(answers(model, x=X)["scores"], X.max((2, 3)) / 2 + [3, 2, 1])
    assert {each.key: each.value for each in model.metadata_props} == {
        "class_labels": "blue\ngreen\nred",
        "pixel_order": "bgr",
    }


def test_newer_layers_count_all_five_axes_of_an_image_and_a_constant(tmp_path):
    builder = network(["y", "z"])
    builder.set_pre_processing_parameters(["x"])
    builder.add_load_constant("c", "c", X[1], X.shape[1:])
    add(builder, "reduce_sum", "y", axes=[2], keepdims=False)
    add(builder, "reduce_sum", "z", "c", axes=[2], keepdims=False)
    found = answers(converted(declared(builder), tmp_path), x=X[:1])
    close(found["y"], X[None, :1].sum(2))
    close(found["z"], X[None, 1:].sum(2))


@pytest.mark.parametrize(
    ("bits", "mode"),
    [
        (16, "_linear_quantization"),
        (8, "_linear_quantization"),
        (5, "_linear_quantization"),
        (6, "_lookup_table_quantization_linear"),
    ],
)
def test_a_networks_quantized_weights_are_expanded(tmp_path, bits, mode):
    builder, matrix = network(["y"]), floats(5, 72) * np.float32([[1], [2], [1], [0.5], [1]])
    add(builder, "inner_product", "y", W=matrix, b=matrix[:, 0], input_channels=72, output_channels=5, has_bias=True)
    spec = ct.models.neural_network.quantization_utils._quantize_spec_weights(declared(builder), bits, mode)
    assert not spec.neuralNetwork.layers[0].innerProduct.weights.floatValue
    found = answers(converted(spec, tmp_path), x=np.eye(72, dtype=np.float32).reshape(72, *X.shape[1:]))["y"]
    np.testing.assert_allclose(
        found[..., 0, 0], matrix.T + matrix[:, 0], atol=max(np.ptp(matrix) / 2 ** (bits - 1), 0.01)
    )


def test_other_models_are_refused_by_name(tmp_path):
    builder = network(["y"])
    builder.add_sequence_repeat("y", 2, "x", "y")
    with pytest.raises(ModelError, match="sequenceRepeat: 'y'"):
        converted(builder.spec, tmp_path)
    builder.spec.pipeline.SetInParent()
    with pytest.raises(ModelError, match="of the type pipeline"):
        converted(builder.spec, tmp_path)
