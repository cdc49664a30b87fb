"""Whatever a step does to its process, the other steps still report."""

import sys

import pytest

from trtserve.doctor.isolation import EXIT, START, run_steps


def run(*names, seconds=60, progress=None):
    results = run_steps("tests.doctor.faulty:StepSuite", {"names": names}, seconds, progress)
    return {result.name: result for result in results}


def test_a_crash_costs_one_step_and_keeps_the_log():
    shown = []
    results = run("pid1", "noise", "raise", "pid2", "crash", "pid3", progress=lambda *step: shown.append(step))
    assert [name for name, result in results.items() if result.error] == ["raise", "crash"]
    assert results["pid1"].value == results["pid2"].value != results["pid3"].value
    assert results["raise"].error.startswith("ZeroDivisionError")
    assert "faulty.py" in results["raise"].log[-1]
    assert results["crash"].error == "the process was killed by SIGSEGV"
    assert any("its last words" in line for line in results["crash"].log)
    assert any("in crash" in line for line in results["crash"].log)
    assert shown == [(name, done, 6) for done, name in enumerate(results)]


def test_a_crash_at_exit_is_reported():
    assert "SIGSEGV" in run("crash at exit")[EXIT].error


def test_a_child_that_cannot_start_is_not_started_again():
    (result,) = run().values()
    assert (result.name, result.log[-1]) == (START, "RuntimeError: nothing to do")


def test_the_working_folder_cannot_shadow_a_module(tmp_path, monkeypatch):
    (tmp_path / "pkgutil.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [each for each in sys.path if each])
    assert run("pid")["pid"].error is None


@pytest.mark.slow
def test_a_step_that_hangs_is_stopped():
    results = run("hang", "pid", seconds=10)
    assert (results["hang"].error, results["pid"].error) == ("it had not finished after 10 s, and was stopped", None)
