"""The form of a DLA rule, and how one is read."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum

from trtserve.graph.dla.layer import Layer
from trtserve.graph.shape_inference.inference import RULE_FAILURES

GENERATIONS = ("xavier", "orin")
# Each number of a tuple is held to the limit. None means that the limit does not concern this layer.
Reading = float | str | tuple[float, ...] | None


class Source(Enum):
    HEADER = "NvInfer.h of TensorRT 8.5 and 10.3"
    GUIDE = "the TensorRT guide, 'DLA Supported Layers and Restrictions'"
    OPERATORS = "NVIDIA/Deep-Learning-Accelerator-SW, operators/README.md"
    STRONG_TYPING = "the TensorRT 11.4.1 guide, 'Working with DLA', which has INT8 come from a quantized graph"
    ASSUMED = "not confirmed by NVIDIA"


@dataclass(frozen=True)
class Between:
    low: int
    high: int

    def admits(self, value: Hashable) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{self.low} to {self.high}"


class OneOf:
    def __init__(self, *values: int | str) -> None:
        self._values = values

    def admits(self, value: Hashable) -> bool:
        return value in self._values

    def __str__(self) -> str:
        *others, last = map(str, self._values)
        return f"{', '.join(others)} or {last}" if others else f"only {last}"


@dataclass(frozen=True)
class Only:
    """For a measure that reports nothing but what is wrong."""

    words: str

    def admits(self, value: Hashable) -> bool:
        return False

    def __str__(self) -> str:
        return f"only {self.words}"


@dataclass(frozen=True)
class Limit:
    finding: str  # With {} for the reading.
    measure: Callable[[Layer], Reading]
    allowed: Between | OneOf | Only
    source: Source
    remedy: str = ""
    generations: tuple[str, ...] = GENERATIONS
    lifted_in: tuple[int, ...] | None = None  # The first TensorRT without this limit.

    def holds_on(self, generation: str, tensorrt: tuple[int, ...]) -> bool:
        return generation in self.generations and (self.lifted_in is None or tensorrt < self.lifted_in)

    def objection(self, layer: Layer) -> str | None:
        try:
            reading = self.measure(layer)
        except RULE_FAILURES:  # An open shape or a computed setting, which has a limit of its own.
            return None
        values = reading if isinstance(reading, tuple) else (reading,)
        if reading is None or all(map(self.allowed.admits, values)):
            return None
        shown = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
        finding = self.finding.format(f"[{', '.join(shown)}]" if isinstance(reading, tuple) else shown[0])
        dla = "the DLA" if self.generations == GENERATIONS else f"{self.generations[0].title()}'s DLA"
        return with_remedy(f"{finding}, and {dla} takes {self.allowed}", self.remedy)


@dataclass(frozen=True)
class Support:
    """Where the DLA has an operator, and within which limits."""

    source: Source
    limits: tuple[Limit, ...] = ()
    generations: tuple[str, ...] = GENERATIONS
    since: tuple[int, ...] = ()  # The first TensorRT that offers it.
    converts: bool = False  # It changes a tensor's type, so it has no precision of its own.


def with_remedy(reason: str, remedy: str) -> str:
    return f"{reason}: {remedy}" if remedy else reason
