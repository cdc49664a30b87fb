"""Other projects' clients and models, pinned, and installed into .cache/ on first use."""

import hashlib
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

_CACHE = Path(__file__).resolve().parents[1] / ".cache/clients"
_NODE_PACKAGES = ("@grpc/grpc-js@1.14.7", "@grpc/proto-loader@0.8.1")
_NPM_INSTALL = ("install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix")
_AXE_CORE = "axe-core@4.14.1"
_PERF_ANALYZER = "perf-analyzer==2.60.0"
_SILERO_VAD = "silero-vad==6.3"
_NEWER_GLIBC = ("sysroot_linux-64=2.39", "libstdcxx>=14")


def installed(name, program, arguments, pins):
    """The folder is the value of the last argument. It appears whole or not at all, as tests run side by side."""
    folder = _CACHE / f"{name}-{hashlib.sha256(' '.join(pins).encode()).hexdigest()[:8]}"
    if not folder.exists():
        if not shutil.which(program):
            pytest.skip(f"{name} is installed with {program}, which is absent")
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            subprocess.run([program, *arguments, Path(scratch) / name, *pins], check=True, timeout=600)
            with suppress(OSError):  # Another process was quicker.
                (Path(scratch) / name).rename(folder)
    return folder


def wheels(name, pins, *options):
    arguments = ["pip", "install", "--quiet", "--no-deps", "--python", sys.executable, *options, "--target"]
    return installed(name, "uv", arguments, pins)


def node_modules():
    if not shutil.which("node"):
        pytest.skip("node is not installed")
    return installed("grpc-js", "npm", _NPM_INSTALL, _NODE_PACKAGES) / "node_modules"


def axe_core():
    """The script that checks a page's accessibility."""
    return installed("axe-core", "npm", _NPM_INSTALL, [_AXE_CORE]) / "node_modules/axe-core/axe.min.js"


def silero_vad():
    """The folder of the wheel in which its makers publish this streaming model."""
    return wheels("silero-vad", [_SILERO_VAD])


# These flags end a run of perf_analyzer after three short windows. Its --request-count can wait forever: it drops the
# records of the requests that finish before it starts to measure, and then never reaches the count.
BRIEFLY = "--measurement-interval 200 --stability-percentage 999 --max-trials 100"


def perf_analyzer():
    """The command that starts it. It needs glibc 2.38, so an older system gets a private copy."""
    if (sys.platform, platform.machine(), platform.libc_ver()[0]) != ("linux", "x86_64", "glibc"):
        pytest.skip("perf_analyzer is installed only on x86-64 Linux with glibc")
    # Without the platform, an older system gets an empty placeholder release.
    folder = wheels("perf-analyzer", [_PERF_ANALYZER], "--python-platform", "x86_64-manylinux_2_38")
    binary = folder / "perf_analyzer/bin/perf_analyzer"
    if tuple(map(int, platform.libc_ver()[1].split(".")[:2])) >= (2, 38):
        return [binary]
    glibc = installed("glibc", "micromamba", ["create", "-qy", "-c", "conda-forge", "--prefix"], _NEWER_GLIBC)
    libc = glibc / "x86_64-conda-linux-gnu/sysroot/lib64"
    search = f"{libc}:{glibc}/lib:/usr/lib/x86_64-linux-gnu:/usr/lib64"
    return [libc / "ld-linux-x86-64.so.2", "--library-path", search, binary]
