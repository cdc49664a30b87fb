"""Progress callbacks, and the notes and warnings of a build."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

Progress = Callable[[str, int, int], None]  # Takes the step's name, the count done, and the total (0 if unknown).
BUILDER_THREAD = "trtserve-builder"  # The name of the thread that TensorRT builds in.
READER_THREAD = "trtserve-video-reader"  # The name of the threads that read video.
_Item = TypeVar("_Item")


@dataclass
class BuildLog:
    """Collects the notes and warnings of a build or a validation, without duplicates, and reports its progress."""

    progress: Progress | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def report(self, step: str, done: int, total: int) -> None:
        if self.progress is not None:
            self.progress(step, done, total)

    def track(self, step: str, items: Iterable[_Item], total: int) -> Iterator[_Item]:
        self.report(step, 0, total)
        for done, item in enumerate(items, 1):
            yield item
            self.report(step, done, total)


@contextmanager
def collecting_warnings(log: BuildLog) -> Iterator[None]:
    """Add the warnings that are only logged, such as TensorRT's, to `log`."""
    logger, handler = logging.getLogger("trtserve"), _WarningCollector(log)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _WarningCollector(logging.Handler):
    def __init__(self, log: BuildLog) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        self._log.warn(record.getMessage())
