"""Print log lines in trtexec's format, which scripts parse."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trtserve.backends.nvidia import release_number
from trtserve.core.text import printable


class TrtexecLog(logging.Handler):
    def __init__(self, words: Sequence[str]) -> None:
        super().__init__()
        self._command = printable(" ".join(["trtserve", "exec", *words]))
        self._release = "[TensorRT v0]"
        self._warned: set[str] = set()

    def set_backend(self, backend: str, versions: dict[str, str]) -> None:
        """Set the version in the status lines. Scripts expect a TensorRT version, so other backends report 0."""
        if backend in versions:
            self._release = f"[TensorRT v{release_number(versions[backend])}]"
        else:
            self._release = f"[TensorRT v0] [{backend} backend]"

    def status(self, word: str) -> None:
        print(f"&&&& {word} TensorRT.trtexec {self._release} # {self._command}", flush=True)

    def info(self, *lines: str) -> None:
        self._write("I", lines)

    def warn(self, *lines: str) -> None:
        self._write("W", [line for line in lines if line not in self._warned])
        self._warned.update(lines)

    def error(self, message: str) -> None:
        self._write("E", message.split("\n"))

    def emit(self, record: logging.LogRecord) -> None:
        origin = "[TRT] " if record.name.endswith("tensorrt") else ""
        self._write("V" if record.levelno < logging.WARNING else "W", [origin + record.getMessage()])

    @contextmanager
    def capturing_library_logs(self, *, verbose: bool) -> Iterator[None]:
        logger = logging.getLogger("trtserve")
        level = logger.level
        logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)

    def _write(self, severity: str, lines: Sequence[str]) -> None:
        stream, prefix = sys.stderr if severity in "WE" else sys.stdout, time.strftime("[%m/%d/%Y-%H:%M:%S]")
        stream.write("".join(f"{prefix} [{severity}] {printable(line)}\n" for line in lines))
        stream.flush()
