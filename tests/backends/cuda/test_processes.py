"""What shows only over a whole process: its first use of a GPU, its other users of CUDA, and its exit."""

import textwrap

import pytest

from tests.standin.libcuda import process

each_library = pytest.mark.parametrize("library", process.LIBRARIES)
OPENING = """
from tests.standin.libcuda.control import Control
from trtserve.backends.cuda.interface import Gpu
from trtserve.backends.cuda.loader import load_driver
driver, control = load_driver(), Control()
"""


def run(library, program, **keywords):
    return process.run("-c", OPENING + textwrap.dedent(program), library=library, **keywords)


@each_library
def test_gpus_are_described_without_a_context_and_opened_once(library):
    program = """
        assert driver.cuda_version == (13, 2)
        assert driver.gpus == (
            Gpu(0, "Stand-in T4", (7, 5), 1 << 30, False), Gpu(1, "Stand-in Orin", (8, 7), 1 << 30, True)
        )
        driver.device(1), driver.device(1)
        assert (control.retained(0), control.retained(1)) == (0, 1)
    """
    run(library, program, env={"STANDIN_CUDA_VERSION": "13020"})


@each_library
def test_a_process_ends_quietly_while_a_daemon_thread_holds_a_gpu(library):
    program = """
        import textwrap, threading, time
        class Straggler:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)  # The thread wakes during finalization, and Python ends it there.
        def work():
            with (device := driver.device(0)):
                kept = device.allocate(1), device.create_stream()
                entered.set()
                while True:
                    time.sleep(0.001)
        entered = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        entered.wait()
        with driver.device(0):
            forgotten = driver.device(0).allocate_pinned(1)
        textwrap.straggler = Straggler()  # Not in this module, whose globals the thread keeps alive.
    """
    finished = run(library, program, check=False)
    assert finished.returncode == 0
    assert sorted(process.problems(finished.stderr)) == ["leak: memory", "leak: pinned memory", "leak: stream"]
    assert len(finished.stderr.splitlines()) == 3


def test_a_program_keeps_its_own_pycuda_context():
    program = """
        import ctypes, pycuda.driver as cu
        device = driver.device(0)
        theirs = cu.Device(1).retain_primary_context()
        theirs.push()
        with device:
            device.allocate(1).close()
            assert control.current_gpu() == 0
        assert control.current_gpu() == 1
        cu.mem_alloc(1).free()
        theirs.pop()
        assert control.current_gpu() is None
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(theirs))  # Its destructor would leave it pushed.
    """
    run("pycuda", program)


def test_a_graph_that_does_not_fit_is_a_failed_capture():
    program = """
        with (device := driver.device(0)):
            stream = device.create_stream()
            control.occupy(0, device.free_bytes())
            stream.begin_capture()
            assert stream.end_capture() is None
            stream.close()
    """
    run("cuda-bindings", program)
