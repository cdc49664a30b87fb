"""What a backend must provide."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from trtserve.core.blob import Files
from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import Trace

if TYPE_CHECKING:
    from trtserve.graph.prepare import Prepared
    from trtserve.graph.weights import WeightFile


@dataclass(frozen=True)
class Availability:
    usable: bool
    detail: str  # What was found, or else what is missing and how to get it.


@dataclass(frozen=True)
class LoadOptions:
    threads: int | None = None  # For one run; None for every core.
    served_contexts: int = 0  # In a server, how many runs may overlap. Its own work goes on between and beside them.


class Runner(Protocol):
    """Used by one thread at a time. Inputs are already checked, and outputs belong to the caller."""

    def run(self, inputs: Arrays) -> dict[str, Array]: ...

    def trace(self, inputs: Arrays, runs: int) -> Trace: ...


class Executable(Protocol):
    """A loaded payload. Any thread may use it."""

    def create_runner(self) -> Runner: ...


class Backend(Protocol):
    name: str

    def probe(self) -> Availability: ...

    def environment(self) -> dict[str, str]:
        """The versions and devices that an engine built here records."""
        ...

    def newest_opset(self) -> int: ...

    def weight_limit(self) -> int:
        """The largest INT8 weight that runs both quickly and exactly here."""
        ...

    def check(self, prepared: "Prepared") -> None:
        """Refuse, before any slow work, what cannot be compiled."""
        ...

    def compile(self, prepared: "Prepared", weights: "WeightFile") -> Files:
        """Return the payload. It may share `weights`, which holds the source's tensors."""
        ...

    def load(self, payload: Files, info: EngineInfo, options: LoadOptions) -> Executable: ...
