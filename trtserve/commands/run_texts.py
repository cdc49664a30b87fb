"""Run texts through a local engine or a served one, for `trtserve run`."""

from collections.abc import Sequence

import numpy as np

from trtserve.commands.loading import ModelHandle
from trtserve.core.errors import InputError, TrtserveError
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.tensors import Arrays
from trtserve.core.text_info import TEXT_INPUT
from trtserve.data.origin import Origin
from trtserve.data.texts import TextSample, is_refusal, naming
from trtserve.processing.postprocessors.base import RERANK, kind_of
from trtserve.processing.preprocessors.tokens import join_texts, rows_per_run

_TEXTS_PER_REQUEST = 32


def given_texts(texts: Sequence[str], query: str | None, postprocess: str | None) -> list[TextSample]:
    """The texts of the command line. With a query, each is the second of a pair."""
    if query is None and kind_of(postprocess) == RERANK:
        raise InputError(f"a reranker takes pairs: add {option('query', 'TEXT')}, which is paired with each text")
    return [
        TextSample(Origin(f"{option('text')} number {number}"), text if query is None else (query, text))
        for number, text in enumerate(texts, 1)
    ]


def run_texts(model: ModelHandle, samples: Sequence[TextSample], truncate: bool, log: BuildLog) -> Arrays:
    """The outputs have a row for each text."""

    def run(part: Sequence[TextSample]) -> list[Arrays]:
        inputs = {TEXT_INPUT: np.array([sample.text for sample in part], object).reshape(len(part), -1)}
        outputs = model.run(inputs, parameters={"truncate": True} if truncate else None)
        return [{name: array[row : row + 1] for name, array in outputs.items()} for row in range(len(part))]

    size, rows = min(_TEXTS_PER_REQUEST, rows_per_run(model.info)), list[Arrays]()
    parts = [samples[start : start + size] for start in range(0, len(samples), size)]
    for part in log.track("Running", parts, len(parts)):
        try:
            rows += run(part)
        except TrtserveError as error:
            if not is_refusal(error):
                raise
            for sample in part:  # The message counts the request's texts, so find the one at fault to name its line.
                with naming(sample.origin, f"add {option('truncate', True)}, "):
                    rows += run([sample])
    return join_texts(rows)
