"""Percentiles, histograms, and ratios with confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtserve.core.tensors import Array

# Student's t at 97.5%, by degrees of freedom. Rounding those down errs toward a wider interval.
_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
_T |= {12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.0}
_BINS = 12


def percentile(ascending: Array, share: float) -> float:
    """Pick a measured value by trtexec's rule, including its FP32 rounding."""
    count = len(ascending)
    left_out = int((np.float32(1) - np.float32(share) / np.float32(100)) * np.float32(count))
    return float(ascending[max(count - 1 - left_out, 0)])


@dataclass(frozen=True)
class Distribution:
    min: float
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Array) -> "Distribution":
        ascending = np.sort(values)
        tail = (percentile(ascending, share) for share in (90, 95, 99, 100))
        return cls(float(ascending[0]), float(ascending.mean()), float(np.median(ascending)), *tail)


def histogram(values: Array) -> list[tuple[float, float, int]]:
    """Return each bin's bounds and count. The slowest 1% share the last bin, so outliers do not widen the rest."""
    ascending = np.sort(values)
    low, high, most = float(ascending[0]), percentile(ascending, 99), float(ascending[-1])
    if low == high:
        return [(low, most, len(values))]
    edges = (np.geomspace if 0 < 4 * low < high else np.linspace)(low, high, min(_BINS, len(values)) + 1).tolist()
    counts = np.histogram(ascending, edges)[0].tolist()
    rest = [(high, most, len(values) - sum(counts))] if most > high else []
    return [*zip(edges, edges[1:], counts, strict=False), *rest]


@dataclass(frozen=True)
class Ratio:
    """A ratio with its 95% confidence interval. The bounds are None if there are too few samples."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def is_significant(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    """Return the geometric mean ratio of interleaved samples, which cancels slowdowns that affect both."""
    logs = np.log(ours) - np.log(theirs)
    count = len(logs)
    return _ratio(float(logs.mean()), logs.var(ddof=1) / count if count > 1 else 0, count - 1)


def unpaired_ratio(value: float, ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    """Return `value` with the interval from Welch's t-test, for samples that were taken at different times."""
    if min(len(ours), len(theirs)) < 2:
        return Ratio(value)
    parts = [(np.log(each).var(ddof=1) / len(each), len(each) - 1) for each in (ours, theirs)]
    variance = sum(part for part, _ in parts)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts) if variance else 1
    return _ratio(math.log(value), variance, max(1, freedom))


def _ratio(log: float, variance: float, freedom: float) -> Ratio:
    if freedom < 1:
        return Ratio(math.exp(log))
    margin = _T[max(degrees for degrees in _T if degrees <= freedom + 1e-9)] * math.sqrt(variance)
    return Ratio(math.exp(log), math.exp(log - margin), math.exp(log + margin))
