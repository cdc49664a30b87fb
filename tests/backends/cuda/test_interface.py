"""One set of checks, on both libraries over the host-memory libcuda, on the Python stand-in, and on a real GPU."""

import json

import pytest

from tests.backends.cuda.checks import CHECKS, outcome
from tests.standin.cuda import T4, Gpu, StandInDriver
from tests.standin.libcuda import process
from trtserve.backends.cuda.libcuda import Libcuda
from trtserve.core.errors import DeviceLostError

each_check = pytest.mark.parametrize("name", CHECKS)


class PythonRig:
    simulated = True
    close_may_raise = (DeviceLostError,)  # Stricter than the libraries, which stay quiet.

    def __init__(self):
        self.driver = StandInDriver((T4, Gpu(1, "Orin", (8, 7), 32 << 30, integrated=True)))

    def current_gpu(self):
        return self.driver.stack()[-1].gpu.index if self.driver.stack() else None

    def spoil_capture(self, device, stream):
        stream.capture_failed = True

    def set_fault(self, gpu, status):
        self.driver.device(gpu).fault = status

    def finish(self):
        self.driver.live -= {each for each in self.driver.live if each.device.fault}
        self.driver.check_clean()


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


@each_check
def test_the_python_stand_in(name):
    judge(*outcome(name, PythonRig()))


@pytest.mark.gpu
@each_check
def test_a_library_on_a_gpu(on_gpu, name):
    judge(*on_gpu[name])
