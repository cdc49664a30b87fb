import sys

import pytest

from trtserve.backends import nvidia
from trtserve.doctor import isolation, trtexec, worker
from trtserve.doctor.checks import Checks


@pytest.fixture(autouse=True)
def no_real_trtexec(monkeypatch, tmp_path):
    monkeypatch.setenv("TRTEXEC", str(tmp_path / "absent"))
    monkeypatch.setattr(trtexec, "_SYSTEM_COPY", str(tmp_path / "absent"))


@pytest.fixture
def in_process(monkeypatch):
    """Run steps where the stand-ins are, instead of in a child."""

    def run_steps(maker, arguments, seconds, progress=None):
        return [worker.attempt(*step) for step in worker.open_steps(maker, arguments).steps.items()]

    def installed_version(backend):
        return getattr(sys.modules.get(backend.replace("-", "_")), "__version__", None)

    monkeypatch.setattr(isolation, "run_steps", run_steps)
    monkeypatch.setattr(nvidia, "installed_version", installed_version)


@pytest.fixture
def check(machine, tmp_path):
    """Run one check of the installed stand-in, by name."""
    return lambda name: worker.attempt(name, Checks(machine.backend, 0, str(tmp_path), True).steps[name])
