"""The steps that `doctor` runs in a child process, and their results. This module must load no native code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

LOG_LINES = 25


class StepSuite(Protocol):
    """Named steps. The same arguments must give the same steps, because a new process resumes after a crash."""

    @property
    def steps(self) -> dict[str, Callable[[], Any]]:
        """The steps by name, in order. Each returns a JSON-serializable value."""

    def needs_restart(self) -> bool:
        """Whether the last failure left this process unusable for the next step."""


class NotApplicableError(Exception):
    """Skips a step that does not apply to this machine. The message says why."""


class CheckError(Exception):
    """Fails a step that got a wrong result. `printed` is the output of another program, such as trtexec."""

    def __init__(self, message: str, printed: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.printed = printed


@dataclass(frozen=True)
class StepResult:
    name: str
    value: Any = None
    skipped: str | None = None
    error: str | None = None
    log: tuple[str, ...] = ()  # The last log lines before an error.


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)
