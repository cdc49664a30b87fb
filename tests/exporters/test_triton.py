"""A Triton repository. Its configuration is read with Triton's own schema, and the repository is served."""

import errno
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from tests.precision.models import images, resnet
from tests.standin.cuda import ORIN
from tests.support import RELU, build, f32, floats, model, reference, run, save, serving
from trtserve import Client
from trtserve.backends.selection import CPU
from trtserve.core.blob import MemoryBlob
from trtserve.enginefile import container
from trtserve.runtime.engine import loaded_engine

TRITON = "--format", "triton", "-o", "repo"
POOLED = "(float[N,3,4,4] x) => (float[N,3,1,1] y) { y = GlobalAveragePool(x) }"


def save_with_class_names(engine, path, *class_names):
    container.write(Path(path), replace(loaded_engine(engine).file, info=replace(engine.info, class_names=class_names)))


def config_of(name):
    config = text_format.Parse(Path(f"repo/{name}/config.pbtxt").read_text(), schema.ModelConfig())
    assert config.name == name
    return config


def tensors(listed):
    """Each one's type, dims and reshape."""
    return {
        each.name: (schema.DataType.Name(each.data_type)[5:], list(each.dims))
        + ((list(each.reshape.shape),) if each.HasField("reshape") else ())
        for each in listed
    }


def test_engines_join_a_repository_and_are_served_with_the_same_answers(cli, tmp_path):
    plain, small = build(resnet(), max_batch=4, keep_source=False), build(resnet(), int8=True, calib=images(8))
    save_with_class_names(plain, "plain.engine", "café", "two\nlines", "", *"defghij")
    small.save("small.engine")
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/notes.txt").write_text("mine")
    first = cli("export", "plain.engine", *TRITON)
    assert ("1/model.onnx, config.pbtxt, labels.txt" in first.out, first.err) == (True, "")
    assert "cannot saturate on any CPU" in cli("export", "small.engine", *TRITON, "--name", 'q "8" é').out
    assert "replaces nothing" in cli("export", "small.engine", *TRITON, "--name", "plain").refusal
    assert sorted(each.name for each in (tmp_path / "repo").iterdir()) == ["notes.txt", "plain", 'q "8" é']

    config = config_of("plain")
    assert (config.backend, config.max_batch_size, config.HasField("dynamic_batching")) == ("onnxruntime", 4, True)
    assert tensors(config.input) | tensors(config.output) == {"x": ("FP32", [3, 16, 16]), "y": ("FP32", [10])}
    assert config.instance_group[0].kind == schema.ModelInstanceGroup.KIND_CPU
    labels = (tmp_path / "repo/plain" / config.output[0].label_filename).read_text(encoding="utf-8")
    assert labels.split("\n") == ["café", "two lines", "", *"defghij", ""]
    assert not config_of('q "8" é').output[0].label_filename
    x = images(3)
    with serving(tmp_path / "repo") as server, Client(server.address) as client:
        for name, engine in (("plain", plain), ('q "8" é', small)):
            np.testing.assert_allclose(client.infer(name, {"x": x})["y"], run(engine, x=x)["y"], rtol=1e-5, atol=1e-5)


