"""Time an engine's preprocessing and postprocessing, as rows of a profile."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from trtserve.core.errors import ExecutionError, InputError
from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import POSTPROCESS, TOKENIZE, LayerTime, lap_timer, summed
from trtserve.processing.postprocessors.base import Postprocess, kind_of
from trtserve.processing.preprocessors.base import Item, Preprocessed, Preprocessor, as_tensors, concatenate
from trtserve.processing.preprocessors.tokens import Tokens, padded

T = TypeVar("T")
Rows = tuple[LayerTime, ...]
_MAX_SECONDS = 1.0


def time_preprocessing(preprocessor: Preprocessor, items: Sequence[Item], runs: int) -> tuple[Arrays, Rows]:
    """Return the model's own tensors, and the mean time of each step for all the items together."""

    def preprocess(rows: list[LayerTime]) -> Preprocessed:
        lap = lap_timer(rows)
        return concatenate([preprocessor.preprocess(item, index, None, lap) for index, item in enumerate(items)])

    batch, rows = _mean_rows(preprocess, runs)
    return as_tensors(batch), rows


def time_tokenizing(info: EngineInfo, encode: Callable[[], Sequence[Tokens]], runs: int) -> tuple[Arrays, Rows]:
    def tokenize(rows: list[LayerTime]) -> Preprocessed:
        lap = lap_timer(rows)
        batch = padded(info, encode())
        lap(TOKENIZE)
        return batch

    return _mean_rows(tokenize, runs)


def time_postprocessing(info: EngineInfo, postprocess: Postprocess, outputs: Arrays, inputs: Arrays, runs: int) -> Rows:
    """Return no row if the postprocessing refuses these outputs, since the layers' times still hold."""
    try:
        return _mean_rows(lambda rows: timed_postprocess(info, postprocess, rows)(dict(outputs), inputs), runs)[1]
    except (ExecutionError, InputError):
        return ()


def timed_postprocess(info: EngineInfo, postprocess: Postprocess, rows: list[LayerTime]) -> Postprocess:
    """Return a function like `postprocess` that also appends its time to `rows`."""

    def timed(outputs: dict[str, Array], inputs: Arrays) -> dict[str, Array]:
        lap = lap_timer(rows)
        results = postprocess(outputs, inputs)
        lap(f"{POSTPROCESS}{kind_of(info.postprocess)})")
        return results

    return timed


def _mean_rows(work: Callable[[list[LayerTime]], T], runs: int) -> tuple[T, Rows]:
    """Warm `work` up, then repeat it `runs` times or for a second. Return its result, and the means of its rows."""
    rows: list[LayerTime] = []
    result, deadline, done = work([]), time.perf_counter() + _MAX_SECONDS, 0
    while done < runs and not (done and time.perf_counter() > deadline):
        work(rows)
        done += 1
    return result, summed(rows, done)
