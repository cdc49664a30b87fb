"""The results of profiling: times per run and per layer."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from time import perf_counter
from typing import Any, NamedTuple

from trtserve.core.shapes import Shape
from trtserve.core.tensors import Array

OPTIMIZED_AWAY = "(optimised away)"  # Reports and clients match on this spelling.
# The parts of an ensemble's step, named as in the statistics. An engine has its layers in place of COMPUTE.
INPUT, QUEUE, COMPUTE, OUTPUT = "(input)", "(queue)", "(compute)", "(output)"
# The rows of an engine's own processing, which runs on the CPU, before and after its layers.
DECODE, RESIZE, NORMALIZE = "(preprocess: decode)", "(preprocess: resize)", "(preprocess: normalize)"
TOKENIZE = "(tokenize)"
PREPROCESSING = DECODE, RESIZE, NORMALIZE, TOKENIZE
POSTPROCESS = "(postprocess: "  # The name goes on with the kind, as in "(postprocess: yolov8)".
Lap = Callable[[str], None]  # It is called at the end of a step of processing, with the name of its row.


@dataclass(frozen=True)
class LayerTime:
    """One executed layer: the ONNX nodes fused into it (none for a reformat), and its mean time per run.

    In an ensemble, `step` names the model that ran it, as "outer/inner" if ensembles are nested.

    Example:
        for layer in trtserve.Engine.load("model.engine").create_context().profile(runs=3).layers:
            print(layer.name, layer.nodes, layer.ms)
    """

    name: str
    nodes: tuple[str, ...]
    ms: float
    step: str = ""


def is_processing(layer: LayerTime) -> bool:
    """Whether a row is preprocessing, tokenizing or postprocessing. An engine's `mean_ms` includes no such row."""
    return is_preprocessing(layer) or (not layer.nodes and layer.name.startswith(POSTPROCESS))


def is_preprocessing(layer: LayerTime) -> bool:
    return not layer.nodes and layer.name in PREPROCESSING


def in_order(layers: Iterable[LayerTime]) -> tuple[LayerTime, ...]:
    """Put one engine's preprocessing first and its postprocessing last, after rows of unlike runs were joined."""

    def place(layer: LayerTime) -> int:
        if is_preprocessing(layer):
            return PREPROCESSING.index(layer.name)
        return len(PREPROCESSING) + is_processing(layer)

    return tuple(sorted(layers, key=place))


def summed(layers: Iterable[LayerTime], divisor: float = 1) -> tuple[LayerTime, ...]:
    """Add up the times of the rows that are otherwise equal, and divide them."""
    totals: dict[tuple[str, tuple[str, ...], str], float] = {}
    for layer in layers:
        key = layer.name, layer.nodes, layer.step
        totals[key] = totals.get(key, 0) + layer.ms
    return tuple(LayerTime(name, nodes, ms / divisor, step) for (name, nodes, step), ms in totals.items())


def lap_timer(rows: list[LayerTime]) -> Lap:
    """Return a function that appends a row with the time since its last call, or since now."""
    last = perf_counter()

    def lap(name: str) -> None:
        nonlocal last
        started, last = last, perf_counter()
        rows.append(LayerTime(name, (), 1000 * (last - started)))

    return lap


@dataclass(frozen=True)
class Trace:
    """The result of profiled runs: the last run's outputs, each layer's mean time, and its time in each run."""

    outputs: dict[str, Array]
    layers: tuple[LayerTime, ...]
    runs_ms: tuple[tuple[float, ...], ...]


class Phases(NamedTuple):
    """The phases of one GPU run. `enqueue_ms` is host time; the others are measured on the GPU."""

    enqueue_ms: float
    h2d_ms: float
    compute_ms: float
    d2h_ms: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The latency of an engine and of its layers. `mean_ms` is measured with the profiler off, `layers` with it on.

    On a GPU, `h2d_ms`, `compute_ms` and `d2h_ms` are the input copy, the kernels and the output copy.
    If it is `sampled` from a server's traffic, `runs` counts the samples, and `shapes` are those of the last one.
    `machine` names the CPU, and the GPU if one ran the engine.

    Example:
        profile = trtserve.Engine.load("model.engine").create_context().profile({"input": x}, runs=3)
        print(profile.mean_ms, max(profile.layers, key=lambda layer: layer.ms).name)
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
    machine: str = ""


@dataclass(frozen=True, kw_only=True)
class ProfileResult(Profile):
    """The result of `profile`: a Profile, with what it was measured on, and the engine's notes and warnings.

    `input_origin` is in words, such as "generated" or "from cat.jpg". `against` is the second engine's result.

    Example:
        result = trtserve.profile("model.onnx", runs=3)
        print(result.name, result.date, result.mean_ms, result.notes, result.warnings)
    """

    name: str
    date: str
    input_origin: str
    generated_inputs: bool
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    against: "ProfileResult | None" = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON report, as `trtserve profile --json` prints it. There, a layer's `ms` is `mean_ms`."""
        layers = [
            {"name": layer.name, "nodes": layer.nodes, "mean_ms": layer.ms}
            | ({"step": layer.step} if layer.step else {})
            for layer in self.layers
        ]
        values = asdict(self) | {"layers": layers, "against": self.against and self.against.to_dict()}
        return dict(json.loads(json.dumps(values)))
