"""What a backend must provide."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from trtserve.core.blob import Files
from trtserve.core.config import BuilderConfig
from trtserve.core.info import EngineInfo
from trtserve.core.progress import BuildLog
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import Phases, Trace

if TYPE_CHECKING:
    from trtserve.graph.passes.prepare import PreparedGraph
    from trtserve.graph.weights import WeightFile


@dataclass(frozen=True)
class Availability:
    usable: bool  # It can build and run.
    detail: str  # What was found, or else what is missing and how to get it.
    can_build: bool = False  # Though it cannot run.


@dataclass(frozen=True)
class LoadOptions:
    threads: int | None = None  # For one run on the CPU; None for every core.
    served_contexts: int = 0  # In a server, how many runs may overlap. Its own work goes on between and beside them.
    devices: tuple[int, ...] = ()  # The GPUs that contexts take in turn. Empty for the first.
    plugins: tuple[Path, ...] = ()
    allow_host_code: bool = False
    cuda_graphs: bool = True


@dataclass(frozen=True)
class CompileJob:
    """One build, with its graph in the backend's lowering."""

    graph: "PreparedGraph"
    config: BuilderConfig
    info: EngineInfo
    build_log: BuildLog


class Stopwatch(Protocol):
    """Times a runner's work on its GPU."""

    def timed_run(self, inputs: Arrays) -> Phases: ...

    def timed_repeat(self, *, transfers: bool) -> Phases:
        """Queue the last run again, without the host's own copies of its inputs and outputs."""
        ...


class Runner(Protocol):
    """Used by one thread at a time. Inputs are already checked, and outputs belong to the caller."""

    def run(self, inputs: Arrays) -> dict[str, Array]: ...

    def trace(self, inputs: Arrays, runs: int) -> Trace: ...

    @property
    def stopwatch(self) -> Stopwatch | None:
        """None where there is no device."""
        ...


class Executable(Protocol):
    """A loaded payload. Any thread may use it."""

    def create_runner(self) -> Runner: ...

    def describe_layers(self) -> str | None:
        """The JSON of TensorRT's inspector."""
        ...


class Backend(Protocol):
    name: str

    def probe(self) -> Availability: ...

    def environment(self, device: int | None) -> dict[str, str]:
        """The versions and devices that an engine built here records."""
        ...

    def lowering(self, config: BuilderConfig) -> str:
        """The form in which it takes a precision plan: see `precision.lowering.lower`."""
        ...

    def weight_limit(self) -> int:
        """The largest INT8 weight that runs both quickly and exactly here."""
        ...

    def check(self, job: CompileJob) -> None:
        """Refuse, before any slow work, what cannot be compiled."""
        ...

    def compile(self, job: CompileJob, weights: "WeightFile") -> tuple[Files, EngineInfo]:
        """The payload, and `job.info` with what only compiling tells. A CPU payload shares `weights`."""
        ...

    def load(self, payload: Files, info: EngineInfo, options: LoadOptions, origin: str) -> Executable:
        """Raise MismatchError, with what was built and what was found, where a rebuild is the remedy."""
        ...
