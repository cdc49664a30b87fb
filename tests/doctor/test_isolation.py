"""Whatever a step does to its process, the other steps still report."""

import sys

import pytest

from trtserve.doctor.isolation import EXIT, START, run_steps


def run(*names, seconds=60, progress=None):
    endings = run_steps("tests.doctor.faulty:Steps", {"names": names}, seconds, progress)
    return {ending.name: ending for ending in endings}


def test_a_crash_costs_one_step_and_keeps_the_log():
    shown = []
    endings = run("pid1", "noise", "raise", "pid2", "crash", "pid3", progress=lambda *step: shown.append(step))
    assert [name for name, ending in endings.items() if ending.error] == ["raise", "crash"]
    assert endings["pid1"].value == endings["pid2"].value != endings["pid3"].value
    assert endings["raise"].error.startswith("ZeroDivisionError")
    assert "faulty.py" in endings["raise"].log[-1]
    assert endings["crash"].error == "the process was killed by SIGSEGV"
    assert any("its last words" in line for line in endings["crash"].log)
    assert any("in crash" in line for line in endings["crash"].log)
    assert shown == [(name, done, 6) for done, name in enumerate(endings)]


def test_a_crash_at_exit_is_reported():
    assert "SIGSEGV" in run("crash at exit")[EXIT].error


def test_a_child_that_cannot_start_is_not_started_again():
    (ending,) = run().values()
    assert (ending.name, ending.log[-1]) == (START, "RuntimeError: nothing to do")


def test_the_working_folder_cannot_shadow_a_module(tmp_path, monkeypatch):
    (tmp_path / "pkgutil.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [each for each in sys.path if each])
    assert run("pid")["pid"].error is None


@pytest.mark.slow
def test_a_step_that_hangs_is_stopped():
    endings = run("hang", "pid", seconds=10)
    assert (endings["hang"].error, endings["pid"].error) == ("it had not finished after 10 s, and was stopped", None)
