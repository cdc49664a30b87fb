"""Time an engine's preprocessing and postprocessing, as rows of a profile."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from trtserve.core.errors import ExecutionError, InputError
from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Arrays
from trtserve.core.timing import POSTPROCESS, TOKENIZE, Lap, LayerTime, lap_timer, summed
from trtserve.processing.postprocessors.base import Postprocess, kind_of
from trtserve.processing.preprocessors.base import Preprocessed
from trtserve.processing.preprocessors.tokens import Tokens, padded

T = TypeVar("T")
Rows = tuple[LayerTime, ...]
_MAX_SECONDS = 1.0


def mean_rows(work: Callable[[Lap], T], runs: int) -> tuple[T, Rows]:
    """Warm `work` up, then repeat it `runs` times or for a second. Return its result and the means of its laps."""
    rows: list[LayerTime] = []
    result, deadline, done = work(lap_timer([])), time.perf_counter() + _MAX_SECONDS, 0
    while done < runs and not (done and time.perf_counter() > deadline):
        work(lap_timer(rows))
        done += 1
    return result, summed(rows, done)


def time_tokenizing(info: EngineInfo, encode: Callable[[], Sequence[Tokens]], runs: int) -> tuple[Preprocessed, Rows]:
    def tokenize(lap: Lap) -> Preprocessed:
        batch = padded(info, encode())
        lap(TOKENIZE)
        return batch

    return mean_rows(tokenize, runs)


def time_postprocessing(info: EngineInfo, postprocess: Postprocess, outputs: Arrays, inputs: Arrays, runs: int) -> Rows:
    """No row if the engine has no postprocessing, or if that refuses these outputs. The layers' times still hold."""

    def work(lap: Lap) -> None:
        postprocess(dict(outputs), inputs)
        lap(postprocessing_name(info))

    try:
        return () if info.postprocess is None else mean_rows(work, runs)[1]
    except (ExecutionError, InputError):
        return ()


def postprocessing_name(info: EngineInfo) -> str:
    return f"{POSTPROCESS}{kind_of(info.postprocess)})"
