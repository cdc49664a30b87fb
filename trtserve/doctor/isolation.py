"""Run steps in a child process. If a step crashes or hangs, a new child continues with the next step."""

import json
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtserve.core.progress import Progress
from trtserve.doctor.steps import LOG_LINES, StepResult
from trtserve.doctor.worker import MARK

START, EXIT = "start of the process", "end of the process"  # These appear as results only if they fail.
# Give the child our `sys.path`, so that files in the working directory cannot shadow a module.
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from trtserve.doctor.worker import main; main()"
_CRASH_REPORT, _LONG_LIST = "Fatal Python error", "Extension modules:"
_CRASH_LINES = 10


def run_steps(
    factory: str, arguments: dict[str, Any], seconds: float, progress: Progress | None = None
) -> Iterator[StepResult]:
    """Yield the result of each step. `factory` names a `StepSuite` as "module:class". `seconds` limits each step."""
    done = 0
    while True:
        with tempfile.TemporaryDirectory(prefix="trtserve-") as folder:
            child = _ChildProcess({"factory": factory, "arguments": arguments, "first": done}, Path(folder), seconds)
            try:
                if (names := child.receive()) is None:
                    yield child.crash_result(START)
                    return
                for name in names[done:]:
                    if progress is not None:
                        progress(name, done, len(names))
                    message, done = child.receive(), done + 1
                    if message is None:
                        yield child.crash_result(name)
                        break
                    yield StepResult(**message["result"] | {"log": tuple(message["result"]["log"])})
                    if message["restart"]:
                        break
                else:
                    child.receive()
                    if child.wait() != 0:  # Native objects that are freed in the wrong order crash only at exit.
                        yield child.crash_result(EXIT)
            finally:
                child.stop()
        if done >= len(names):
            return


class _ChildProcess:
    def __init__(self, request: dict[str, Any], folder: Path, seconds: float) -> None:
        self._printed, self._seconds, self._hung = folder / "printed", seconds, False
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        (folder / "request").write_text(json.dumps(request))
        with (folder / "request").open() as given, self._printed.open("wb") as printed:
            command = [sys.executable, "-c", _BOOT, *map(str, sys.path)]
            self._process = subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=printed)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith(MARK.encode()) and line.endswith(b"\n"):
                    self._messages.put(json.loads(line[len(MARK) :]))
        self._messages.put(None)

    def receive(self) -> Any:
        """Return the next message, or None if the child has exited or timed out."""
        try:
            return self._messages.get(timeout=self._seconds)
        except queue.Empty:
            self._hung = True
            return None

    def wait(self) -> int | None:
        """Return the exit status, or None if the child hangs."""
        with suppress(subprocess.TimeoutExpired):
            return None if self._hung else self._process.wait(self._seconds)
        return None

    def stop(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver cannot be killed.
            self._process.wait(5)

    def crash_result(self, name: str) -> StepResult:
        if (status := self.wait()) is None:
            error = f"it had not finished after {self._seconds:g} s, and was stopped"
        elif status >= 0:
            error = f"the process ended with status {status}"
        else:
            signal_name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
            hint = ", which often means that memory ran out" if signal_name == "SIGKILL" else ""
            error = f"the process was killed by {signal_name}{hint}"
        logged, mark, stack = self._printed.read_text(errors="replace").partition(_CRASH_REPORT)
        stack_lines = _lines(mark + stack.partition(_LONG_LIST)[0])
        return StepResult(name, error=error, log=(*_lines(logged)[-LOG_LINES:], *stack_lines[:_CRASH_LINES]))


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]