def test_shapes_types_and_names_that_need_care(cli, tmp_path):
    rows = model("(int64[N] k, string[N,2] s) => (int64[N] y, string[N,2] t) { y = Neg(k)  t = Identity(s) }")
    rows.graph.input[0].name = rows.graph.node[0].input[0] = awkward = 'k"\\\n} é'
    # With the shape [1] for its index, Gather would keep the axis.
    scalars = "(float[N,4] x, int64 i) => (float[4] y, float s) { y = Gather(x, i)  s = ReduceSum<keepdims=0>(x) }"
    mixing = "(float[N,L] x) => (float[1,1] y) { y = Softmax<axis=0>(x) }"
    assert "as [N, 1]" in cli("export", save(tmp_path / "rows.onnx", rows), *TRITON).out
    assert "'i', 's' as [1]" in cli("export", save(tmp_path / "scalars.onnx", scalars), *TRITON).out
    assert "batching is off: node 'y'" in cli("export", save(tmp_path / "mixing.onnx", mixing), *TRITON).out
    assert (
        "minimum batch size is 2"
        in cli("export", save(tmp_path / "two.onnx", RELU), *TRITON, "--min-shapes", "x:2x4").out
    )
    for name, max_batch, expected in (
        ("rows", 32, {awkward: ("INT64", [1], []), "y": ("INT64", [1], [])} | dict.fromkeys("st", ("STRING", [2]))),
        ("scalars", 0, {"x": ("FP32", [-1, 4]), "i": ("INT64", [1]), "y": ("FP32", [4]), "s": ("FP32", [1])}),
        ("mixing", 0, dict.fromkeys("xy", ("FP32", [-1, -1]))),
        ("two", 0, dict.fromkeys("xy", ("FP32", [-1, 4]))),
    ):
        config = config_of(name)
        assert (config.max_batch_size, config.HasField("dynamic_batching")) == (max_batch, bool(max_batch))
        assert tensors(config.input) | tensors(config.output) == expected

    x, one, words = floats(40, 4), np.array([1]), np.array([["a", "é"]], object)
    assert reference(tmp_path / "repo/scalars/1/model.onnx", x=x, i=one)["y"].shape == (4,)
    with serving(tmp_path / "repo") as server, Client(server.address) as client:
        found = client.infer("rows", {awkward: one[None], "s": words})
        assert (found["y"].tolist(), found["t"].tolist()) == ([[-1]], [["a", "é"]])
        found = client.infer("scalars", {"x": x, "i": one})
        assert (found["y"].tolist(), found["s"].shape) == (x[1].tolist(), (1,))
        np.testing.assert_allclose(client.infer("mixing", {"x": x})["y"], reference(model(mixing), x=x)["y"], 1e-5)


def test_output_dims_are_those_of_onnx_runtime_since_triton_compares_them_exactly(cli, tmp_path):
    source = model("(float[N,4] x) => (float[N,K] y) { y = com.microsoft.FusedMatMul(x, w) }", w=floats(4, 3))
    assert build(source).outputs[0].shape == (-1, -1)
    assert cli("export", save(tmp_path / "m.onnx", source), *TRITON).status == 0
    assert ort.InferenceSession("repo/m/1/model.onnx").get_outputs()[0].shape == ["N", 3]
    assert tensors(config_of("m").output) == {"y": ("FP32", [-1, 3])}
    assert onnx.load("repo/m/1/model.onnx").ir_version == 8


@pytest.mark.parametrize(("version", "integer"), [("8.6", "INT32"), ("10.13", "INT64")])
def test_a_plan_goes_with_its_own_names_types_and_shape_tensors(machine, cli, tmp_path, version, integer):
    machine.install(version)
    source = "(float[1] x, int64[1] s) => (float[K] y, float[1] x) { y = Expand(x, s) }"
    build(source, shape_values="s:1..8").save("shaped.engine")
    build(RELU, max_batch=6, version_compatible=version != "8.6").save("relu.engine")
    assert f"loads only on TensorRT {version}" in cli("export", "shaped.engine", *TRITON).out
    assert ("version-compatible=true" in cli("export", "relu.engine", *TRITON).out) == (version != "8.6")
    config = config_of("shaped")
    assert (config.backend, config.max_batch_size, config_of("relu").max_batch_size) == ("tensorrt", 0, 6)
    assert tensors(config.input) == {"x": ("FP32", [1]), "s": (integer, [1])}
    assert tensors(config.output) == {"y": ("FP32", [-1]), "x/output": ("FP32", [1])}
    assert [each.is_shape_tensor for each in config.input] == [False, True]
    with serving(tmp_path / "repo", allow_host_code=True) as server, Client(server.address) as client:
        assert client.infer("shaped", {"x": f32([7]), "s": np.array([2], integer.lower())})["y"].tolist() == [7, 7]
        assert client.infer("relu", {"x": f32([[1, -1, 2, -2]] * 6)})["y"].tolist() == [[1, 0, 2, 0]] * 6


def test_a_dla_core_preprocessing_and_plugins_are_passed_on(machine, cli, tmp_path):
    machine.install("10.3", [ORIN], dla_cores=2)
    engine = build(resnet(), dla_core=1, allow_gpu_fallback=True, preprocess="imagenet")
    settings = MemoryBlob(b'{"plugins": ["liba.so", "libb.so"]}')
    container.write(
        tmp_path / "m.engine",
        replace(
            loaded_engine(engine).file,
            payload=loaded_engine(engine).file.payload | {"tensorrt/settings.json": settings},
        ),
    )
    out = cli("export", "m.engine", *TRITON).out
    assert "preprocessing 'imagenet'" in out
    assert "plugins=/path/to/liba.so;/path/to/libb.so" in out
    (group,) = config_of("m").instance_group
    assert (group.kind, [each.device_id for each in group.secondary_devices]) == (group.KIND_GPU, [1])
    assert tensors(config_of("m").input) == {"x": ("FP32", [1, 3, 16, 16])}


