"""The types that the DLA rules in rules.py are written in, and how a rule is checked."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum

from trtserve.graph.dla.layer import DlaLayer
from trtserve.graph.shape_inference.inference import RULE_FAILURES

GENERATIONS = ("xavier", "orin")
# In a tuple, each number must meet the limit. None means that the limit does not apply to the layer.
MeasuredValue = float | str | tuple[float, ...] | None
Remedy = str | Callable[[], str]  # A function if it names an option, whose spelling depends on the caller.


class RuleSource(Enum):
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
    """Rejects every value. Use it with a measure that returns None unless the layer is unsupported."""

    words: str

    def admits(self, value: Hashable) -> bool:
        return False

    def __str__(self) -> str:
        return f"only {self.words}"


@dataclass(frozen=True)
class Limit:
    finding: str  # A message template, with {} for the measured value.
    measure: Callable[[DlaLayer], MeasuredValue]
    allowed: Between | OneOf | Only
    source: RuleSource
    remedy: Remedy = ""
    generations: tuple[str, ...] = GENERATIONS
    lifted_in: tuple[int, ...] | None = None  # The first TensorRT without this limit.

    def applies_to(self, generation: str, tensorrt: tuple[int, ...]) -> bool:
        return generation in self.generations and (self.lifted_in is None or tensorrt < self.lifted_in)

    def violation(self, layer: DlaLayer) -> str | None:
        try:
            measured = self.measure(layer)
        except RULE_FAILURES:  # A dynamic shape or a non-constant input, which another limit reports.
            return None
        values = measured if isinstance(measured, tuple) else (measured,)
        if measured is None or all(map(self.allowed.admits, values)):
            return None
        shown = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
        finding = self.finding.format(f"[{', '.join(shown)}]" if isinstance(measured, tuple) else shown[0])
        dla = "the DLA" if self.generations == GENERATIONS else f"{self.generations[0].title()}'s DLA"
        return with_remedy(f"{finding}, and {dla} takes {self.allowed}", self.remedy)


@dataclass(frozen=True)
class OperatorSupport:
    """The DLA generations and TensorRT versions that support an operator, and its limits."""

    source: RuleSource
    limits: tuple[Limit, ...] = ()
    generations: tuple[str, ...] = GENERATIONS
    since: tuple[int, ...] = ()  # The first TensorRT that offers it.
    converts: bool = False  # It changes a tensor's type, so it has no precision of its own.


def with_remedy(reason: str, remedy: Remedy) -> str:
    return f"{reason}: {remedy() if callable(remedy) else remedy}" if remedy else reason
