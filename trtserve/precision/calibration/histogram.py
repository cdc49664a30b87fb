"""The distribution of a tensor's values, gathered in one pass with no range known beforehand."""

import math
import sys

import numpy as np

from trtserve.core.tensors import Array

_BINS = 1 << 16
_HIGH_HALF = 1 if sys.byteorder == "little" else 0


def _first_value(bins: Array) -> Array:
    return (bins.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


class Histogram:
    """A bin is the upper half of a float32's bits, so each is under 0.8% wide, whatever the magnitude.

    Exact zeros, which every scale represents, and values that are not finite are not counted.
    """

    def __init__(self) -> None:
        self.low, self.high = 0.0, 0.0
        self.non_finite = False
        self._bins = np.zeros(0, np.intp)
        self._counts = np.zeros(0, np.int64)

    def add(self, values: Array) -> None:
        flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        low, high = float(flat.min(initial=0)), float(flat.max(initial=0))
        if not math.isfinite(low + high):
            self.non_finite = True
            self.add(flat[np.isfinite(flat)])
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        counts = np.bincount(flat.view(np.uint16)[_HIGH_HALF::2], minlength=_BINS)
        counts[self._bins] += self._counts
        counts[[0, _BINS // 2]] = 0
        self._bins = np.flatnonzero(counts)
        self._counts = counts[self._bins]

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def smallest(self) -> float:
        """The least magnitude other than 0."""
        return float(np.abs(_first_value(self._bins)).min(initial=self.largest))

    def bins(self) -> tuple[Array, Array, Array]:
        """Each bin's edge nearer to zero, its other edge, and its count."""
        return _first_value(self._bins), np.clip(_first_value(self._bins + 1), self.low, self.high), self._counts
