"""Measure several programs side by side on a noisy machine."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

_SPIN_DOWN_SECONDS = 0.1  # An idle ONNX Runtime session's threads keep spinning, and would slow the next entrant.


def alternate(entrants: Mapping[str, Callable[[], object]], rounds: int, runs: int) -> dict[str, list[float]]:
    """Each entrant's median milliseconds in each round. The order is reversed every other round."""
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for number in range(rounds):
        for name in list(entrants)[:: -1 if number % 2 else 1]:
            time.sleep(_SPIN_DOWN_SECONDS)
            block = []
            for _ in range(2 + runs):
                started = time.perf_counter()
                entrants[name]()
                block.append((time.perf_counter() - started) * 1000)
            times[name].append(statistics.median(block[2:]))
    return times


def ratio(numerators: list[float], denominators: list[float]) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(numerators, denominators, strict=True)], n=4)
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


def trtserve_command(checkout: Path | None = None) -> list[str]:
    """The `trtserve` command of this checkout or of another. The latter runs in that folder, so pass absolute paths."""
    other = [] if checkout is None else ["env", "-C", str(checkout), f"PYTHONPATH={checkout.resolve()}"]
    return [*other, sys.executable, "-m", "trtserve"]
