"""Measured times."""

from dataclasses import dataclass
from typing import NamedTuple

from trtserve.core.shapes import Shape
from trtserve.core.tensors import Array

OPTIMIZED_AWAY = "(optimised away)"  # Reports and clients match on this spelling.


@dataclass(frozen=True)
class LayerTime:
    """One layer as it ran: the ONNX nodes that it stands for (none for a reformat), and its time per run."""

    name: str
    nodes: tuple[str, ...]
    ms: float


@dataclass(frozen=True)
class Trace:
    """Runs under the profiler: the last one's outputs, each layer's mean time, and its time in each run."""

    outputs: dict[str, Array]
    layers: tuple[LayerTime, ...]
    runs_ms: tuple[tuple[float, ...], ...]


class Phases(NamedTuple):
    """The parts of one run on a GPU. The host takes the first to queue the others, which the GPU times."""

    enqueue_ms: float
    h2d_ms: float
    compute_ms: float
    d2h_ms: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Where an engine's time goes. `mean_ms` is measured with the profiler off, and `layers` with it on.

    On a GPU, `h2d_ms`, `compute_ms` and `d2h_ms` are the copy in, the kernels and the copy out.
    Where it is `sampled` from a server's real traffic, `runs` counts the samples, and `shapes` are those of the last.
    """

    backend: str
    precision: str
    shapes: dict[str, Shape]
    runs: int
    build_ms: float
    load_ms: float
    first_run_ms: float
    mean_ms: float
    layers: tuple[LayerTime, ...]
    h2d_ms: float | None = None
    compute_ms: float | None = None
    d2h_ms: float | None = None
    sampled: bool = False
