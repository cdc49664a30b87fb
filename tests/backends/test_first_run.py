"""A machine whose ONNX Runtime aborts on import, or whose driver is older than the packages' CUDA."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.precision.models import images, resnet
from tests.precision.rtx import require_rtx
from tests.support import reference, save, wait_until
from trtserve import Client
from trtserve.backends import nvidia
from trtserve.backends.cpu import library

ROOT = Path(__file__).resolve().parents[2]
ABORT = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
# The stand-in for TensorRT computes with ONNX Runtime, so it gets the real one, which the product then cannot find.
WITH_A_GPU = """
import sys, pytest
aborting = sys.path.pop(sys.path.index(sys.argv.pop(1)))
from tests.standin.machine import Machine
Machine(pytest.MonkeyPatch()).install("10.3")
for name in [name for name in sys.modules if name.startswith("onnxruntime")]:
    del sys.modules[name]
sys.path.insert(0, aborting)
from trtserve.cli.main import main
main()
"""


@pytest.fixture
def aborting(tmp_path):
    """Run the command line in a process where importing ONNX Runtime ends it."""
    (package := tmp_path / "aborting/onnxruntime").mkdir(parents=True)
    (package / "__init__.py").write_text(ABORT)
    save(tmp_path / "m.onnx", resnet())
    np.save(tmp_path / "x.npy", images(2))

    def invoke(*arguments, gpu=False, log=None):
        start = ("-c", WITH_A_GPU, str(package.parent)) if gpu else ("-m", "trtserve")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), str(ROOT)])}
        command = [sys.executable, *start, *arguments]
        if log is not None:
            return subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=log)
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

    return invoke


@pytest.mark.slow
def test_real_tensorrt_rtx_builds_in_fp16(aborting):
    require_rtx()
    built = aborting("build", "m.onnx", "-o", "m.engine", "--backend", "tensorrt-rtx", "--fp16", "--json")
    assert (built.returncode, json.loads(built.stdout)["precision"]) == (0, "fp16"), built.stderr
    for command in (
        ("inspect", "m.engine"),
        ("export", "m.engine", "--format", "onnx", "-o", "typed.onnx"),
        ("export", "m.engine", "--format", "triton", "-o", "repository"),
        ("analyze", "m.onnx", "--fp16"),
    ):
        assert (finished := aborting(*command)).returncode == 0, finished.stderr


@pytest.mark.slow
def test_a_gpu_builds_runs_and_says_which_check_it_skipped(aborting, tmp_path):
    built = aborting("build", "m.onnx", "-o", "m.engine", "--fp16", gpu=True)
    assert (built.returncode, "not checked against the CPU, because ONNX Runtime crashes" in built.stderr) == (0, True)
    for command in (
        ("run", "m.engine", "--input", "x.npy", "--output", "y.npz"),
        ("profile", "m.engine"),
        ("bench", "m.engine", "--duration", "0.1"),
        ("exec", "--onnx=m.onnx", "--fp16", "--duration=0", "--warmUp=0"),
    ):
        assert (finished := aborting(*command, gpu=True)).returncode == 0, finished.stderr
    np.testing.assert_allclose(y := np.load(tmp_path / "y.npz")["y"], reference(resnet(), x=images(2))["y"], atol=0.05)
    log = tmp_path / "log"
    with log.open("w") as stream, aborting("serve", "m.engine", "--grpc-port", "0", gpu=True, log=stream) as server:
        try:
            wait_until(lambda: "serving gRPC on" in log.read_text() or server.poll() is not None)
            with Client(re.search(r"serving gRPC on ([\d.]+:\d+)", log.read_text())[1]) as client:
                np.testing.assert_array_equal(client.infer("m", {"x": images(2)})["y"], y)
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "command"),
    [
        (False, ("build", "m.onnx", "-o", "m.engine")),
        (False, ("run", str(ROOT / "tests/enginefile/golden/v1.engine"))),
        (False, ("export", "m.onnx", "--format", "triton", "-o", "repository")),
        (True, ("build", "m.onnx", "-o", "m.engine", "--int8", "--calib", "x.npy")),
    ],
)
def test_what_needs_it_gives_one_message_with_the_remedy(aborting, gpu, command):
    failed = aborting(*command, gpu=gpu)
    assert (failed.returncode, failed.stderr.count("error: "), "Traceback" in failed.stderr) == (2, 1, False)
    assert all(words in failed.stderr for words in ("SIGABRT", "nvpmodel", "another machine"))


@pytest.mark.slow
def test_doctor_gives_that_remedy(aborting):
    (fix,) = json.loads(aborting("doctor", "--json").stdout)["fixes"]
    assert ("nvpmodel" in fix, "reinstall" in fix) == (True, False)


def test_a_trial_is_repeated_when_cores_go_offline(monkeypatch, tmp_path):
    (package := tmp_path / "onnxruntime").mkdir()
    cores = f"open({str(tmp_path / 'online')!r}).read()"
    (package / "__init__.py").write_text(f"if {cores} != '0-11':\n    {ABORT}\nInferenceSession = lambda *a, **k: 0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.setattr(library, "_CORES", tmp_path)
    (tmp_path / "present").write_text("0-11")
    (tmp_path / "online").write_text("0-11")
    assert library._trial.__wrapped__() is None
    with monkeypatch.context() as patch:
        patch.setattr(library, "subprocess", None)
        assert library._trial.__wrapped__() is None
    (tmp_path / "online").write_text("0-7")
    assert "Only cores 0-7 of 0-11 are online" in library._trial.__wrapped__()


@pytest.mark.parametrize(
    ("version", "module", "extra"), [("10.13", "tensorrt", "tensorrt"), ("rtx", "tensorrt_rtx", "rtx")]
)
def test_a_build_for_a_newer_cuda_than_the_drivers_is_named(
    machine, cli, monkeypatch, tmp_path, version, module, extra
):
    trt = machine.install(version).trt
    monkeypatch.setattr(trt, "__file__", str(tmp_path / module / "__init__.py"), raising=False)
    (metadata := tmp_path / f"{module}_cu13_bindings-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {module}_cu13_bindings\nVersion: 1.0\n")
    monkeypatch.setattr(nvidia, "driver_cuda_version", lambda: (13, 0))
    assert cli("build", save(tmp_path / "m.onnx", resnet()), "-o", "m.engine", "--json").json["backend"] != "cpu"
    monkeypatch.setattr(nvidia, "driver_cuda_version", lambda: (12, 8))
    refusal = cli("run", "m.engine").refusal
    assert all(words in refusal for words in ("for CUDA 13", "CUDA 12.8", f"'.[{extra}-cu12]'")), refusal
    monkeypatch.setitem(sys.modules, module, None)
    assert f"'.[{extra}-cu12]'" in cli("build", "m.onnx", "-o", "m.engine", "--backend", machine.backend).refusal
