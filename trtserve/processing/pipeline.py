"""Choose an engine's preprocessor and postprocessor. Local runs, validation and the server all use these."""

from collections.abc import Mapping
from typing import Any

from trtserve.core.info import EngineInfo
from trtserve.core.sizes import MAX_PIXELS
from trtserve.core.tensors import Array
from trtserve.processing.postprocessors.base import Postprocessor, RawOutputs
from trtserve.processing.preprocessors.base import Preprocessor, concatenate
from trtserve.processing.preprocessors.image import ImagePreprocessor


def preprocessor_for(info: EngineInfo, max_pixels: int = MAX_PIXELS) -> Preprocessor | None:
    return None if info.preprocess is None else ImagePreprocessor(info, max_pixels)


def postprocessor_for(info: EngineInfo) -> Postprocessor:
    return RawOutputs(info.outputs)


def encoded_items(preprocessor: Preprocessor | None, inputs: Mapping[str, Any], max_batch: int = 0) -> Array | None:
    """The checked items among a Python caller's inputs, as a flat array. None if the inputs are all tensors."""
    if preprocessor is None or not isinstance(inputs, Mapping):
        return None
    if (items := preprocessor.as_items(inputs.get(preprocessor.input_name))) is None:
        return None
    preprocessor.count_items(items.shape, max_batch)
    flat = items.ravel()
    preprocessor.check_items(flat.tolist())
    return flat


def preprocess(preprocessor: Preprocessor | None, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replace the encoded items among `inputs` by their tensors, on the calling thread."""
    if preprocessor is None or (items := encoded_items(preprocessor, inputs)) is None:
        return inputs
    batch = concatenate([preprocessor.preprocess(item, index) for index, item in enumerate(items)])
    batch.update({name: value for name, value in inputs.items() if name != preprocessor.input_name})
    return batch
