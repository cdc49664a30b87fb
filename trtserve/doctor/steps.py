"""Named steps, and how each can end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trtserve.core.errors import TrtserveError

LOG_LINES = 25
TENSORRT_LOG = "trtserve.tensorrt"


class Steps(Protocol):
    """The same arguments must give the same steps, because a new process takes over where one died."""

    @property
    def steps(self) -> dict[str, Callable[[], Any]]:
        """Each returns what JSON can hold."""
        ...

    def is_spoilt(self) -> bool:
        """After a failure: whether the next step needs a new process."""
        ...


class NotApplicableError(Exception):
    """A step has nothing to find out here. The message says why."""


class CheckError(Exception):
    """A step got a wrong answer. `printed` is what another program said about it."""

    def __init__(self, message: str, printed: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.printed = printed


@dataclass(frozen=True)
class Ending:
    name: str
    value: Any = None
    skipped: str | None = None
    error: str | None = None
    log: tuple[str, ...] = ()  # The last lines before an error.


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, CheckError | TrtserveError) else f"{type(error).__name__}: {error}"
