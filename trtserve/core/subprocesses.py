"""Run a function of this package in a child process, and exchange messages with it.

`multiprocessing` does not fit: it imports the user's main script again, and its children can outlive a killed parent.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from trtserve.core.exiting import exit_now
from trtserve.core.option_names import as_keyword, current_spelling

_FIRST_LINE = b"trtserve channel\n"  # A startup hook, such as sitecustomize, may print to the pipe before this.
_KILL_SECONDS = 5


class Channel:
    """Pickled messages over a pair of pipes. At most one thread may send at a time, and one may receive."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], on_end: Callable[[], object] = lambda: None) -> None:
        self._outgoing, self._received = outgoing, queue.SimpleQueue[bytes]()
        self.on_end = on_end  # Called when the other process has ended.
        outgoing.write(b"\n" + _FIRST_LINE)
        threading.Thread(target=self._read, args=(incoming,), name="trtserve-channel", daemon=True).start()

    def send(self, message: object) -> None:
        """Send a message, or drop it if the other process has ended, which `receive` reports."""
        content = pickle.dumps(message)
        with suppress(OSError, ValueError):
            self._outgoing.writelines((len(content).to_bytes(8, "big"), content))
            self._outgoing.flush()

    def receive(self, timeout: float | None = None) -> Any:
        """Return the next message. Raise EOFError if the other process has ended, or TimeoutError."""
        try:
            content = self._received.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        if not content:
            self._received.put(b"")  # For the next call.
            raise EOFError
        return pickle.loads(content)

    def _read(self, incoming: IO[bytes]) -> None:
        with suppress(OSError), incoming:
            while incoming.readline() not in (_FIRST_LINE, b""):
                pass
            while (size := int.from_bytes(incoming.read(8), "big")) and len(content := incoming.read(size)) == size:
                self._received.put(content)
                del content  # It may be large, and the next message may be long in coming.
        self.on_end()
        self._received.put(b"")


class ChildProcess(Channel):
    """Runs `function(channel, *arguments)` in a new interpreter, which exits if this process ends.

    Whatever the child prints goes to standard error, or with `capture` to `output`. Other keywords are for `Popen`.
    """

    def __init__(self, function: Callable[..., None], *arguments: object, capture: bool = False, **popen: Any) -> None:
        self._output = tempfile.TemporaryFile() if capture else None  # noqa: SIM115
        command = [*python_command(__name__, "_run_child"), function.__module__]  # The last word is only for `ps`.
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._output, **popen)
        assert self.process.stdout and self.process.stdin
        super().__init__(self.process.stdout, self.process.stdin)
        self.send((function, arguments))

    def describe_exit(self) -> str:
        """Wait for the child to end, and return how it did, as in "was killed by SIGSEGV"."""
        return describe_status(self.process.wait())

    def output(self) -> str:
        """Return what the child printed. Call it only after the child has ended or hung."""
        assert self._output is not None
        self._output.seek(0)
        return self._output.read().decode(errors="replace").replace("\r\n", "\n")

    def close(self) -> None:
        """Kill the child if it is still running."""
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the GPU driver cannot be killed.
            self.process.wait(_KILL_SECONDS)
        for file in filter(None, (self._outgoing, self._output)):
            with suppress(OSError):
                file.close()


def describe_status(status: int) -> str:
    """How a process ended, given its `returncode`."""
    if status >= 0:
        return f"ended with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"was killed by {name}" + (", which often means that memory ran out" if name == "SIGKILL" else "")


@contextmanager
def group_tied_to_this_process(group: int) -> Iterator[None]:
    """Have Linux kill a process group if this process ends, even by SIGKILL, which no handler could catch."""
    import fcntl

    with ExitStack() as ends:
        with suppress(OSError):  # No file descriptor is left, or the group has ended.
            pipe = os.pipe()
            for end in pipe:
                ends.callback(os.close, end)
            for end in pipe:  # Whichever end closes first, the other then sends its signal.
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield


def _run_child() -> None:
    """Move the pipes off standard input and output, where a library could corrupt them, and run the function."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    channel = Channel(incoming, outgoing, on_end=lambda: exit_now(1))
    function, arguments = channel.receive()
    function(channel, *arguments)


def python_command(module: str, function: str) -> list[str]:
    """Return a command that calls a function with this process's option spelling and `sys.path`, less the cwd."""
    search = [str(Path(entry).absolute()) for entry in sys.path if entry]
    search.append(str(Path(__file__).resolve().parents[2]))
    statements = ["import sys", f"sys.path[:] = {search!a}"]
    if current_spelling() is not as_keyword:
        statements += ["from trtserve.core import option_names", "option_names.set_spelling(option_names.as_flag)"]
    statements += [f"from {module} import {function}", f"{function}()"]
    return [sys.executable, "-c", "; ".join(statements)]
