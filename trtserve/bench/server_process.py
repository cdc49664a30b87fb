"""A server in another process, on loopback, for as long as a benchmark needs it."""

import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trtserve.core.errors import UnavailableError
from trtserve.core.subprocesses import python_command

_POLL_SECONDS, _STOP_SECONDS = 0.02, 10


@contextmanager
def trial_server(arguments: Sequence[str]) -> Iterator[str]:
    """`trtserve serve` with these arguments. Yields its address."""
    command = [*python_command("trtserve.cli.main", "main"), "serve", *arguments]
    with tempfile.TemporaryDirectory(prefix="trtserve-") as folder:
        log = Path(folder) / "log"
        with log.open("wb") as stream:
            process = subprocess.Popen([*command, "--grpc-port", "0", "--no-http", "--no-metrics"], stderr=stream)
        try:
            while not (found := re.search(r"ready: serving gRPC on (\S+)\n", log.read_text(errors="replace"))):
                if process.poll() is not None:
                    raise UnavailableError(f"`trtserve serve` failed: {log.read_text(errors='replace')[-1000:]}")
                time.sleep(_POLL_SECONDS)
            yield found[1]
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
