"""What `doctor` says of sound machines and of broken ones."""

import json
import sys
from functools import partial

import pytest

from tests.standin.cuda import ORIN
from tests.standin.libcuda import process
from tests.support import put_files
from trtserve.backends import nvidia, system_tensorrt
from trtserve.backends.cuda import loader
from trtserve.core.errors import UnavailableError
from trtserve.doctor import system_info

RELEASED = {"trtserve", "python", "platform", "backends", "gpus", "jetpack", "dla_cores", "tensorrt", "tensorrt_rtx"}


@pytest.mark.parametrize(("version", "usable"), [("10.3", 2), ("10.13", 0)])
def test_an_orin(cli, machine, in_process, monkeypatch, tmp_path, version, usable):
    machine.install(version, [ORIN], dla_cores=2)
    monkeypatch.setattr(nvidia, "dla_cores", lambda: 2)
    monkeypatch.setattr(system_info, "_ROOT", tmp_path)
    files = {
        "proc/device-tree/model": "NVIDIA Jetson AGX Orin\0",
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for aarch64  540.4.0  Release",
        "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet",
        "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >\n",
    }
    put_files(tmp_path, files)
    found, printed = cli("doctor", "--json").json, cli("doctor").out
    assert found.keys() > RELEASED
    assert (found["gpus"], found["dla_cores"], found["usable_dla_cores"]) == (["Orin"], 2, usable)
    assert (found["cuda_library"], found["auto"]["backend"], found["fixes"]) == ("stand-in", "tensorrt", [])
    assert "Orin, compute capability 8.7, 32 GiB, integrated" in printed
    for words in ("AGX Orin\n", "540.4.0 for CUDA 12.6", "2 (MODE_30W)", f"2 in the hardware, {usable} usable"):
        assert words in printed
    assert "auto picks tensorrt, because this machine has TensorRT" in printed


def test_a_hidden_tensorrt_ends_the_output_with_its_fix(cli, machine, in_process, monkeypatch, tmp_path):
    machine.install(gpus=[ORIN])
    package = f"usr/lib/python3.{sys.version_info[1]}/dist-packages/tensorrt"
    put_files(tmp_path, {f"{package}/tensorrt.so": "", f"{package}/__init__.py": '__version__ = "10.3.0"'})
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(system_tensorrt, "hidden_tensorrt", partial(system_tensorrt.hidden_tensorrt, tmp_path))
    before, _, fix = cli("doctor").out.partition("\nTo fix\n")
    assert "auto picks cpu" in before and "ln -sf" not in before
    assert fix.startswith("the system has TensorRT 10.3.0") and f"\n  ln -sf {tmp_path / package} " in fix


def test_a_missing_cuda_binding_has_its_fix(cli, machine, in_process, monkeypatch):
    def refuse():
        raise UnavailableError("cuda-bindings is not installed: run `pip install cuda-bindings`")

    machine.install()
    monkeypatch.setattr(loader, "load_driver", refuse)
    assert cli("doctor").out.endswith("To fix\ncuda-bindings is not installed: run `pip install cuda-bindings`\n")


@pytest.mark.slow
@pytest.mark.parametrize("binding", [True, False])
def test_the_driver_describes_a_gpu_with_or_without_a_binding(tmp_path, binding):
    put_files(tmp_path, {} if binding else {"cuda/__init__.py": "", "pycuda/__init__.py": "raise ImportError"})
    command = "-m", "trtserve", "doctor", "--json"
    found = json.loads(process.run(*command, library="cuda-bindings", cwd=tmp_path).stdout)
    assert found["devices"] and all(gpu["memory_bytes"] and gpu["compute_capability"] for gpu in found["devices"])
    assert found["driver_cuda"] and bool(found["cuda_library"]) == binding
    assert any("pip install 'cuda-bindings==" in fix for fix in found["fixes"]) != binding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "source", "words"),
    [
        ("onnxruntime", "import os; os.kill(os.getpid(), 9)", "ONNX Runtime crashes as it starts (SIGKILL)"),
        ("numpy", "raise RuntimeError('damaged')", "numpy does not load (RuntimeError: damaged)"),
        ("tensorrt", "import os; os._exit(3)", "the tensorrt backend does not load (the process ended with status 3)"),
    ],
)
def test_a_broken_library_is_named(tmp_path, module, source, words):
    put_files(tmp_path, {f"{module}/__init__.py": source})
    printed = process.run("-m", "trtserve", "doctor", library="cuda-bindings", cwd=tmp_path).stdout
    assert words in printed.partition("\nTo fix\n")[2]
