"""Profile a model on the user's data. Images and texts reach it as they are, so that their preprocessing is timed."""

import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trtserve.commands.loading import ModelHandle
from trtserve.core.errors import ServerError
from trtserve.core.files import StrPath
from trtserve.core.info import SERVED_PIPELINES, EngineInfo
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.text_info import TEXT_INPUT
from trtserve.core.timing import Profile, is_preprocessing, is_processing
from trtserve.data.samples import data_files, frames_in, open_inputs, read_batch, read_image_item
from trtserve.data.texts import TextSample, texts_in, tokenized
from trtserve.processing import pipeline
from trtserve.processing.preprocessors.base import Item
from trtserve.processing.preprocessors.image import ImagePreprocessor
from trtserve.processing.preprocessors.image_files import is_image
from trtserve.processing.preprocessors.tokens import rows_per_run
from trtserve.runtime.processing_times import time_preprocessing

_MAX_TEXTS = 32


def profile_data(
    model: ModelHandle, data: StrPath | Mapping[str, Any], runs: int | None, log: BuildLog, *, is_overridden: bool
) -> Profile:
    """With `is_overridden`, the preprocessing in `model.info` is not the engine's own."""
    info = model.info
    if (texts := texts_in(data, info)) is not None:
        return _profile_texts(model, texts, runs, log)
    tensors = data if isinstance(data, Mapping) else read_batch(Path(data), info, log.note)
    if info.preprocess is None or info.backend in SERVED_PIPELINES or not (items := _items_in(data, info)):
        return model.profile(tensors, runs=runs)
    name, preprocessor = info.inputs[0].name, ImagePreprocessor(info)
    if model.file is not None and not is_overridden:
        return model.profile(data if isinstance(data, Mapping) else {name: items}, runs=runs)
    measured = model.profile(pipeline.preprocess(preprocessor, data) if tensors is data else tensors, runs=runs)
    if model.file is not None:
        _, rows = time_preprocessing(preprocessor, items, measured.runs)
        return replace(measured, layers=rows + measured.layers)
    if not is_overridden:
        from trtserve.commands.served_pipelines import mean_layer_times

        with suppress(ServerError):  # A model may take only sequences, or only smaller images.
            served = mean_layer_times(partial(model.run, {name: items}), None)
            return replace(measured, layers=(*filter(is_preprocessing, served), *measured.layers))
    log.note("the server did not preprocess the images itself, so their preprocessing has no rows")
    return measured


def _items_in(data: StrPath | Mapping[str, Any], info: EngineInfo) -> list[Item]:
    """Return the image files and frames, or nothing if any of the data are tensors."""
    if isinstance(data, Mapping):
        found = pipeline.encoded_items(ImagePreprocessor(info), data)
        return [] if found is None else list(found)
    items: list[Item] = []
    for file in data_files(Path(data)):
        if is_image(file):
            items.append(read_image_item(file))
            continue
        with open_inputs(file, info) as (inputs, _):
            if (frames := frames_in(inputs, info)) is None:
                return []
            items += map(np.array, frames)
    return items


def _profile_texts(model: ModelHandle, texts: list[TextSample], runs: int | None, log: BuildLog) -> Profile:
    info = model.info
    count = min(len(texts), rows_per_run(info), _MAX_TEXTS)
    if count < len(texts):
        log.note(f"the profile is of one run, with the first {count} of the {len(texts):,} texts")
    request = {TEXT_INPUT: [sample.text for sample in texts[:count]]}
    if model.file is not None:
        tokenized(texts[:count], info)  # Its errors name the file and the line.
        return model.profile(request, runs=runs)
    from trtserve.commands.served_pipelines import mean_layer_times, timed_requests

    # Only the server has the tokenizer, so it is sent requests. Its smallest profile gives the other facts.
    facts = model.profile(shapes={spec.name: info.shape_ranges[spec.name].min for spec in info.inputs}, runs=1)
    send = partial(model.run, request, parameters={"response_cache": False})
    compute_ms = [(result.compute_us or 0) / 1000 for _, result in timed_requests(send, runs)]
    return replace(
        facts,
        shapes={TEXT_INPUT: np.array(request[TEXT_INPUT], object).shape},
        runs=len(compute_ms),
        mean_ms=statistics.fmean(compute_ms),
        layers=mean_layer_times(send, runs),
        h2d_ms=None,
        compute_ms=None,
        d2h_ms=None,
    )


def note_processing(info: EngineInfo, measured: Profile, log: BuildLog, *, is_generated: bool) -> None:
    """Say which of the engine's processing has no row, or an untypical time."""
    has_before = any(map(is_preprocessing, measured.layers))
    has_after = any(is_processing(layer) and not is_preprocessing(layer) for layer in measured.layers)
    remedy = f"give real ones with {option('input')}"
    if is_generated and has_after:
        log.note(f"postprocessing ran on generated inputs, so its time may not be typical: {remedy}")
    if info.backend in SERVED_PIPELINES:
        return
    if not has_before and (info.preprocess is not None or info.text is not None):
        step, data = ("preprocessing", "an image file") if info.text is None else ("tokenizing", "a text file")
        log.note(f"the inputs were tensors, so {step} was not measured: give {data} with {option('input')}")
    if not has_after and info.postprocess is not None:
        log.note(f"postprocessing refused the outputs of these inputs, so it has no row: {remedy}")
