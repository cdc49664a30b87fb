"""The folder for a Jetson that has only trtexec. A script stands in for trtexec."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.precision.models import images, relative_error, resnet
from tests.precision.rtx import build_plan
from tests.precision.test_fp16 import LAYER_NORM
from tests.support import RELU, build, floats, model, reference, save
from trtserve.precision.calibration.cache import read_cache

TRTEXEC = f"""#!{sys.executable}
import json, os, sys
print("&&&& RUNNING TensorRT.trtexec [TensorRT v8502] # trtexec", os.environ["HELP"])
json.dump(sys.argv[1:], open("arguments.json", "w"))
"""


@pytest.fixture
def flags(tmp_path):
    """Run the exported script from another folder, and give what trtexec was asked."""
    (tmp_path / "trtexec").write_text(TRTEXEC)
    (tmp_path / "trtexec").chmod(0o755)

    def run_script(*arguments, help="--memPoolSize=poolspec"):
        variables = {"PATH": "/usr/bin:/bin", "TRTEXEC": str(tmp_path / "trtexec"), "HELP": help}
        subprocess.run(["sh", tmp_path / "out/build.sh", *arguments], env=variables, cwd="/", check=True)
        return dict(each.partition("=")[::2] for each in json.loads((tmp_path / "out/arguments.json").read_text()))

    return run_script


def test_int8_goes_as_a_float_model_with_a_cache(cli, tmp_path, flags):
    build(resnet(), int8=True, calib=images(16), max_batch=4).save("m.engine")
    out = cli("export", "m.engine", "--format", "trtexec", "-o", "out").out
    assert "build.sh, calibration.cache, model.onnx" in out
    assert "'y' will not be INT8" in out
    assert flags("--verbose") == {
        "--onnx": "model.onnx",
        "--saveEngine": "model.plan",
        "--minShapes": "x:1x3x16x16",
        "--optShapes": "x:1x3x16x16",
        "--maxShapes": "x:4x3x16x16",
        "--int8": "",
        "--calib": "calibration.cache",
        "--verbose": "",
    }
    assert (tmp_path / "out/calibration.cache").read_text().startswith("TRT-8502-EntropyCalibration2\n")
    exported, scales, x = onnx.load("out/model.onnx"), read_cache(tmp_path / "out/calibration.cache"), images(4)
    onnx.checker.check_model(exported)
    assert not any("Quantize" in node.op_type for node in exported.graph.node)
    assert relative_error(reference(exported, x=x)["y"], reference(resnet(), x=x)["y"]) < 0.02
    convolutions = [node for node in exported.graph.node if node.op_type == "Conv"]
    assert all({node.input[0], node.output[0]} <= set(scales) for node in convolutions)
    for node in convolutions[1:]:
        exported.graph.output.add(name=node.input[0])
    for name, values in reference(exported, x=x).items():
        assert name == "y" or 0.5 < 127 * scales[name] / np.abs(values).max() < 4
    assert build_plan(onnx.load("out/model.onnx"), {"x": (1, 3, 16, 16)}) == []


def test_fp16_pins_and_dla_options_with_awkward_names(cli, tmp_path, flags):
    source = onnx.ModelProto.FromString(LAYER_NORM.SerializeToString())
    source.graph.node[2].name = "a,b:*'$(touch x)"
    options = "--dla-core", 1, "--allow-gpu-fallback", "--dla-pools", "sram=512KiB", "--workspace", "1GiB", "--no-tf32"
    assert cli("export", save(tmp_path / "m.onnx", source), "--format", "trtexec", "-o", "out", *options).status == 0
    given = flags()
    assert {"--fp16", "--allowGPUFallback", "--noTF32"} <= set(given)
    assert (given["--useDLACore"], given["--memPoolSize"]) == ("1", "dlaSRAM:0.5,workspace:1024")
    assert (given["--precisionConstraints"], given["--layerOutputTypes"]) == ("obey", given["--layerPrecisions"])
    pins = dict(each.split(":") for each in given["--layerPrecisions"].split(","))
    nodes = {node.name: node.op_type for node in onnx.load("out/model.onnx").graph.node}
    assert {"Pow", "ReduceMean", "Add", "Sqrt"} <= {nodes.get(name) for name, kind in pins.items() if kind == "fp32"}
    assert pins["epsilon"] == "fp32"
    assert flags(help="--workspace=N").items() >= {"--workspace": "1024"}.items()


def test_a_pin_between_int8_layers_holds_and_a_fixed_input_is_listed_too(cli, tmp_path, flags):
    source = model(
        """(float[N,3,16,16] x, float[1,1] k) => (float[] y, float[] side) {
            a = Conv(x, w)  b = Conv(a, w)  r = Relu(b)  side = Flatten(r)
            c = Conv(r, w)  d = Conv(c, w)  y = Mul(d, k)
        }""",
        w=floats(3, 3, 1, 1),
    )
    options = "--int8", "--timing-only", "--layer-precision", "b=fp32", "--max-batch", 2
    assert cli("export", save(tmp_path / "m.onnx", source), "--format", "trtexec", "-o", "out", *options).status == 0
    given = flags()
    assert ("b:fp32" in given["--layerPrecisions"].split(","), "--fp16" in given) == (True, False)
    assert given["--maxShapes"] == "x:2x3x16x16,k:1x1"
    assert "side" not in read_cache(tmp_path / "out/calibration.cache")


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (17, "LayerNormalization<axis=1>(n, g, g)"),
        (11, "ReduceL2<axes=[-1]>(n)"),
        (13, "ReduceSumSquare<axes=[1], keepdims=0>(n)"),
    ],
)
def test_what_an_old_parser_lacks_or_leaves_unnamed_is_expanded(cli, tmp_path, flags, opset, node):
    source = model(f"(float[2,3,4] x) => (float[] y) {{ n = Neg(x)  y = {node} }}", opset=opset, g=floats(3, 4))
    options = "--layer-precision", "n=fp16,y=fp32"
    assert cli("export", save(tmp_path / "m.onnx", source), "--format", "trtexec", "-o", "out", *options).status == 0
    exported, x = onnx.load("out/model.onnx"), floats(2, 3, 4)
    assert source.graph.node[-1].op_type not in {each.op_type for each in exported.graph.node}
    np.testing.assert_allclose(reference(exported, x=x)["y"], reference(source, x=x)["y"], rtol=1e-4, atol=1e-6)
    assert {f"{each.name}:fp32" for each in exported.graph.node[1:]} <= set(flags()["--layerPrecisions"].split(","))


def test_a_name_with_a_colon_is_quoted_for_trtexec(cli, tmp_path, flags):
    source = model(RELU)
    source.graph.input[0].name = source.graph.node[0].input[0] = "in:0"
    assert cli("export", save(tmp_path / "m.onnx", source), "--format", "trtexec", "-o", "out").status == 0
    assert flags()["--maxShapes"] == "'in:0':32x4"


def test_refusals_leave_nothing_behind(cli, tmp_path):
    save(tmp_path / "m.onnx", "(float[N,L] x) => (float[N,L] y) { y = Relu(x) }")
    assert "--max-shapes x:32xL" in cli("export", "m.onnx", "--format", "trtexec", "-o", "out").refusal
    assert "new or empty folder" in cli("export", "m.onnx", "--format", "trtexec", "-o", ".").refusal
    assert (
        "no effect on --format onnx" in cli("export", "m.onnx", "--format", "onnx", "-o", "o.onnx", "--no-tf32").refusal
    )
    command = "export", "m.onnx", "--format", "trtexec", "-o", "out", "--shapes", "x:1x4"
    assert "--shape-values names 'typo'" in cli(*command, "--shape-values", "typo:1").refusal
    assert "without --dla-core" in cli(*command, "--allow-gpu-fallback").refusal
    assert "only with --allow-gpu-fallback" in cli(*command, "--dla-core", 0).refusal
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
