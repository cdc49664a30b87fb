"""From a histogram to the range that a tensor is quantized over."""

from collections.abc import Callable

import numpy as np

from trtserve.core.tensors import Array
from trtserve.precision.calibration.histogram import Histogram
from trtserve.precision.plan import Range

PERCENTILE = 99.999
_FRACTIONS = np.geomspace(1, 1 / 256, 193)  # The candidates for a bound, as shares of the extreme value.
# Rounding errors cancel in the next layer. Clipping ones share a sign and hit the strongest responses, so
# they count more.
_CLIPPING_COST = 4
_ENTROPY_BINS, _ENTROPY_LEVELS, _ENTROPY_STRIDE = 2048, 128, 8
_SMALLEST_RANGE = 1e-12  # The product of two scales must still be a normal float32.


def choose_range(histogram: Histogram, method: str) -> Range:
    if histogram.largest < _SMALLEST_RANGE:
        return Range.of_limit(1.0, signed=True)
    if method == "mse":
        return _least_squares(histogram)
    limit = max(_LIMITS[method](histogram), _SMALLEST_RANGE)
    return Range(limit / 127, max(histogram.low, -limit), min(histogram.high, limit))


def _least_squares(histogram: Histogram) -> Range:
    inner, outer, counts = histogram.bins()
    values = (inner + outer) / 2

    def best(lows: Array, highs: Array, steps: int) -> tuple[float, float]:
        lows, highs = np.broadcast_arrays(lows, highs)
        clipped = np.clip(values, lows[:, None], highs[:, None])
        # Rounding error is uniform over a step, except that a value cannot lose more than itself.
        rounding = np.minimum(((highs - lows)[:, None] / steps) ** 2 / 12, clipped**2)
        index = np.argmin(np.maximum(_CLIPPING_COST * (values - clipped) ** 2, rounding) @ counts)
        return float(lows[index]), float(highs[index])

    limits = histogram.largest * _FRACTIONS
    _, limit = best(-limits, limits, 254)
    low, high = histogram.low, histogram.high
    for _ in range(2):
        low, high = best(np.array([low]), histogram.high * _FRACTIONS, 255)
        low, high = best(histogram.low * _FRACTIONS, np.array([high]), 255)
    return Range(limit / 127, low, high)


def _cumulative(histogram: Histogram, magnitudes: Array) -> Array:
    """How many values are at most each of these magnitudes."""
    inner, outer, counts = histogram.bins()
    total = np.zeros(len(magnitudes))
    for side in (inner > 0, inner < 0):
        if side.any():
            running = np.cumsum(counts[side])
            edges = np.abs(np.column_stack([inner[side], outer[side]])).reshape(-1)
            total += np.interp(magnitudes, edges, np.column_stack([running - counts[side], running]).reshape(-1))
    return total


def _percentile(histogram: Histogram) -> float:
    edges = np.unique(np.abs(histogram.bins()[1]))
    below = _cumulative(histogram, edges)
    return float(edges[np.searchsorted(below, below[-1] * PERCENTILE / 100)])


def _entropy(histogram: Histogram) -> float:
    """The limit at which 128 levels diverge least (Kullback-Leibler) from the clipped distribution."""
    edges = np.linspace(0, histogram.largest, _ENTROPY_BINS + 1)
    counts = np.diff(_cumulative(histogram, edges))
    tail = np.cumsum(counts[::-1])[::-1]

    def divergence(length: int) -> float:
        wanted = np.append(counts[: length - 1], tail[length - 1])
        levels, used = np.arange(length) * _ENTROPY_LEVELS // length, wanted > 0
        spread = np.bincount(levels, counts[:length]) / np.maximum(np.bincount(levels, used), 1)
        # Measured against all the values, or clipping nearly everything into one bin would look perfect.
        p, q = wanted[used] / tail[0], np.maximum(spread[levels][used] / tail[0], 1e-12)
        return float(p @ np.log(p / q))

    return float(edges[min(range(_ENTROPY_BINS, _ENTROPY_LEVELS - 1, -_ENTROPY_STRIDE), key=divergence)])


_LIMITS: dict[str, Callable[[Histogram], float]] = {
    "minmax": lambda histogram: histogram.largest,
    "percentile": _percentile,
    "entropy": _entropy,
}
