"""Steps for a child process that goes wrong."""

import atexit
import logging
import os
import resource
import signal
import threading

import pytest


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.getLogger("trtserve.tensorrt").debug("its last words")
    os.kill(os.getpid(), signal.SIGSEGV)


class StepSuite:
    def __init__(self, names):
        if not names:
            raise RuntimeError("nothing to do")
        known = {
            "pid": os.getpid,
            "noise": lambda: os.write(1, b"native output with no end of line"),
            "crash": crash,
            "hang": threading.Event().wait,
            "raise": lambda: 1 / 0,
            "crash at exit": lambda: bool(atexit.register(crash)),
        }
        self.steps = {name: known[name.rstrip("0123456789")] for name in names}

    def needs_restart(self):
        return False


def checks_that_die(**arguments):
    """On a stand-in, one check crashes and the next loses the GPU."""
    from tests.standin.cuda import ILLEGAL_ADDRESS
    from tests.standin.machine import Machine
    from trtserve.doctor.checks.suite import CheckSuite

    machine, checks = Machine(pytest.MonkeyPatch()).install("10.13"), CheckSuite(**arguments)
    steps = checks.steps

    def lose_the_gpu():
        machine.cuda.device(0).fault = ILLEGAL_ADDRESS
        return steps["int64"]()

    checks.steps = {"FP32": crash, "int64": lose_the_gpu, "element types": steps["element types"]}
    return checks
