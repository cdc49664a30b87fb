"""Run steps in a child process. If a step crashes or hangs, a new child continues with the next step."""

import subprocess
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from trtserve.core.progress import Progress
from trtserve.core.subprocesses import ChildProcess
from trtserve.doctor.steps import LOG_LINES, StepResult
from trtserve.doctor.worker import run_suite

START, EXIT = "start of the process", "end of the process"  # These appear as results only if they fail.
_CRASH_REPORT, _MODULE_LIST = "Fatal Python error", "Extension modules:"  # The parts of faulthandler's output.
_CRASH_LINES = 10


def run_steps(
    factory: str, arguments: dict[str, Any], seconds: float, progress: Progress | None = None
) -> Iterator[StepResult]:
    """Yield the result of each step. `factory` names a `StepSuite` as "module:class". `seconds` limits each step."""
    done, names = 0, list[str]()
    while True:
        with closing(ChildProcess(run_suite, factory, arguments, done, capture=True)) as child:
            name = START
            try:
                names = child.receive(seconds)
                for name in names[done:]:
                    if progress is not None:
                        progress(name, done, len(names))
                    done += 1
                    result, needs_restart = child.receive(seconds)
                    yield result
                    if needs_restart:
                        break
                else:  # Native objects that are freed in the wrong order crash only at exit.
                    name = EXIT
                    if child.process.wait(seconds) != 0:
                        yield _crash_result(name, child, seconds, has_hung=False)
            except (EOFError, TimeoutError, subprocess.TimeoutExpired) as error:
                yield _crash_result(name, child, seconds, has_hung=not isinstance(error, EOFError))
        if name == START or done >= len(names):
            return


def _crash_result(name: str, child: ChildProcess, seconds: float, *, has_hung: bool) -> StepResult:
    try:
        child.process.wait(0 if has_hung else seconds)  # Its channel may close well before it exits.
        error = f"the process {child.describe_exit()}"
    except subprocess.TimeoutExpired:
        error = f"it had not finished after {seconds:g} s, and was stopped"
    logged, mark, stack = child.output().partition(_CRASH_REPORT)
    stack_lines = _lines(mark + stack.partition(_MODULE_LIST)[0])
    return StepResult(name, error=error, log=(*_lines(logged)[-LOG_LINES:], *stack_lines[:_CRASH_LINES]))


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]
