"""Compare a model's answers with those of its source, one request at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtserve.core.errors import ModelError
from trtserve.core.evidence import Deviation, Evidence
from trtserve.core.tensors import Array, Arrays
from trtserve.data.dataset import Dataset, Request
from trtserve.precision.errors import Z_95, ErrorSums
from trtserve.precision.parts import Parts
from trtserve.precision.probe import Probe, measurable_outputs

_WORST_KEPT = 4
_NO_ANSWER = -1


@dataclass(frozen=True)
class Expected:
    request: Request
    outputs: Arrays
    parts: Arrays


class Reference:
    """The source model. It keeps up to `cache_bytes` of answers, for a search that asks for them again and again."""

    def __init__(self, model: ir.Model, cache_bytes: int = 0) -> None:
        self.parts = {value.name or "": Parts(value) for value in measurable_outputs(model.graph)}
        if not self.parts:
            raise ModelError("ONNX Runtime can run no part of this model, so nothing can be measured: give no data")
        self._probe = Probe(model, (name for parts in self.parts.values() for name in parts.tensors()), exact=True)
        self._cache: dict[tuple[Dataset, int], tuple[Arrays, Arrays]] = {}
        self._room = cache_bytes

    def answers(self, data: Dataset) -> Iterator[Expected]:
        for number, request in enumerate(data):
            if (known := self._cache.get((data, number))) is None:
                arrays = self._probe.run(request)
                numbers = {name: parts.numbers(arrays) for name, parts in self.parts.items() if len(parts.names) > 1}
                known = {name: arrays[name] for name in self.parts}, numbers
                self._room -= sum(array.nbytes for each in known for array in each.values())
                if self._room > 0:
                    self._cache[data, number] = known
            yield Expected(request, *known)


class Comparison:
    """Memory does not grow with the number of samples.

    Attributes:
        classes: How many the model tells apart, where it gives one answer for each sample; else 0.
        counts: How often each (label, source's answer, engine's answer) occurred. The label is None without labels.
    """

    def __init__(self, reference: Reference) -> None:
        self._errors = {
            name: ErrorSums([name] if len(parts.names) == 1 else [f"{name}[{part}]" for part in parts.names])
            for name, parts in reference.parts.items()
        }
        self.samples, self.classes = 0, 0
        self.counts: Counter[tuple[int | None, int, int]] = Counter()
        self._answers, self._agreeing = 0, 0
        self._worst: list[tuple[float, Request]] = []

    def add(self, expected: Expected, found: Arrays, label_of: Callable[..., int] | None = None) -> None:
        request = expected.request
        rows = len(request.origins)

        def real(array: Array) -> Array:
            return array[:rows] if request.filler and array.shape[:1] == (rows + request.filler,) else array

        wanted, got = ({name: real(arrays[name]) for name in self._errors} for arrays in (expected.outputs, found))
        parts = {name: real(numbers) for name, numbers in expected.parts.items()}
        error = max(sums.add(wanted[name], got[name], parts.get(name)) for name, sums in self._errors.items())
        self._worst = sorted([*self._worst, (error, request)], key=lambda pair: -pair[0])[:_WORST_KEPT]
        self.samples += rows
        if (name := _class_output(wanted)) is None:
            return
        theirs = _top_1(wanted[name])
        ours = _top_1(got[name]) if got[name].shape == wanted[name].shape else np.full_like(theirs, _NO_ANSWER)
        self._answers += theirs.size
        self._agreeing += int((theirs == ours).sum())
        if theirs.size == rows:
            scored = wanted[name].dtype.kind == "f"
            self.classes = max(self.classes, wanted[name].size // rows if scored else int(theirs.max()) + 1)
            labels = map(label_of, request.origins) if label_of else [None] * rows
            self.counts.update(zip(labels, theirs.reshape(-1).tolist(), ours.reshape(-1).tolist(), strict=True))

    @property
    def worst_requests(self) -> list[Request]:
        return [request for _, request in self._worst]

    @property
    def outputs(self) -> list[Deviation]:
        return [error for sums in self._errors.values() for error, _ in sums.results()]

    def evidence(self, lowering: str, *, held_out: bool) -> Evidence:
        results = [result for sums in self._errors.values() for result in sums.results()]
        worst, interval = max(results, key=lambda result: result[0].relative_error)
        agreement = self._agreeing / self._answers if self._answers else None
        return Evidence(
            lowering=lowering,
            samples=self.samples,
            held_out=held_out,
            relative_error=worst.relative_error,
            error_interval=interval,
            worst_output=worst.name,
            agreement=agreement,
            agreement_interval=None if agreement is None else wilson_interval(agreement, self.samples),
            non_finite=sum(error.non_finite for error, _ in results),
        )


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    weight = Z_95**2 / count
    middle = (share + weight / 2) / (1 + weight)
    margin = Z_95 * math.sqrt(share * (1 - share) / count + weight / count / 4) / (1 + weight)
    return max(0.0, middle - margin), min(1.0, middle + margin)


def _class_axis(array: Array) -> int:
    """The second axis of a map, as in segmentation, and otherwise the last."""
    return 1 if array.ndim > 3 or (array.ndim == 3 and array.shape[2] == 1) else -1


def _class_output(outputs: Arrays) -> str | None:
    """Scores with one row for each sample come first, then class indices, then scores for each pixel or token."""
    ranks = {}
    for name, array in outputs.items():
        if array.dtype.kind == "f" and array.ndim and array.size and (classes := array.shape[_class_axis(array)]) > 1:
            ranks[name] = 0 if array.size in (classes, classes * len(array)) else 2
        elif array.dtype.kind in "iu" and array.size:
            ranks[name] = 1 if array.ndim and array.size == len(array) else 3
    return min(ranks, key=ranks.__getitem__, default=None)


def _top_1(array: Array) -> Array:
    if array.dtype.kind != "f":
        return array.astype(np.int64)
    axis = _class_axis(array)
    return np.where(np.isnan(array).any(axis), _NO_ANSWER, array.argmax(axis))