def test_what_the_tensorrt_backend_cannot_take(machine, cli, tmp_path):
    machine.install("rtx")
    build(RELU).save("m.engine")
    assert "cannot load a TensorRT-RTX plan" in cli("export", "m.engine", *TRITON).err
    assert "# WARNING: Triton's tensorrt backend cannot" in (tmp_path / "repo/m/config.pbtxt").read_text()
    build("(float x) => (float y) { y = Neg(x) }").save("scalar.engine")
    assert "input 'x' is a scalar" in cli("export", "scalar.engine", *TRITON).refusal
    assert "bare plan" in cli("export", "repo/m/1/model.plan", *TRITON).refusal
    assert "--fp16 would have no effect" in cli("export", "m.engine", *TRITON, "--fp16").refusal
    assert "one model's folder" in cli("export", "m.engine", "--format", "triton", "-o", "repo/m").refusal


def test_refusals_and_failures_leave_nothing_behind(cli, tmp_path, monkeypatch):
    for source, message in (
        (model("(float8e4m3fn[2] x) => (float[2] y) { y = Cast<to=1>(x) }", opset=19, ir=9), "has no type for"),
        (model("(float[] x) => (float[] y) { y = Neg(x) }"), "rank of input 'x'"),
        (model("(float[2,0] x) => (float[2,0] y) { y = Neg(x) }"), "always empty"),
    ):
        assert message in cli("export", save(tmp_path / "m.onnx", source), *TRITON).refusal
    save(tmp_path / "m.onnx", RELU)
    for name in ("../out", ".hidden", "", "a\nb"):
        assert "cannot be the name" in cli("export", "m.onnx", *TRITON, "--name", name).refusal
    for idle in (("--preprocess", "imagenet"), ("--dla-core", 0), ("--source", "m.onnx")):
        assert f"{idle[0]} would have no effect" in cli("export", "m.onnx", *TRITON, *idle).refusal
    assert "--name would" in cli("export", "m.onnx", "--format", "trtexec", "-o", "out", "--name", "a").refusal
    assert "triton, deepstream" in cli("export", "m.onnx", "--format", "tflite", "-o", "out").refusal
    assert "inside one that exists" in cli("export", "m.onnx", "--format", "triton", "-o", "a/b").refusal

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("trtserve.exporters.triton.write_text", full)
    assert "cannot write repo: No space" in cli("export", "m.onnx", *TRITON).refusal
    (tmp_path / "old").mkdir()
    assert "No space" in cli("export", "m.onnx", "--format", "triton", "-o", "old").refusal
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["m.onnx", "old"]


def test_a_model_takes_class_names_even_for_scores_with_spare_axes(cli, tmp_path):
    save(tmp_path / "m.onnx", POOLED)
    (tmp_path / "names.txt").write_text("red\ngreen\nblue\n")
    assert cli("export", "m.onnx", *TRITON, "--class-names", "names.txt").status == 0
    assert (tmp_path / "repo/m" / config_of("m").output[0].label_filename).read_text() == "red\ngreen\nblue\n"
    for format, output in (("onnx", "out.onnx"), ("trtexec", "out")):
        done = cli("export", "m.onnx", "--format", format, "-o", output, "--class-names", "names.txt")
        assert "--class-names would have no effect" in done.refusal


def test_8_bit_weights_are_right_in_an_onnx_runtime_with_no_settings(cli, monkeypatch):
    monkeypatch.setattr(CPU, "weight_limit", lambda: 127)
    (engine := build(resnet(), int8=True, calib=images(8))).save("m.engine")
    assert cli("export", "m.engine", *TRITON).status == 0
    graph, x = onnx.load("repo/m/1/model.onnx").graph, images(3)
    assert onnx.TensorProto.INT8 not in {each.data_type for each in graph.initializer}
    (found,) = ort.InferenceSession("repo/m/1/model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(found, run(engine, x=x)["y"], atol=1e-4)
