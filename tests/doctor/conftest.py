import sys

import pytest

from trtserve.backends import nvidia
from trtserve.doctor import isolation, worker
from trtserve.doctor.checks import trtexec
from trtserve.doctor.checks.suite import CheckSuite


@pytest.fixture(autouse=True)
def no_real_trtexec(monkeypatch, tmp_path):
    monkeypatch.setenv("TRTEXEC", str(tmp_path / "absent"))
    monkeypatch.setattr(trtexec, "_SYSTEM_COPY", str(tmp_path / "absent"))


@pytest.fixture
def in_process(monkeypatch):
    """Run steps where the stand-ins are, instead of in a child."""

    def run_steps(factory, arguments, seconds, progress=None):
        return [worker.run_step(*step) for step in worker.create_suite(factory, arguments).steps.items()]

    def installed_version(backend):
        return getattr(sys.modules.get(backend.replace("-", "_")), "__version__", None)

    monkeypatch.setattr(isolation, "run_steps", run_steps)
    monkeypatch.setattr(nvidia, "installed_version", installed_version)


@pytest.fixture
def check(machine, tmp_path):
    """Run one check of the installed stand-in, by name."""
    return lambda name: worker.run_step(name, CheckSuite(machine.backend, 0, str(tmp_path), True).steps[name])
