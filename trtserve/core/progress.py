"""How a long step says how far it is."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

Progress = Callable[[str, int, int], None]  # The step's name, what is done, and the total (0 if it is not known).
BUILDER_THREAD = "trtserve-builder"  # The name of the thread that TensorRT builds in.
_Item = TypeVar("_Item")


@dataclass
class BuildLog:
    """What a build or a validation has to tell its user. Each message is kept once."""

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
