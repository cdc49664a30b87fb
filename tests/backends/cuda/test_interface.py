"""One set of checks, on both libraries over the host-memory libcuda and on a real GPU."""

import json

import pytest

from tests.backends.cuda.checks import CHECKS
from tests.standin.libcuda import process
from trtserve.backends.cuda.libcuda import Libcuda

each_check = pytest.mark.parametrize("name", CHECKS)


def judge(status, detail):
    if status == "skipped":
        pytest.skip(detail)
    assert status == "passed", detail


def run_checks(*options, **keywords):
    finished = process.run("-m", "tests.backends.cuda.checks", *options, **keywords)
    assert "pycuda" not in finished.stderr.lower()  # It prints what goes wrong in a destructor, and carries on.
    return json.loads(finished.stdout)


@pytest.fixture(scope="module", params=process.LIBRARIES)
def on_host_memory(request):
    return request.param, run_checks(library=request.param)


@pytest.fixture(scope="module", params=process.LIBRARIES)
def on_gpu(request):
    try:
        status = Libcuda().initialize()
    except OSError:
        pytest.skip("there is no NVIDIA driver")
    if status:
        pytest.skip(f"there is no usable GPU (CUDA error {status})")
    return run_checks("--gpu", library=request.param, real_gpu=True)


@each_check
def test_a_library_on_host_memory(on_host_memory, name):
    library, outcomes = on_host_memory
    if (library, outcomes[name]) != ("pycuda", ["skipped", "this library has no graphs"]):
        assert outcomes[name][0] == "passed", outcomes[name][1]


@pytest.mark.gpu
@each_check
def test_a_library_on_a_gpu(on_gpu, name):
    judge(*on_gpu[name])
