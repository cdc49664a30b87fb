"""Top-1 answers, and how often they agree."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trtserve.core.tensors import Array, Arrays
from trtserve.precision.accuracy.error_sums import Z_95

_NO_ANSWER = -1


class Tally:
    """Of one output.

    Attributes:
        classes: How many it tells apart, where it gives one answer for each sample; else 0.
        has_scores: Whether it scores every class. Of an index, only the classes that occurred are known.
        counts: How often each (label, source's answer, engine's answer) occurred. The label is None without labels.
    """

    def __init__(self) -> None:
        self.classes, self.has_scores = 0, False
        self.counts: Counter[tuple[int | None, int, int]] = Counter()
        self._answers, self._agreeing = 0, 0

    def add(self, wanted: Array, got: Array, labels: Sequence[int | None]) -> None:
        theirs = _top_1(wanted)
        ours = _top_1(got) if got.shape == wanted.shape else np.full_like(theirs, _NO_ANSWER)
        self._answers += theirs.size
        self._agreeing += int((theirs == ours).sum())
        if theirs.size == len(labels):
            self.has_scores = scored = wanted.dtype.kind == "f"
            self.classes = max(self.classes, wanted.size // len(labels) if scored else int(theirs.max()) + 1)
            self.counts.update(zip(labels, theirs.reshape(-1).tolist(), ours.reshape(-1).tolist(), strict=True))

    @property
    def agreement(self) -> float:
        return self._agreeing / self._answers

    def correct(self) -> tuple[int, int]:
        """How many of the source's answers match their labels, and how many of the engine's."""
        theirs = sum(count for (label, answer, _), count in self.counts.items() if answer == label)
        return theirs, sum(count for (label, _, answer), count in self.counts.items() if answer == label)


def class_outputs(outputs: Arrays) -> list[str]:
    """Those with one answer for each sample, as scores or as an index. Failing that, one for each pixel or token."""
    single: list[str] = []
    dense: list[str] = []
    for name, array in outputs.items():
        if not array.size:
            continue
        if array.dtype.kind == "f" and array.ndim and (classes := array.shape[_class_axis(array)]) > 1:
            (single if array.size in (classes, classes * len(array)) else dense).append(name)
        elif array.dtype.kind in "iu" and array.itemsize > 1:
            (single if array.ndim and array.size == len(array) else dense).append(name)
    return single or dense


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    weight = Z_95**2 / count
    middle = (share + weight / 2) / (1 + weight)
    margin = Z_95 * math.sqrt(share * (1 - share) / count + weight / count / 4) / (1 + weight)
    return max(0.0, middle - margin), min(1.0, middle + margin)


def _class_axis(array: Array) -> int:
    """The second axis of a map, as in segmentation, and otherwise the last."""
    return 1 if array.ndim > 3 or (array.ndim == 3 and array.shape[2] == 1) else -1


def _top_1(array: Array) -> Array:
    if array.dtype.kind != "f":
        return array.astype(np.int64)
    axis = _class_axis(array)
    return np.where(np.isnan(array).any(axis), _NO_ANSWER, array.argmax(axis))
